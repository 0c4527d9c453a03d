"""The process that carries a job's output.

It is not the supervisor, so that a slow reader or disk never stalls tracing, and so that the job
still has somewhere to write when the supervisor is gone. It stands between the job and a stream
only where that is the one way to see the output.
"""

import json
import os
import select
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_torchcrash import debug
from pytest_torchcrash.capture.linux import procfs
from pytest_torchcrash.capture.output.followed_file import FollowedFile
from pytest_torchcrash.capture.output.own_file import OwnFile
from pytest_torchcrash.capture.output.relay_process import (
    STDERR,
    STDOUT,
    KeptOutput,
    RelayedStream,
    RelayProcess,
)
from pytest_torchcrash.capture.output.shared import RelayState
from pytest_torchcrash.capture.output.terminal import Terminal

_PEEK_SECONDS = 2.0  # the relay may be waiting for a slow disk


class Relay:
    """The supervisor's side. `streams` has our descriptors for those of the job that we relay."""

    def __init__(
        self,
        log: Path,
        echo: bool,
        patterns: Callable[[], Iterable[str]],
        progress: str | None = None,
    ) -> None:
        self.streams: dict[int, int] = {}
        self.state = RelayState()
        self._channels: list[RelayedStream] = []
        self._files: list[FollowedFile] = []
        _open_closed_streams()
        self._connect(STDOUT, echo)
        if echo and not os.path.sameopenfile(STDOUT, STDERR):
            self._connect(STDERR, echo)
        elif STDOUT in self.streams:
            self.streams[STDERR] = self.streams[STDOUT]  # one channel keeps their order
        self._control, control = socket.socketpair()
        self._unread = b""
        self._asking = threading.Lock()
        self._is_asked = self._is_finished = False
        self._latest = KeptOutput("", [])
        self._pid = os.fork()
        if not self._pid:
            try:
                self._control.close()
                self.close_streams()
                relay = RelayProcess(
                    self._channels, self._files, control, log, self.state, patterns
                )
                relay.run(progress)
            except Exception as error:
                debug.ignored(error)  # the supervisor notes in the record that the output is lost
            finally:
                os._exit(0)
        control.close()
        for channel in self._channels:
            os.close(channel.source)
            if channel.own_file:
                channel.own_file.close()
        for file in self._files:
            file.close()

    def _connect(self, stream: int, echo: bool) -> None:
        if echo and (own := OwnFile.open(stream, self.state)):
            self.streams[stream] = own.writer
            self._channels.append(RelayedStream(own.source, None, own_file=own))
        elif echo and (file := FollowedFile.open(stream)):
            self._files.append(file)
        elif echo and os.isatty(stream):
            terminal = Terminal(stream)
            self.streams[stream] = terminal.slave
            self._channels.append(RelayedStream(terminal.master, stream, terminal))
        elif not (echo and _takes_nothing(stream)):
            source, self.streams[stream] = os.pipe()
            self._channels.append(RelayedStream(source, stream if echo else None))

    def close_streams(self) -> None:
        for descriptor in set(self.streams.values()):
            os.close(descriptor)

    def last_signal(self, number: int) -> float:
        """When the relay last had this signal, which shows that the whole group had it."""
        if procfs.has_signal(procfs.status(self._pid), "ShdPnd", number):
            return time.monotonic()  # on a busy machine it may not have run since
        return self.state.last_signal(number)

    def so_far(self) -> KeptOutput:
        """The output kept until now, or the last answer if the relay is busy."""
        with self._asking, debug.ignoring(OSError, ValueError):
            if not self._is_finished:
                if not self._is_asked:
                    self._control.sendall(b"?")
                    self._is_asked = True
                if select.select([self._control], [], [], _PEEK_SECONDS)[0]:
                    self._is_asked = False
                    self._latest = KeptOutput(*json.loads(self._line()))
        return self._latest

    def finish(self) -> KeptOutput:
        """Complete the log, without waiting for the reader of the output."""
        with self._asking:
            self._is_finished = True
            try:
                self._control.shutdown(socket.SHUT_WR)
                if self._is_asked:
                    self._line()
                return KeptOutput(*json.loads(self._line()))
            except (OSError, ValueError) as error:
                debug.ignored(error)
                lost = "Some output was lost: the process that relayed it was killed."
                return self._latest._replace(notes=[lost])

    def wait_until_delivered(self) -> list[str]:
        """After `finish`. Returns what went wrong. Processes left running can write on."""
        with self._control, debug.ignoring(OSError, ValueError):
            return list(json.loads(self._line()))
        return []

    def _line(self) -> bytes:
        while b"\n" not in self._unread and (more := self._control.recv(1 << 20)):
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return line


def _open_closed_streams() -> None:
    """Else a pipe of ours would get the number of one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _takes_nothing(stream: int) -> bool:
    """As /dev/full. The job must get that error itself."""
    try:
        if not stat.S_ISSOCK(os.fstat(stream).st_mode):  # there it could be an empty message
            os.write(stream, b"")
    except OSError:  # which is the answer
        return True
    return False
