"""Where a supervised pytest is, by its journal."""

import os
from collections.abc import Iterator
from pathlib import Path

from pytest_torchcrash import debug
from pytest_torchcrash.plugin.inner import journal
from pytest_torchcrash.plugin.inner.journal import Entry, JournalReader
from pytest_torchcrash.plugin.inner.plan import When

_HEAD, _TAIL = 1 << 16, 1 << 18  # bytes of a test's output


class PytestProgress:
    """`tests` has each that it has begun, and `heard` the time of its latest entry."""

    def __init__(self, file: Path, pid: int | None = None) -> None:
        self._reader = JournalReader(file)
        self._captured: list[int] = []
        self.pid = pid
        self.heard = self.phase_began = self.began = journal.now()
        self.session_began = self.has_workers = self.has_collected = False
        self.collector: str | None = None
        self.files: set[str] = set()
        self.tests: list[journal.TestBegan] = []
        self.is_in_test = self.is_debugging = False
        self.when: When = "setup"
        self.attempt = 0
        self.deadline: float | None = None
        self.cuda_error = ""
        self.took_over = self.tests_ended = self.has_returned = False

    @property
    def test(self) -> journal.TestBegan | None:
        """The one to blame for a crash now."""
        return self.tests[-1] if self.tests and not self.tests_ended else None

    def read(self) -> Iterator[Entry]:
        """Take in the new entries, and yield each."""
        now = journal.now()
        for entry in self._reader.new_entries(skipped=journal.Reported):
            self._apply(entry)
            self.heard = now
            yield entry

    def _apply(self, entry: Entry) -> None:
        match entry:
            case journal.PhaseBegan():
                self.when, self.phase_began = entry
            case journal.TestBegan():
                self.tests.append(entry)
                self.is_in_test, self.is_debugging = True, False
                self.when, self.phase_began, self.attempt = "setup", entry.time, 0
            case journal.TestEnded():
                self.is_in_test = False
            case journal.AttemptBegan():
                self.when, self.attempt = "setup", entry.number
            case journal.TimerSet():
                self.deadline = entry.deadline
            case journal.Collecting():
                self.collector, self.phase_began = entry.nodeid, journal.now()
                if entry.nodeid and entry.nodeid.endswith(".py"):
                    self.files.add(entry.nodeid)
            case journal.Collected():
                self.has_collected = True
            case journal.ProcessBegan():
                self.pid = entry.pid
            case journal.CaptureBegan():
                self._open_captured(entry.descriptors)
            case journal.SessionBegan():
                self.session_began, self.has_workers = True, entry.has_workers
            case journal.Debugging():
                self.is_debugging = True
            case journal.CudaBroken():
                self.cuda_error = entry.error
            case journal.TookOver():
                self.took_over = True
            case journal.TestsEnded() if not self.tests_ended:
                self.tests_ended, self.deadline, self.phase_began = True, None, entry.time
            case journal.PytestEnded():
                self.has_returned = True

    def _open_captured(self, descriptors: list[int]) -> None:
        for number in descriptors:
            with debug.ignoring(OSError):
                self._captured.append(os.open(f"/proc/{self.pid}/fd/{number}", os.O_RDONLY))

    @property
    def output_size(self) -> int:
        return sum(os.fstat(each).st_size for each in self._captured)

    def last_words(self) -> str:
        """Pytest empties its files after each phase, into that phase's report."""
        return "".join(map(_head_and_tail, self._captured)) + self.cuda_error

    def close(self) -> None:
        while self._captured:
            os.close(self._captured.pop())


def _head_and_tail(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    if size <= _HEAD + _TAIL:
        data = os.pread(descriptor, size, 0)
    else:
        gap = f"\n… {size - _HEAD - _TAIL:,} bytes left out …\n".encode()
        data = os.pread(descriptor, _HEAD, 0) + gap + os.pread(descriptor, _TAIL, size - _TAIL)
    return data.decode(errors="replace")
