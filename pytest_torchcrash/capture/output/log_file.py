"""output.log: the head of the output as it comes, then the latest part, and at last its tail."""

import os
import time
from pathlib import Path

from pytest_torchcrash import files
from pytest_torchcrash.capture import record_folder
from pytest_torchcrash.capture.output.buffer import MIB, HeadAndTail
from pytest_torchcrash.errors import reason

_REFRESH_SECONDS = 2.0
_RECENT = MIB // 16


class LogFile:
    """After a `problem` it writes no more until the end, so that the record gets the room."""

    def __init__(self, path: Path) -> None:
        record_folder.restore(path.parent)
        self._path, self._mode = path, files.private_mode(path.parent)
        self._kept = HeadAndTail(4 * MIB, 4 * MIB)
        self._stale_since: float | None = None
        self.problem: str | None = None
        self._write(0, b"")

    def add(self, data: bytes) -> None:
        end = len(self._kept.head)
        if (head := self._kept.add(data)) and not self.problem:
            self._write(end, head)
        if len(head) < len(data) and self._stale_since is None:
            self._stale_since = time.monotonic()

    def refresh(self) -> None:
        """We may be killed along with the job, and the tail is only in memory."""
        is_due = self._stale_since and time.monotonic() - self._stale_since > _REFRESH_SECONDS
        if is_due and not self.problem:
            self._stale_since = None
            self._write(len(self._kept.head), self._kept.latest(_RECENT))

    def complete(self) -> None:
        self._write(len(self._kept.head), self._kept.rest())

    def _write(self, position: int, data: bytes) -> None:
        """Replace what follows `position`, which is within the head."""
        try:
            record_folder.restore(self._path.parent)
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, self._mode), "wb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(min(size, position))
                file.write(self._kept.head[size:position] + data)
                if file.tell() < size:
                    file.truncate()
            self.problem = None
        except OSError as error:
            self.problem = f"{self._path.name} is incomplete: {reason(error)}."
