import os
import pty
import signal
import subprocess
import sys
import venv
from importlib.metadata import version

import pytest

from support import (
    NULL_READ,
    TORCHCRASH,
    is_alive,
    needs_compiler,
    only_record,
    torchcrash,
    wait_until,
    write,
)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An interpreter with nothing installed, neither us nor torch."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder)
    return folder / "bin/python"


def test_a_healthy_command_keeps_its_streams_and_hears_nothing_from_us(tmp_path):
    done = torchcrash("run", "--", "sh", "-c", "cat; echo two >&2", input="one\n", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "one\n", "two\n")
    assert sorted(only_record(tmp_path).output.split()) == ["one", "two"]


def test_a_crash_is_diagnosed_and_ends_us_by_the_same_signal(tmp_path, python):
    write(tmp_path / "train.py", NULL_READ)
    done = torchcrash("run", "--out", "out", "--", python, "train.py", cwd=tmp_path)
    (folder,) = (tmp_path / "out").iterdir()
    assert done.returncode == -signal.SIGSEGV
    assert "died of SIGSEGV: a null pointer (0x0)" in done.stderr
    assert "train.py:2 in <module>" in done.stderr
    assert f"out/{folder.name}" in done.stderr
    assert only_record(folder).environment.target.executable == str(python)


def test_a_failure_in_torchs_environment_gets_versions_and_collect_env(tmp_path):
    torchcrash("run", "--", sys.executable, "-c", NULL_READ, cwd=tmp_path)
    environment = only_record(tmp_path).environment
    assert environment.target.torch.startswith(version("torch"))
    assert environment.collect_env.startswith("PyTorch version: ")


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--", "sh", "-c", "exit 7"], 7, "exited 7"),
        (["--", "sh", "-c", "kill -36 $$"], -36, "was killed by SIGRTMIN+2"),
        (["--timeout", "0.5", "--", "sleep", "1000"], 124, "HANG  the main process"),
        (["--out", "/dev/null/x", "--", "true"], 125, "/dev/null/x: cannot write there"),
        (["--", "/dev/null"], 126, "/dev/null: cannot run it: permission denied"),
        (["--", "no-such-command"], 127, "no-such-command: command not found"),
        (["--timeout", "nan", "--", "true"], 2, "a positive number of seconds"),
    ],
)
def test_each_ending_has_its_status_and_its_message(tmp_path, arguments, status, said):
    done = torchcrash("run", *arguments, cwd=tmp_path)
    assert done.returncode == status
    assert said in done.stderr
    assert "Traceback" not in done.stderr


@needs_compiler
def test_simulating_without_a_cuda_build_says_so(tmp_path, python):
    done = torchcrash("run", "--cuda", "simulate", "--", python, "-c", "", cwd=tmp_path)
    assert (done.returncode, "needs a CUDA build of torch" in done.stderr) == (125, True)


def start(folder, *command, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen(
        [TORCHCRASH, "run", "--", *command], cwd=folder, start_new_session=True, **options
    )


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_to_us_or_to_our_group_reaches_the_job_once(tmp_path, python, send):
    source = """
        import signal, time
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
        print("ready", flush=True)
        while not seen:
            time.sleep(0.01)
        time.sleep(0.5)
        print(len(seen))
    """
    with start(tmp_path, python, write(tmp_path / "job.py", source)) as job:
        job.stdout.readline()
        send(job.pid, signal.SIGTERM)
        assert (job.stdout.read(), job.wait()) == ("1\n", 0)
    assert only_record(tmp_path).processes[0].handled[0].sender == os.getpid()


def test_the_job_outlives_a_killed_supervisor(tmp_path):
    with start(tmp_path, "sh", "-c", "echo ready; read word; echo $word") as job:
        job.stdout.readline()
        job.kill()
        job.wait()
        assert job.communicate("alive\n")[0] == "alive\n"


def test_a_process_that_outlives_the_command_is_let_go(tmp_path):
    done = torchcrash("run", "--", "sh", "-c", "sleep 1000 >/dev/null 2>&1 & echo $!", cwd=tmp_path)
    pid = int(done.stdout)
    try:
        with open(f"/proc/{pid}/status") as status:
            assert "TracerPid:\t0\n" in status.read()
    finally:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))


def test_a_terminal_stays_a_terminal(tmp_path):
    master, slave = pty.openpty()
    with start(tmp_path, "sh", "-c", "test -t 1 && echo terminal", stdout=slave) as job:
        os.close(slave)
        assert job.wait() == 0
    assert os.read(master, 100) == b"terminal\r\n"
    os.close(master)


def test_where_ptrace_is_denied_the_command_runs_and_the_record_says_so(tmp_path, python):
    inner = (TORCHCRASH, "run", "--out", "inner", "--", python, "-c", NULL_READ)
    torchcrash("run", "--out", "outer", "--", *inner, cwd=tmp_path)  # one tracer at a time
    record = only_record(tmp_path / "inner")
    assert record.processes[0].death.name == "SIGSEGV"
    assert record.notes[0].startswith("ptrace was denied")
    assert "in string_at" in record.output
