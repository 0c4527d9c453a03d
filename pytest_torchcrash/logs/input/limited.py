"""Reading a file that may be damaged in a child process, whose time and memory the kernel limits.

Nothing else can end a call into C, or survive its crash.
"""

import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pytest_torchcrash import debug
from pytest_torchcrash.errors import TorchcrashError

_T = TypeVar("_T")


def call(work: Callable[[], _T], what: str, seconds: int, mebibytes: int) -> _T:
    """What `work` returns or raises. `what` is the subject of the error for a limit."""
    if os.name != "posix":
        return work()
    reader, writer = os.pipe()
    with warnings.catch_warnings():  # our other thread draws the progress, and the child does not
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        try:
            os.close(reader)
            _limit(seconds, mebibytes)
            _answer(work, writer)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb") as answers, debug.ignoring(EOFError, pickle.UnpicklingError):
            answer: _T | Exception = pickle.load(answers)
            if isinstance(answer, Exception):
                raise answer
            return answer
    finally:
        with debug.ignoring(OSError):  # where SIGCHLD is ignored, it is gone already
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    raise TorchcrashError(
        f"{what} could not be read within the limits of {seconds} s and {mebibytes} MiB."
        " It may be damaged."
    )


def _limit(seconds: int, mebibytes: int) -> None:
    import faulthandler
    import resource

    # A crash here is an answer, and what the interpreter prints on its way is noise.
    faulthandler.disable()
    sys.stderr = None
    limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_CORE: 0}
    with debug.ignoring(OSError):  # macOS has no such limit
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limits[resource.RLIMIT_DATA] = data_pages * resource.getpagesize() + (mebibytes << 20)
    for kind, limit in limits.items():
        current, _ = resource.getrlimit(kind)
        if current == resource.RLIM_INFINITY or limit < current:
            resource.setrlimit(kind, (limit, limit))


def _answer(work: Callable[[], object], writer: int) -> None:
    try:
        answer = work()
    except MemoryError:  # no answer says that a limit was passed
        return
    except Exception as error:
        debug.log.debug("the reading failed", exc_info=error)
        answer = error
    with open(writer, "wb") as answers:
        pickle.dump(answer, answers)
