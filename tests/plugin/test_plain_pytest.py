"""Until something crashes, `--torchcrash-all` has plain pytest's output, status and files."""

import os
import re
import shutil
import sys
import textwrap
from typing import NamedTuple

import pytest

import support
from support import write

OLD_PYTEST = os.environ.get("TORCHCRASH_TEST_OLD_PYTEST")
VARYING = re.compile(r'in [\d.]+s|(time|timestamp|hostname)="[^"]*"|0x[0-9a-f]+')


class Project(NamedTuple):
    """Plain pytest ends with `status`, and `shows` that text in its output or in a file."""

    conftest: str
    tests: str
    status: int
    shows: str
    arguments: tuple[str, ...] = ()


PROJECTS = {
    "a hook fails the session for what the tests have noted": Project(
        """
        LEAKS = []
        def pytest_sessionfinish(session):
            if LEAKS:
                session.exitstatus = 1
        """,
        "def test_leaks(): conftest.LEAKS.append('8 MiB')",
        status=1,
        shows="1 passed",
    ),
    "hooks write and print what the tests have gathered": Project(
        """
        METRICS = {}
        def pytest_sessionfinish():
            with open("metrics.txt", "w") as file:
                print(METRICS, file=file)
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line(f"metrics: {METRICS}")
        """,
        "def test_accuracy(): conftest.METRICS['accuracy'] = 0.9",
        status=0,
        shows="metrics: {'accuracy': 0.9}",
    ),
    "each hook runs once": Project(
        """
        def note(*words):
            with open("calls.txt", "a") as file:
                print(*words, file=file)
        note("import")
        def pytest_configure(): note("configure")
        def pytest_runtest_logreport(report): note(report.when, report.outcome)
        def pytest_unconfigure(): note("unconfigure")
        atexit.register(note, "exit")
        """,
        "def test_passes(): pass",
        status=0,
        shows="import\nconfigure\nsetup passed\ncall passed\nteardown passed\nunconfigure\nexit\n",
    ),
    "the session holds a lock that only one process can have": Project(
        """
        def pytest_sessionstart(session):
            session.config.lock = open("lock.txt", "w")
            fcntl.flock(session.config.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        """,
        "def test_lock(pytestconfig): assert not pytestconfig.lock.closed",
        status=0,
        shows="1 passed",
    ),
    "junit has the suite's property, and a subtest its label": Project(
        "",
        """
        def test_driver(record_testsuite_property):
            record_testsuite_property("driver", "570")
        def test_sizes(subtests):
            with subtests.test(size=1):
                assert False
        """,
        status=1,
        shows="SUBFAILED(size=1)",
        arguments=("--junitxml=junit.txt", "--tb=line"),
    ),
    "a timeout tears fixtures down, and heeds xfail": Project(
        """
        @pytest.fixture
        def lease():
            os.mkdir("lease")
            yield
            os.rmdir("lease")
        """,
        """
        @pytest.mark.timeout(0.2)
        def test_slow(lease): time.sleep(30)
        def test_next(lease): pass
        @pytest.mark.xfail
        @pytest.mark.timeout(0.2)
        def test_known_to_be_slow(): time.sleep(30)
        """,
        status=1,
        shows="1 failed, 1 passed, 1 xfailed",
        arguments=("-ppytest_timeout",),
    ),
    "a test stops the run with a status of its own": Project(
        "",
        """
        def test_stops(): pytest.exit("no licence", 9)
        def test_not_reached(): pass
        """,
        status=9,
        shows="no licence",
    ),
    "a conftest cannot be imported": Project(
        "raise ImportError('no such driver')", "", status=4, shows="no such driver"
    ),
    "a test has mocked what we use": Project(
        "",
        """
        def test_fails(monkeypatch):
            for name in ("os.kill", "os.write", "os.getpid", "marshal.dumps", "time.monotonic"):
                monkeypatch.setattr(name, None)
            assert False
        """,
        status=1,
        shows="1 failed",
    ),
}
HEAD = "import atexit, fcntl, os, time, pytest\n"


def run(folder, *arguments, python=sys.executable, **variables):
    variables |= {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_torchcrash.plugin",
    }
    return support.call(python, "-m", "pytest", *arguments, cwd=folder, variables=variables)


def everything(folder, project, *arguments, **options):
    """The status, and all that a run in a fresh copy has printed and written."""
    shutil.rmtree(folder, ignore_errors=True)
    write(folder / "conftest.py", HEAD + textwrap.dedent(project.conftest))
    write(folder / "test_it.py", f"{HEAD}import conftest\n{textwrap.dedent(project.tests)}")
    done = run(folder, *project.arguments, *arguments, **options)
    names = sorted(path.name for path in folder.iterdir())
    texts = [path.read_text() for path in sorted(folder.glob("*.txt"))]
    return done.returncode, VARYING.sub("", "\n".join([done.stdout, done.stderr, *names, *texts]))


@pytest.mark.parametrize("name", PROJECTS)
def test_a_project_goes_as_under_plain_pytest(tmp_path, name):
    project = PROJECTS[name]
    status, text = everything(tmp_path / "project", project)
    assert status == project.status
    assert project.shows in text
    assert everything(tmp_path / "project", project, "--torchcrash-all") == (status, text)


def test_so_it_does_with_the_option_in_the_environment_on_the_oldest_pytest(tmp_path):
    project, python = PROJECTS["each hook runs once"], OLD_PYTEST or sys.executable
    plain = everything(tmp_path / "project", project, python=python)
    options = {"python": python, "PYTEST_ADDOPTS": "--torchcrash-all"}
    assert everything(tmp_path / "project", project, **options) == plain


def test_a_benchmarks_gate_fails_a_slower_run(tmp_path):
    pytest.importorskip("pytest_benchmark")
    test = """
        import os, time
        def test_speed(benchmark):
            benchmark.pedantic(time.sleep, [float(os.environ["SECONDS"])])
    """
    write(tmp_path / "test_it.py", test)
    ours = ("--torchcrash-all", "-ppytest_benchmark.plugin")
    before = run(tmp_path, *ours, "--benchmark-save=before", SECONDS="0")
    assert "benchmark: 1 tests" in before.stdout
    gate = ("--benchmark-compare=0001", "--benchmark-compare-fail=min:99%")
    slower = run(tmp_path, *ours, *gate, SECONDS="0.5")
    assert "Performance has regressed" in slower.stdout + slower.stderr
    assert (before.returncode, slower.returncode) == (0, 1)
