"""The traceback with which a process ends, where its standard error is a file that is not ours."""

import os
import stat

from msgspec.structs import replace

from pytest_torchcrash import debug, encoding
from pytest_torchcrash.record.exceptions import Traceback

_TAIL = 1 << 16


def last_traceback(tid: int, now: float) -> tuple[Traceback, ...]:
    """Nothing if the file has none. The thread is in its exit stop, and still has its files."""
    path = f"/proc/{tid}/fd/2"
    with debug.ignoring(OSError):
        status = os.stat(path)
        is_ours = any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
        if is_ours or not stat.S_ISREG(status.st_mode) or os.readlink(path).startswith("/memfd:"):
            return ()
        with open(path, "rb") as file:
            file.seek(max(0, status.st_size - _TAIL))
            tail = file.read(_TAIL)
        if b"Traceback (most recent call last)" in tail:
            from pytest_torchcrash.logs.formats import tracebacks

            found = tracebacks.parse(encoding.decode(tail))
            return tuple(replace(each, time=now) for each in found[-1:])
    return ()
