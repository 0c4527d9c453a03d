"""A file of the job's own, in place of a log that others write to as well."""

import fcntl
import mmap
import os
import signal
import stat
import time
from pathlib import Path

from pytest_torchcrash import debug
from pytest_torchcrash.capture.output import helper, other_writers
from pytest_torchcrash.capture.output.buffer import gap
from pytest_torchcrash.capture.output.shared import RelayState

_CHUNK = 1 << 18
_KEPT = 1 << 20  # what was copied is freed in pieces of this size. A snapshot reads the last.
_MAX_BEHIND, _MAX_SKIPPED = 16 << 20, 16 << 20
_PAUSE_SECONDS = 0.01


class OwnFile:
    """The job gets `writer`, a nameless regular file. A process copies that to the log `stream`.

    The copier passes it to the pipe `source` too. It outlives the supervisor, the relay and the
    job's process group, and ends when the last process has closed `writer`.
    """

    def __init__(self, stream: int, state: RelayState) -> None:
        self.stream, self._state = stream, state
        self._file = _nameless_file(stream)
        self.writer = os.open(f"/proc/self/fd/{self._file}", os.O_WRONLY | os.O_APPEND)
        fcntl.flock(self.writer, fcntl.LOCK_SH)  # the kernel releases it at the last close
        self.source, self._pipe = os.pipe()
        self._skipped = 0

    @classmethod
    def open(cls, stream: int, state: RelayState) -> "OwnFile | None":
        """None unless the stream is a regular file that others may write to."""
        with debug.ignoring(OSError, AttributeError):  # only Linux has such files
            if stat.S_ISREG(os.fstat(stream).st_mode) and other_writers.are_possible(stream):
                return cls(stream, state)
        return None

    def start(self) -> None:
        helper.fork(self._copy_all, [self.stream, self._file, self._pipe])
        os.close(self._pipe)

    def close(self) -> None:
        os.close(self._file)
        os.close(self._pipe)

    @property
    def size(self) -> int:
        return os.fstat(self._file).st_size

    def has_copied(self, size: int) -> bool:
        return self._state.copied(self.stream) >= min(size, self.size)

    def _copy_all(self) -> None:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        with debug.ignoring(OSError):
            Path("/proc/self/comm").write_text("job-output")  # `killall torchcrash` spares it
        position = 0
        while True:
            is_closed = self._is_closed()
            if self.size < position:  # `echo > /dev/stderr` empties the file
                position = 0
            if data := self._read(position):
                self._pass_on(data, is_behind=self.size - position > _MAX_BEHIND)
                self._free(position, position + len(data))
                position += len(data)
                self._state.note_copied(self.stream, position)
            elif is_closed:
                return
            else:
                time.sleep(_PAUSE_SECONDS)

    def _is_closed(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _read(self, position: int) -> bytes:
        """Of a flood, whole lines: another writer may come between two parts."""
        data = os.pread(self._file, _CHUNK, position)
        if len(data) == _CHUNK and b"\n" in data:
            return data[: data.rfind(b"\n") + 1]
        return data

    def _pass_on(self, data: bytes, is_behind: bool) -> None:
        try:
            _write(self.stream, data)
        except OSError as error:
            self._state.note_write_error(error)
        if is_behind and self._skipped < _MAX_SKIPPED:  # the log must not wait for the record
            self._skipped += len(data)
            return
        with debug.ignoring(BrokenPipeError):  # the relay was killed
            _write(self._pipe, (gap(self._skipped) if self._skipped else b"") + data)
        self._skipped = 0

    def _free(self, start: int, end: int) -> None:
        if end // _KEPT > max(1, start // _KEPT):
            offset = (end // _KEPT - 2) * _KEPT
            with (
                debug.ignoring(OSError, ValueError),
                mmap.mmap(self._file, _KEPT, offset=offset) as piece,
            ):
                piece.madvise(mmap.MADV_REMOVE)


def _nameless_file(stream: int) -> int:
    """Beside the log, the job meets that disk's speed and limits. NFS has no such files."""
    folder = os.path.dirname(os.readlink(f"/proc/self/fd/{stream}"))
    with debug.ignoring(OSError):
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    return os.memfd_create("output")


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
