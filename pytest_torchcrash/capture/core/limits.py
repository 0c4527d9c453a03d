"""Limits on the work that a core can cause.

The stack readers follow pointers and tables, and in a core those may hold anything. A timer looks
at our own time and memory, so the limits hold in every loop, whether or not it expects damage.
No timer can end a call into C, and a short C++ name can take years to demangle. So all of it runs
in a child, which the kernel limits too.
"""

import contextlib
import os
import signal
import struct
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pytest_torchcrash import debug
from pytest_torchcrash.capture.linux import procfs
from pytest_torchcrash.capture.stacks.native.cursor import FormatError
from pytest_torchcrash.logs.input import limited

_T = TypeVar("_T")

STEP_SECONDS, STEP_MIB = 10.0, 512
TOTAL_SECONDS, TOTAL_MIB = 30, 1024

_TICK_SECONDS = 0.05
_DAMAGE = (OSError, ValueError, LookupError, ArithmeticError, struct.error, FormatError)


class _OverLimit(BaseException):
    """Not an Exception, so that no reader takes it for bad data and goes on."""


def in_child(work: Callable[[], _T], name: str) -> _T:
    """What `work` returns or raises."""
    return limited.call(work, f"{name}: the core", TOTAL_SECONDS, TOTAL_MIB)


@contextlib.contextmanager
def step(what: str, note: Callable[[str], None]) -> Iterator[None]:
    """One part of the reading. If it fails or passes a limit, that is noted and the rest go on."""
    try:
        with _watched():
            yield
    except _OverLimit as error:
        note(f"Gave up reading {what} at the limit of {error}. The core may be damaged.")
    except _DAMAGE as error:
        debug.ignored(error)
        note(f"Could not read {what}: the core is damaged or incomplete.")


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    deadline = time.process_time() + STEP_SECONDS
    most = procfs.resident(os.getpid()) + (STEP_MIB << 20)

    def check(*_: object) -> None:
        if time.process_time() > deadline:
            limit = f"{STEP_SECONDS:g} s"
        elif procfs.resident(os.getpid()) > most:
            limit = f"{STEP_MIB} MiB of memory"
        else:
            return
        signal.setitimer(signal.ITIMER_PROF, 0)
        raise _OverLimit(limit)

    before = signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
