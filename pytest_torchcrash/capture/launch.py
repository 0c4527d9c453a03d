"""Starting the command, traced from its first instruction."""

import errno
import marshal
import os
import resource
import signal
from collections.abc import Iterable, Mapping
from typing import NoReturn

from pytest_torchcrash import debug
from pytest_torchcrash.capture.guard import Guard
from pytest_torchcrash.capture.job import CannotContain, CannotStart, Job
from pytest_torchcrash.capture.linux import procfs, ptrace
from pytest_torchcrash.errors import reason

_YAMA = "/proc/sys/kernel/yama/ptrace_scope"
_NOT_CONFINED = -1  # in place of an errno


class Launch:
    """The command's own process, which waits for `go`. If it is `untraced`, that says why."""

    def __init__(
        self,
        job: Job,
        variables: Mapping[str, str],
        streams: Mapping[int, int],
        mask: Iterable[int],
        guard: Guard | None = None,
    ) -> None:
        self._guard = guard
        self._program = job.command[0]
        wait_end, self._go = os.pipe()
        self._errors, error_end = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(self._go)
            _become(job, dict(variables), streams, mask, guard, wait_end, error_end)
        os.close(wait_end)
        os.close(error_end)
        self.untraced = _trace(self.pid, job)
        if guard and self.untraced:
            raise CannotContain(self.untraced)

    def go(self, more_variables: dict[str, str]) -> None:
        with open(self._go, "wb") as pipe:
            pipe.write(marshal.dumps(more_variables))

    def check(self) -> None:
        """Once the process has ended, raise if it never became the command."""
        with open(self._errors, "rb") as pipe:
            code = int(pipe.read() or 0)
        if self._guard:
            self._guard.finish()
        if code == _NOT_CONFINED:
            raise CannotContain("the kernel refused a seccomp filter")
        if code == errno.ENOENT:
            raise CannotStart(f"{self._program}: command not found.", 127)
        if code:
            raise CannotStart(f"{self._program}: cannot run it: {os.strerror(code).lower()}.", 126)


def _trace(pid: int, job: Job) -> str | None:
    if not job.ptrace:
        return "ptrace was switched off"
    if not ptrace.IS_LINUX:
        return "Tracing needs Linux"
    own = procfs.status(os.getpid())
    if own.get("Seccomp", "0") != "0" and ptrace.is_fatal():
        return "ptrace was denied (by a seccomp filter)"
    try:
        ptrace.seize(pid, kill_on_exit=not job.attached, filtered=bool(job.contained))
    except OSError as error:
        return f"ptrace was denied ({_denied_by(own) or reason(error)})"
    return None


def _denied_by(own_status: dict[str, str]) -> str | None:
    if own_status.get("TracerPid", "0") != "0":
        return "another tracer is attached"
    with debug.ignoring(OSError, ValueError), open(_YAMA) as file:
        if (scope := int(file.read())) >= 2:
            return f"Yama's ptrace_scope is {scope}"
    return "probably by a seccomp filter" if own_status.get("Seccomp", "0") != "0" else None


def _confine(guard: Guard) -> bool:
    with debug.ignoring(OSError):
        guard.confine()
        return True
    return False


def _become(
    job: Job,
    variables: dict[str, str],
    streams: Mapping[int, int],
    mask: Iterable[int],
    guard: Guard | None,
    wait_end: int,
    error_end: int,
) -> NoReturn:
    try:
        with open(wait_end, "rb") as pipe:
            variables |= marshal.load(pipe)  # which raises if the supervisor died first
        if not job.attached:
            os.setsid()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if job.stack_size:
            hard_limit = resource.getrlimit(resource.RLIMIT_STACK)[1]
            resource.setrlimit(resource.RLIMIT_STACK, (job.stack_size, hard_limit))
        if guard and not _confine(guard):
            os.write(error_end, b"%d" % _NOT_CONFINED)
            os._exit(127)
        if job.directory:
            os.chdir(job.directory)
        for stream, descriptor in streams.items():
            os.dup2(descriptor, stream)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execvpe(job.command[0], job.command, variables)
    except OSError as error:
        os.write(error_end, b"%d" % (error.errno or errno.EIO))
    except ValueError:  # an empty program name
        os.write(error_end, b"%d" % errno.ENOENT)
    finally:
        os._exit(127)
