"""Starting the command, traced from its first instruction."""

import errno
import os
import resource
import signal
from collections.abc import Iterable, Mapping
from typing import NoReturn

from pytest_torchcrash.capture import ptrace
from pytest_torchcrash.capture.job import CannotStart, Job
from pytest_torchcrash.errors import reason

_TRACED, _UNTRACED = b"t", b"u"


class Launch:
    """The command's own process. `denied` says why it is not traced, if it is not."""

    def __init__(
        self,
        job: Job,
        variables: Mapping[str, str],
        streams: Mapping[int, int],
        mask: Iterable[int],
    ) -> None:
        self._program = job.command[0]
        wait_end, go_end = os.pipe()
        self._errors, error_end = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(go_end)
            _become(job, dict(variables), streams, mask, wait_end, error_end)
        self.denied: str | None = None
        try:
            ptrace.seize(self.pid, kill_on_exit=not job.attached)
        except OSError as error:
            self.denied = reason(error)
        os.write(go_end, _UNTRACED if self.denied else _TRACED)
        for descriptor in (wait_end, go_end, error_end):
            os.close(descriptor)

    def check(self) -> None:
        """Once the process has ended, raise if it never became the command."""
        with open(self._errors, "rb") as pipe:
            code = int(pipe.read() or 0)
        if code == errno.ENOENT:
            raise CannotStart(f"{self._program}: command not found.", 127)
        if code:
            raise CannotStart(f"{self._program}: cannot run it: {os.strerror(code).lower()}.", 126)


def _become(
    job: Job,
    variables: dict[str, str],
    streams: Mapping[int, int],
    mask: Iterable[int],
    wait_end: int,
    error_end: int,
) -> NoReturn:
    try:
        verdict = os.read(wait_end, 1)
        if verdict == _UNTRACED:
            variables.setdefault("PYTHONFAULTHANDLER", "1")
        if not job.attached:
            os.setsid()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if job.directory:
            os.chdir(job.directory)
        for stream, descriptor in streams.items():
            os.dup2(descriptor, stream)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if verdict:  # else the supervisor died before it could trace us
            os.execvpe(job.command[0], job.command, variables)
    except OSError as error:
        os.write(error_end, b"%d" % (error.errno or errno.EIO))
    except ValueError:  # an empty program name
        os.write(error_end, b"%d" % errno.ENOENT)
    finally:
        os._exit(127)
