"""Passing on the signals that are sent to the supervisor, so that each reaches the job once.

A signal to our process group and one to us alone look the same. So we wait a moment, and forward
it only if the command has not had it too.
"""

import contextlib
import os
import signal
import time

from pytest_torchcrash.capture import procfs, ptrace
from pytest_torchcrash.capture.ptrace import Siginfo

_WINDOW_SECONDS = 0.1


class Forwarder:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._waiting: dict[int, tuple[float, int]] = {}  # by signal: when it came, and from whom
        self._delivered: dict[int, float] = {}
        self._senders: dict[int, int] = {}

    def received(self, info: signal.struct_siginfo) -> None:
        if info.si_code != ptrace.SI_KERNEL:  # the terminal signals the whole group
            self._waiting[info.si_signo] = (time.monotonic(), info.si_pid)

    def delivered(self, info: Siginfo) -> Siginfo:
        """Note a signal to the command. For one that we forwarded, give the true sender."""
        if info.sender == os.getpid():
            return info._replace(sender=self._senders.get(info.number))
        self._delivered[info.number] = time.monotonic()
        return info

    def flush(self) -> None:
        for number, (came, sender) in list(self._waiting.items()):
            if time.monotonic() - came < _WINDOW_SECONDS:
                continue
            del self._waiting[number]
            had_it = self._delivered.pop(number, float("-inf")) > came - _WINDOW_SECONDS
            if not had_it and not procfs.has_signal(procfs.status(self._pid), "ShdPnd", number):
                self._senders[number] = sender
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(self._pid, number)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)
