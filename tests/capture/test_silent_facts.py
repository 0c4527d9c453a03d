"""What a process does not show by itself: a swallowed fault, lost rights, the GIL, a stop."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace

from pytest_torchcrash.capture.linux import procfs
from pytest_torchcrash.capture.stacks import live
from pytest_torchcrash.capture.stacks.python import PythonProcess, locating

from support import (
    TORCHCRASH,
    call,
    capture,
    compile_cxx,
    has_frame,
    needs_compiler,
    only_record,
    supervise,
    torchcrash,
    wait_until,
    write,
)

PYTHONS = [sys.executable, *os.environ.get("TORCHCRASH_TEST_PYTHONS", "").split()]

HANDLERS = """
#include <csetjmp>
#include <csignal>
#include <cstdlib>
#include <pthread.h>
#include <unistd.h>
sigjmp_buf back;
char how;
volatile bool faulted;
void handle(int) {
    if (how == 'r') siglongjmp(back, 1);
    faulted = true;
    while (how == 't') pause();
    _exit(how - '0');
}
__attribute__((noinline)) void *scribble(void *) { *(volatile int *)8 = 1; return 0; }
int main(int, char **words) {
    how = *words[1];
    signal(SIGSEGV, handle);
    pthread_t thread;
    if (how == 't') pthread_create(&thread, 0, scribble, 0);
    else if (!sigsetjmp(back, 1)) scribble(0);
    while (!faulted && how == 't') usleep(1000);
    return 3;
}
"""
HOLDS_THE_GIL = """
import ctypes, threading, time
def wake():
    while True:
        time.sleep(0.01)
threading.Thread(target=wake).start()
threading.Thread(target=threading.Event().wait).start()
ctypes.PyDLL(None).pause()
"""


@pytest.fixture(scope="module")
def handlers(tmp_path_factory):
    return compile_cxx(HANDLERS, tmp_path_factory.mktemp("handlers") / "handlers", "-pthread")


@needs_compiler
@pytest.mark.parametrize(("how", "status"), [("1", 1), ("0", 0), ("t", 3)])
def test_a_fault_whose_handler_exits_is_a_crash_with_the_jobs_own_status(
    tmp_path, handlers, how, status
):
    assert torchcrash("run", "--", handlers, how, cwd=tmp_path).returncode == status
    (process,) = only_record(tmp_path).processes
    assert (process.death.name, process.death.address, process.exit_code) == ("SIGSEGV", 8, status)
    (thread,) = [each for each in process.threads if each.tid == process.death.tid]
    assert thread.native.frames[0].function.startswith("scribble")
    assert not has_frame(thread.native, "handle")


@needs_compiler
def test_a_fault_that_was_got_over_is_not_why_it_exits_later(tmp_path, handlers):
    (process,) = supervise(tmp_path, handlers, "r").processes
    assert (process.death, process.exit_code) == (None, 3)


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
@pytest.mark.parametrize(("mode", "flag"), [(0o4755, "-u"), (0o2755, "-g")])
def test_a_program_that_tracing_left_without_its_privileges_is_named(tmp_path, mode, flag):
    program = shutil.copy(shutil.which("id"), tmp_path / "helper")
    os.chown(program, 65533, 65533)
    os.chmod(program, mode)
    plain, job = ("setpriv", "--bounding-set=-all"), ("sh", "-c", f"[ $(./helper {flag}) = 65533 ]")
    if call(*plain, *job, cwd=tmp_path).returncode:
        pytest.skip("this file system ignores setuid")
    said = " ".join(call(*plain, TORCHCRASH, "run", "--", *job, cwd=tmp_path).stderr.split())
    assert "`helper` is set" in said
    assert "--no-ptrace" in said
    assert call(*plain, TORCHCRASH, "run", "--no-ptrace", "--", *job, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("python", PYTHONS)
def test_the_holder_of_the_gil_and_its_waiters_are_recorded(tmp_path, python):
    if call(python, "-c", "import sys; print(sys._is_gil_enabled())").stdout == "False\n":
        pytest.skip("it has no GIL")
    script = write(tmp_path / "job.py", HOLDS_THE_GIL)
    (process,) = supervise(tmp_path, python, script, timeout=1, fair=True).processes
    assert [each.gil for each in process.threads] == ["holds", "waits", None]
    assert process.notes == ()


def test_a_stopped_process_has_its_signal_and_a_fork_the_threads_that_it_left(tmp_path):
    job = """
        import os, signal, threading, time
        threading.Thread(target=time.sleep, args=[99]).start()
        if not os.fork():
            os.setpgrp()
            os.kill(os.getpid(), signal.SIGTSTP)
        threading.Thread(target=time.sleep, args=[99]).start()
        os.wait()
    """
    parent, child = capture(tmp_path, job, timeout=1, fair=True).processes
    assert (parent.stopped, child.stopped.name) == (None, "SIGTSTP")
    assert child.older_threads == tuple(each.tid for each in parent.threads[:2])


def test_a_snapshot_has_the_stopping_signal_and_no_output_of_another_job(tmp_path):
    with open(tmp_path / "log", "w") as log:
        jobs = [
            subprocess.Popen(["sh", "-c", f"echo {name}; exec sleep 99"], stdout=log)
            for name in ("ours", "theirs")
        ]
    try:
        wait_until(lambda: len((tmp_path / "log").read_text().split()) == 2)
        jobs[0].send_signal(signal.SIGSTOP)
        wait_until(lambda: procfs.state(jobs[0].pid) == "T")
        torchcrash("snapshot", "--pid", jobs[0].pid, "--stall", "1", "--out", "out", cwd=tmp_path)
    finally:
        for each in jobs:
            each.kill()
            each.wait()
    record = only_record(tmp_path)
    assert (record.processes[0].stopped.name, record.output) == ("SIGSTOP", "")


@pytest.mark.parametrize("field", ["interpreter_sys", "thread_exc_info"])
def test_an_offset_that_has_moved_leaves_a_note(field):
    with live.image(os.getpid()) as image:
        runtime = locating.find(image)
        assert PythonProcess(image, runtime).doubts() == []
        moved = replace(runtime.layout, **{field: getattr(runtime.layout, field) + 8})
        (doubt,) = PythonProcess(image, runtime._replace(layout=moved)).doubts()
    assert "not laid out as we expect" in doubt
