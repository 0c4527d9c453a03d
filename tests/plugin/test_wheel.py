import sys

from pytest_torchcrash.catalog import modes

from support import ROOT, call, results, run_pytest


def test_the_installed_wheel_runs_its_bundled_suite_in_an_empty_directory(tmp_path):
    built = call(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    )
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    call(sys.executable, "-m", "zipfile", "-e", wheel, tmp_path / "site")
    installed = tmp_path / "site/pytest_torchcrash/repros"
    assert len(modes.scripts_under(installed)) == len(modes.scripts_under(ROOT / "repros"))
    (empty := tmp_path / "empty").mkdir()
    variables = {"PYTHONPATH": str(tmp_path / "site")}
    done = run_pytest(empty, "--torchcrash", "-k", "repros/smoke/cpu_step.py", variables=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(results(empty)) == ["repros/smoke/cpu_step.py"]
    assert (
        str(installed)
        in (empty / "torchcrash-results/repros/smoke/cpu_step/record.json").read_text()
    )
