"""A signal at any moment between the crash and our exit loses neither the record nor the answer."""

import os
import signal
import subprocess
import sys
import time

import pytest
from running_jobs import running

from pytest_torchcrash.capture.linux import procfs
from pytest_torchcrash.record import store

from support import PATIENCE, TORCHCRASH, is_alive, only_record, wait_until, write

CRASH = """
    import ctypes, os, sys
    sys.stderr.write("x" * int(os.environ.get("NOISE", 0)))
    print(os.getpid(), flush=True)
    ctypes.string_at(0)
"""
# The real command, which signals itself as it enters a function.
SIGNALLING = """
    import os, signal, sys
    from pytest_torchcrash.cli import main

    number, module, function = int(sys.argv.pop(1)), *sys.argv.pop(1).split(":")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def on_call(frame, *_):
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(module):
            open("signalled", "w").close()
            os.kill(os.getpid(), number)

    sys.settrace(on_call)
    main()
"""


def run_signalling(folder, number, place, *options):
    ours, job = write(folder / "ours.py", SIGNALLING), write(folder / "job.py", CRASH)
    command = (sys.executable, ours, int(number), place, "run", *options, "--", sys.executable, job)
    with running(folder, *command, stderr=subprocess.PIPE) as run:
        said = run.communicate(timeout=PATIENCE)[1]
    assert (folder / "signalled").exists()
    return run.returncode, said


@pytest.mark.parametrize(
    ("number", "place"),
    [
        (signal.SIGHUP, "record_writer.py:close"),
        (signal.SIGINT, "late_signals.py:catch"),
        (signal.SIGTERM, "leftovers.py:remove_openmp_files"),
        (signal.SIGUSR1, "scheduler.py:with_state"),
        (signal.SIGTERM, "native_lines.py:add"),
        (signal.SIGINT, "run_once.py:explain"),
        (signal.SIGHUP, "exiting.py:as_in"),
    ],
)
def test_the_crash_is_saved_and_printed_and_ends_the_run(tmp_path, number, place):
    status, said = run_signalling(tmp_path, number, place)
    record = only_record(tmp_path / "torchcrash-results")
    assert (record.processes[0].death.name, record.unfinished) == ("SIGSEGV", False)
    assert "died of SIGSEGV" in said
    assert status == -signal.SIGSEGV


@pytest.mark.parametrize("place", ["record_writer.py:close", "scheduler.py:with_state"])
def test_repeating_shows_the_crash_and_starts_no_other_run(tmp_path, place):
    status, said = run_signalling(tmp_path, signal.SIGTERM, place, "--repeat", 3)
    assert len(list(store.find(tmp_path / "torchcrash-results"))) == 1
    assert "died of SIGSEGV" in said
    assert status == -signal.SIGTERM


def test_a_storm_of_signals_to_the_whole_group_loses_nothing(tmp_path):
    command = (TORCHCRASH, "run", "--", sys.executable, write(tmp_path / "job.py", CRASH))
    with running(tmp_path, *command, stderr=subprocess.PIPE) as run:
        pid = int(run.stdout.readline())
        while is_alive(pid):
            time.sleep(0.001)
        while run.poll() is None:
            os.killpg(run.pid, signal.SIGTERM)
            time.sleep(0.002)
        assert "died of SIGSEGV" in run.stderr.read()
    assert only_record(tmp_path / "torchcrash-results").processes[0].death.name == "SIGSEGV"


def test_a_reader_that_has_paused_does_not_outlast_a_signal(tmp_path):
    command = (TORCHCRASH, "run", "--", sys.executable, write(tmp_path / "job.py", CRASH))
    options = {"stderr": subprocess.PIPE, "variables": {"NOISE": "100000"}}
    with running(tmp_path, *command, **options) as run:
        wait_until(lambda: procfs.has_signal(procfs.status(run.pid), "SigCgt", signal.SIGTERM))
        run.terminate()
        assert run.wait(PATIENCE) == -signal.SIGSEGV
    assert only_record(tmp_path / "torchcrash-results").processes[0].death.name == "SIGSEGV"
