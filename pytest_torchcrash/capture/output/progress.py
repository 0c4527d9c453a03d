"""Counting the lines of output that match the user's pattern.

A search holds the GIL and may take for ever, so it has a process of its own.
"""

import os
import queue
import re
import signal
import threading
from typing import BinaryIO

from pytest_torchcrash import debug
from pytest_torchcrash.capture.output import helper
from pytest_torchcrash.capture.output.shared import RelayState

_MAX_LINE = 1 << 16  # of a longer one, the beginning is searched
_MAX_WAITING = 256  # chunks
_SEARCH_SECONDS = 1.0  # of CPU time, for one chunk


class MatchCounter:
    """Make it before any thread is started. A source is any object that stands for one stream."""

    def __init__(self, pattern: str, state: RelayState) -> None:
        self._state = state
        self._unfinished: dict[object, bytes] = {}
        self._waiting: queue.Queue[bytes] = queue.Queue(_MAX_WAITING)
        reader, self._writer = os.pipe()
        helper.fork(lambda: _search(re.compile(pattern), reader, state), [reader])
        os.close(reader)
        threading.Thread(target=self._send, daemon=True).start()

    def add(self, source: object, data: bytes) -> None:
        """It never waits."""
        data = self._unfinished.get(source, b"") + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished[source] = data[end : end + _MAX_LINE]
        if not end:
            return
        try:
            self._waiting.put_nowait(data[:end])
        except queue.Full:  # the search is far behind
            self._state.note_unsearched()

    def _send(self) -> None:
        with debug.ignoring(OSError), open(self._writer, "wb") as pipe:
            while True:
                lines = self._waiting.get()
                pipe.write(len(lines).to_bytes(4, "little") + lines)
                pipe.flush()


def _search(pattern: re.Pattern[str], reader: int, state: RelayState) -> None:
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])
    with open(reader, "rb") as pipe:
        while lines := _next_chunk(pipe):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, _SEARCH_SECONDS)
                texts = (line.decode(errors="replace") for line in lines.splitlines())
                state.count_matches(sum(1 for text in texts if text and pattern.search(text)))
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            except TimeoutError:  # the record gets a note
                state.note_unsearched()


def _next_chunk(pipe: BinaryIO) -> bytes:
    return pipe.read(int.from_bytes(pipe.read(4), "little"))


def _give_up(*_: object) -> None:
    raise TimeoutError
