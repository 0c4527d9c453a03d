"""What the commands print and keep is safe to publish, and still of use."""

import json
import os
import pty
import re
import stat
import subprocess
import zipfile

import pytest

from pytest_torchcrash import redaction
from pytest_torchcrash.catalog import modes
from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import LocalValue, Process, Signal, Thread
from pytest_torchcrash.record.stack import PythonFrame, Stack
from pytest_torchcrash.report import terminal
from pytest_torchcrash.report.terminal import catalogue

from support import (
    TORCHCRASH,
    bare_python,
    call,
    died,
    record_of,
    run_pytest,
    script,
    torchcrash,
    write,
)

TOKEN = "hf" + "_" + "q7Zr" * 9
PATIENT = "Jane Roe"
CRASHES = f"""
    import ctypes
    def load(index, patient, scan):
        ctypes.string_at(0) or len("{TOKEN}")
    load(4181, open("Roe.dcm").read(), "Roe.dcm")
"""
EMPTY_TORCH = """
    __version__ = "2.6.0"
    class Anything:
        def __call__(self, *_, **__): return self
        __getattr__ = __matmul__ = __call__
    class version: cuda = None
    class cuda: is_available = bool
    ones = optim = Anything()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """With an empty torch: a suite refuses a target without one, and the real one is slow."""
    python = bare_python(tmp_path_factory.mktemp("target"))
    (site,) = python.parents[1].glob("lib/*/site-packages")
    write(site / "torch/__init__.py", EMPTY_TORCH)
    return python


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "Roe.dcm", PATIENT)
    write(tmp_path / "train.py", CRASHES)
    return tmp_path


def saved(folder, name, record):
    (folder / name).mkdir()
    store.save(record, folder / name)


def zipped(path):
    with zipfile.ZipFile(path) as archive:
        return "".join(archive.read(name).decode() for name in archive.namelist())


def test_text_from_locals_reaches_explain_locals_and_no_log_or_report(project, python):
    done = torchcrash("run", "--locals", "--", python, "train.py", cwd=project)
    assert "index=4181, scan='….dcm'\n" in done.stderr
    assert 'len("<secret>")' in done.stderr
    own = torchcrash("explain", "--locals", "torchcrash-results", cwd=project).stdout
    assert f"index=4181, patient='{PATIENT}', scan='Roe.dcm'\n" in own
    assert TOKEN not in own
    torchcrash("report", "torchcrash-results", "--out", "a.zip", "--no-redact", cwd=project)
    assert TOKEN in zipped(project / "a.zip")
    assert PATIENT not in zipped(project / "a.zip")
    private = [project / "a.zip", *project.glob("torchcrash-results/*/*")]
    assert [stat.S_IMODE(each.stat().st_mode) & 0o007 for each in private] == [0, 0, 0]


def test_run_with_locals_shows_text_on_the_users_own_terminal(project, python):
    ours, theirs = pty.openpty()
    command = [TORCHCRASH, "run", "--locals", "--", python, "train.py"]
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=theirs, cwd=project),
        open(ours, "rb") as tty,
    ):
        os.close(theirs)
        assert PATIENT.encode() in next(line for line in tty if b"index=" in line)


def test_text_in_an_earlier_releases_record_is_shown_only_on_request(tmp_path):
    values = (LocalValue("f", 1, "step", "7"), LocalValue("f", 1, "who", repr("jane.roe")))
    stack = Stack(top=(PythonFrame("/work/a.py", 1, "f"),), depth=1)
    thread = Thread(tid=1, python=stack, variables=values)
    victim = Process(pid=1, role="main", death=Signal("SIGSEGV", tid=1), threads=(thread,))
    store.save(record_of(victim), tmp_path)
    assert "step=7\n" in torchcrash("explain", tmp_path).stdout
    assert "step=7, who='jane.roe'\n" in torchcrash("explain", tmp_path, "--locals").stdout
    torchcrash("report", tmp_path, "--out", tmp_path / "a.zip")
    assert "step=7\n" in zipped(tmp_path / "a.zip")
    assert "roe" not in zipped(tmp_path / "a.zip")
    off = {"TORCHCRASH_LOCALS": "off"}
    torchcrash("report", tmp_path, "--out", tmp_path / "a.zip", variables=off)
    assert "step=7" not in zipped(tmp_path / "a.zip")


def test_the_jobs_output_passes_unchanged_and_our_account_of_it_is_redacted(tmp_path, python):
    source = f"raise ValueError('{'x ' * 40}{TOKEN} in /home/ada/x')"
    done = torchcrash("run", "--out", "o", "--", python, "-c", source, cwd=tmp_path)
    theirs, ours = done.stderr.split("\nERROR  ")
    assert theirs.endswith(f"{TOKEN} in /home/ada/x\n")
    assert "<secret> in ~/x" in ours
    assert TOKEN in torchcrash("explain", "o", "--no-redact", cwd=tmp_path).stdout


def test_json_and_the_debug_log_are_redacted(tmp_path):
    log = f'Traceback (most recent call last):\n  File "/home/ada/{TOKEN}/a.py", line 1, in f\n'
    log += "OSError: [Errno 28] No space left on device: '/home/ada/x'\n"
    done = torchcrash("-v", "explain", "--json", write(tmp_path / "a.log", log))
    assert json.loads(done.stdout)["python"][0]["file"] == "~/<secret>/a.py"
    assert "torchcrash debug" in done.stderr
    assert "/home/ada" not in done.stdout + done.stderr


def test_a_printed_record_path_hides_our_home_and_works_when_pasted(tmp_path, python):
    home = {"HOME": str(tmp_path / "ada")}
    command = ["--out", tmp_path / "ada/out", "--", python, "-c", "import os; os.abort()"]
    done = torchcrash("run", *command, variables=home)
    path = re.search(r"Record +(~/out/.*)", done.stderr)[1]
    pasted = call("sh", "-c", f"{TORCHCRASH} explain {path}", variables=home)
    assert pasted.stdout.startswith("CRASH")


@pytest.mark.parametrize(
    "text",
    [
        "pytest '/home/ada/my tests/a.py' --torchcrash-python=/home/ada/env",
        "Record  /scratch/ada@lab.example.org/run-1 and /home/adam/x",
    ],
)
def test_a_path_that_a_shell_would_not_restore_stays_whole(monkeypatch, text):
    monkeypatch.setenv("HOME", "/home/ada")
    assert redaction.printed(text) == text


def test_the_jobs_own_host_keeps_its_name_and_another_does_not():
    notes = ("MASTER_ADDR=gpu17 tcp://db9.lab.example:1",)
    record = record_of(died(1, "SIGSEGV"), host="gpu17.cluster", notes=notes)
    assert "MASTER_ADDR=gpu17 tcp://<host-1>:1" in terminal.render(diagnose(record))


def test_a_secret_that_the_start_of_a_long_output_names_goes_from_its_end():
    output = "password: Kadumi42\n" + "step 1\n" * 100_000 + "bad Kadumi42\n"
    assert redaction.for_printing(record_of(output=output)).output.endswith("\nbad <secret>\n")


def test_no_advice_of_ours_is_taken_for_a_secret():
    pages = [catalogue.page(mode) for mode in modes.bundled()]
    assert [redaction.printed(page) for page in pages] == pages


def test_a_report_holds_only_the_runs_that_it_is_about(tmp_path):
    runs = {
        "export": (Process(pid=1, role="main", exit_code=0), "export.py"),
        "other": (died(1, "SIGBUS"), "other.py"),
        "healthy": (Process(pid=1, role="main", exit_code=0), "train.py"),
        "latest": (died(1, "SIGSEGV"), "train.py"),
    }
    for day, (name, (process, file)) in enumerate(runs.items(), 1):
        fields = {"command": ("python", file), "began": f"2026-01-0{day}T00:00:00+00:00"}
        saved(tmp_path, name, record_of(process, output=f"said-{name}\n", **fields))
    done = torchcrash("report", ".", "--out", "a.zip", cwd=tmp_path)
    assert "about latest (of 4 runs)\n" in done.stderr
    assert "Left out: 2 unrelated runs." in done.stderr
    assert set(re.findall(r"said-(\w+)", zipped(tmp_path / "a.zip"))) == {"healthy", "latest"}
    assert "SIGBUS" not in zipped(tmp_path / "a.zip")
    torchcrash("report", ".", "--out", "a.html", cwd=tmp_path)
    on_page = set(re.findall(r"said-(\w+)", (tmp_path / "a.html").read_text()))
    assert on_page == {"other", "healthy", "latest"}


@pytest.mark.parametrize("name", ["a.md", "a.html", "a.zip"])
def test_a_report_replaces_our_own_and_never_one_that_was_edited(tmp_path, name):
    saved(tmp_path, "run", record_of(died(1, "SIGSEGV")))
    command = ["report", "run", "--out", name]
    assert [torchcrash(*command, cwd=tmp_path).returncode for _ in range(2)] == [0, 0]
    edited = (tmp_path / name).read_bytes().replace(b"e", b"E", 1)
    (tmp_path / name).write_bytes(edited)
    done = torchcrash(*command, cwd=tmp_path)
    assert (done.returncode, (tmp_path / name).read_bytes()) == (2, edited)
    assert done.stderr.startswith(f"torchcrash: {name}: torchcrash did not write it")


@pytest.mark.parametrize("name", ["results.json", "report.html", "healthy/output.log"])
def test_a_suite_keeps_the_users_files_in_its_output_folder(tmp_path, python, name):
    own = write(tmp_path / "results" / name, '{"accuracy": 0.93}')
    script(tmp_path / "healthy.py", body="print(1)")
    options = ["--torchcrash", "--torchcrash-out=results", f"--torchcrash-python={python}"]
    done = run_pytest(tmp_path, *options, "healthy.py")
    assert done.returncode != 0
    assert "so it was left as it is" in done.stdout + done.stderr
    assert own.read_text() == '{"accuracy": 0.93}'


def test_a_failing_script_is_redacted_in_pytests_output_and_its_page(project, python):
    script(project / "bad.py", body=f"print('{TOKEN}', flush=True)\nraise ValueError('{TOKEN}')")
    options = ["--torchcrash", f"--torchcrash-python={python}", "--html=page.html"]
    done = run_pytest(project, *options, "bad.py")
    assert "ValueError: <secret>" in done.stdout
    assert TOKEN not in done.stdout + (project / "page.html").read_text()


def test_snapshot_leaves_the_folder_of_another_program_alone(tmp_path):
    write(tmp_path / "job/output.log", "theirs")
    own = write(tmp_path / "job/snapshot.json", "theirs")
    assert "no job is running" in torchcrash("snapshot", tmp_path).stderr
    assert own.read_text() == "theirs"
