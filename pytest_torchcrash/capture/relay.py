"""The process that carries a job's output.

It is not the supervisor, so that a slow reader or disk never stalls tracing, and so that the job
still has somewhere to write when the supervisor is gone.
"""

import contextlib
import fcntl
import json
import mmap
import os
import select
import signal
import socket
import struct
import termios
import time
from pathlib import Path
from typing import NamedTuple

from pytest_torchcrash.capture.output import MIB, HeadAndTail
from pytest_torchcrash.errors import reason

_STDOUT, _STDERR = 1, 2
_CHUNK = 1 << 16
_DRAIN_SECONDS = 1.0  # a process that was left running may never stop writing
_COUNTER = struct.Struct("Q")
_TIOCGWINSZ_SIZE = 8


class Kept(NamedTuple):
    text: str
    notes: list[str]


class Relay:
    """The supervisor's side. `streams` maps the job's descriptors 1 and 2 to ours."""

    def __init__(self, log: Path, echo: bool) -> None:
        self.streams: dict[int, int] = {}
        self._counter = mmap.mmap(-1, _COUNTER.size)
        sources: dict[int, int | None] = {}
        for stream in (_STDOUT, _STDERR):
            if stream == _STDERR and (not echo or os.path.sameopenfile(_STDOUT, _STDERR)):
                self.streams[stream] = self.streams[_STDOUT]  # one channel keeps their order
                continue
            source, self.streams[stream] = _pty(stream) if echo and os.isatty(stream) else os.pipe()
            sources[source] = stream if echo else None
        self._control, control = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._control.close()
                self.close_streams()
                _Pump(sources, control, log, self._counter).run()
            finally:
                os._exit(0)
        control.close()
        for source in sources:
            os.close(source)

    def close_streams(self) -> None:
        for descriptor in set(self.streams.values()):
            os.close(descriptor)

    @property
    def written(self) -> int:
        """The bytes of output so far."""
        return int(_COUNTER.unpack_from(self._counter)[0])

    def finish(self) -> Kept:
        """Complete the log. Output from processes that are left running is still passed on."""
        with self._control, self._control.makefile("rb") as reply:
            try:
                self._control.shutdown(socket.SHUT_WR)
                return Kept(*json.load(reply))
            except (OSError, ValueError):
                return Kept("", ["The output was lost: the process that relayed it was killed."])


def _pty(terminal: int) -> tuple[int, int]:
    master, slave = os.openpty()
    settings = termios.tcgetattr(slave)
    settings[1] &= ~termios.OPOST  # the real terminal translates line ends
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    _copy_size(terminal, master)
    return master, slave


def _copy_size(terminal: int, master: int) -> None:
    with contextlib.suppress(OSError):
        size = fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(_TIOCGWINSZ_SIZE))
        fcntl.ioctl(master, termios.TIOCSWINSZ, size)


class _Pump:
    """The relay's side. `sources` maps each descriptor to read to the one to echo it on."""

    def __init__(
        self, sources: dict[int, int | None], control: socket.socket, log: Path, counter: mmap.mmap
    ) -> None:
        self._sources = sources
        self._control = control
        self._path = log
        self._counter = counter
        self._log = HeadAndTail(4 * MIB, 4 * MIB)
        self._excerpt = HeadAndTail(MIB // 16, MIB // 4)
        self._keeping = True
        self._notes: list[str] = []

    def run(self) -> None:
        # Signals to the job's process group are not for us: we end when the output does.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGWINCH})
        signal.signal(signal.SIGWINCH, lambda *_: self._resize())
        for unused in {0, _STDOUT, _STDERR} - {*self._sources.values(), *self._sources}:
            os.dup2(os.open(os.devnull, os.O_RDWR), unused)
        self._append(b"")
        while self._control.fileno() not in self._carry([self._control.fileno()]):
            pass
        give_up = time.monotonic() + _DRAIN_SECONDS
        for _ in range(MIB // _CHUNK):  # what the pipes held when the job ended, however slowly
            self._carry(timeout=0)
        while self._carry(timeout=0) and time.monotonic() < give_up:
            pass
        self._append(self._log.rest())
        self._keeping = False
        with self._control, contextlib.suppress(OSError):
            self._control.sendall(json.dumps(Kept(self._excerpt.text(), self._notes)).encode())
        while self._sources:
            self._carry()

    def _carry(self, also: list[int] | None = None, timeout: float | None = None) -> list[int]:
        """Pass on one chunk from each source that has any, and return what was readable."""
        ready: list[int] = select.select([*self._sources, *(also or [])], [], [], timeout)[0]
        for source in ready:
            if source in self._sources and not self._carry_chunk(source):
                os.close(source)
                del self._sources[source]
        return ready

    def _carry_chunk(self, source: int) -> bool:
        try:
            data = os.read(source, _CHUNK)
        except OSError:  # a pty says EIO where a pipe says end of file
            return False
        _COUNTER.pack_into(self._counter, 0, _COUNTER.unpack_from(self._counter)[0] + len(data))
        if self._keeping:
            self._excerpt.add(data)
            if head := self._log.add(data):
                self._append(head)
        sink = self._sources[source]
        return bool(data) and (sink is None or _echo(sink, data))

    def _append(self, data: bytes) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(data)
        except OSError as error:
            self._notes = [f"{self._path.name} is incomplete: {reason(error)}."]

    def _resize(self) -> None:
        for source, sink in self._sources.items():
            if sink is not None:
                _copy_size(sink, source)


def _echo(sink: int, data: bytes) -> bool:
    """False if the reader has gone. The job then gets the SIGPIPE that it would have got."""
    while data:
        try:
            data = data[os.write(sink, data) :]
        except BlockingIOError:
            select.select([], [sink], [])
        except BrokenPipeError:
            return False
        except OSError:
            break  # a full disk or a closed terminal must not end the job
    return True
