"""pytest-timeout under `--torchcrash-all`: the supervisor steps in only where the plugin cannot.

Its method `signal` fails a test in the ordinary way, unless native code never returns to Python.
Its method `thread` would end the whole run, so there the supervisor keeps the time.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Generator
from types import FrameType
from typing import Any

import pytest

from pytest_torchcrash.plugin.inner import journal
from pytest_torchcrash.plugin.inner.journal import JournalWriter

# How long after its signal a test may take to return to Python: a share of the limit, in bounds.
_GRACE_SHARE, _MIN_GRACE, _MAX_GRACE = 0.5, 3.0, 30.0


class Timeouts:
    def __init__(self, writer: JournalWriter) -> None:
        self._journal = writer
        self._limit = math.inf  # of the thread that we stand in for

    @pytest.hookimpl(optionalhook=True, specname="pytest_timeout_set_timer")
    def pytest_in_place_of_the_thread(self, settings: Any) -> bool | None:
        if settings.method == "signal" and threading.current_thread() is threading.main_thread():
            return None
        if not sys.modules["pytest_timeout"].is_debugging():
            self._limit = journal.now() + settings.timeout
            self._journal.note(deadline=self._limit)
        return True

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_timeout_set_timer(self, settings: Any) -> Generator[None, object, object]:
        before = signal.getsignal(signal.SIGALRM)
        result = yield
        handler = signal.getsignal(signal.SIGALRM)
        if handler is before or not callable(handler):
            return result

        def on_alarm(number: int, frame: FrameType | None) -> None:
            __tracebackhide__ = True
            self.pytest_timeout_cancel_timer()
            handler(number, frame)

        grace = min(max(settings.timeout * _GRACE_SHARE, _MIN_GRACE), _MAX_GRACE)
        self._journal.note(deadline=journal.now() + settings.timeout + grace)
        signal.signal(signal.SIGALRM, on_alarm)
        return result

    def pytest_enter_pdb(self) -> None:
        self._limit = math.inf

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if journal.now() > self._limit:  # it ended between two of the supervisor's looks
            time.sleep(_MAX_GRACE)
            os._exit(1)
        self._limit = math.inf
        self._journal.note(deadline=None)
