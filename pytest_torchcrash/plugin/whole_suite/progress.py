"""Where a supervised pytest is, by its journal."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_torchcrash import debug
from pytest_torchcrash.plugin.inner import journal
from pytest_torchcrash.plugin.inner.journal import Entry, JournalReader
from pytest_torchcrash.plugin.inner.plan import When

_HEAD, _TAIL = 1 << 16, 1 << 18  # bytes of a test's output


@dataclass
class PytestProgress:
    """`tests` has each that it has begun, and `heard` the time of its latest entry.

    `captured` has its descriptors of the files in which it captures, and so of its last words.
    It `took_over` once it has reported the crashes of its plan, and `has_returned` with
    `pytest.main`.
    """

    reader: JournalReader
    pid: int | None = None
    heard: float = field(default_factory=journal.now)
    captured: list[int] = field(default_factory=list)
    session_began: bool = False
    has_workers: bool = False
    collector: str | None = None
    files: set[str] = field(default_factory=set)
    has_collected: bool = False
    took_over: bool = False
    tests: list[journal.TestBegan] = field(default_factory=list)
    is_in_test: bool = False
    attempt: int = 0
    when: When = "setup"
    phase_began: float = field(default_factory=journal.now)
    deadline: float | None = None
    is_debugging: bool = False
    cuda_error: str = ""
    tests_ended: bool = False
    has_summary: bool = False
    has_returned: bool = False
    _opened: list[int] = field(default_factory=list)

    @property
    def test(self) -> journal.TestBegan | None:
        """The one to blame for a crash now."""
        return self.tests[-1] if self.tests and not self.tests_ended else None

    def read(self) -> Iterator[Entry]:
        """Take in the new entries, and yield each."""
        now = journal.now()
        for entry in self.reader.new_entries(skipped=journal.Reported):
            self.heard = now
            if isinstance(entry, journal.Noted):
                vars(self).update(entry.changes)
            elif isinstance(entry, journal.TestBegan):
                self.tests.append(entry)
                self.is_in_test, self.is_debugging = True, False
                self.when, self.phase_began, self.attempt = "setup", entry.time, 0
            elif isinstance(entry, journal.Collected):
                self.has_collected = True
            if self.collector and self.collector.endswith(".py"):
                self.files.add(self.collector)
            yield entry
        while self.captured:
            path = f"/proc/{self.pid}/fd/{self.captured.pop(0)}"
            with debug.ignoring(OSError):
                self._opened.append(os.open(path, os.O_RDONLY))

    @property
    def output_size(self) -> int:
        return sum(os.fstat(each).st_size for each in self._opened)

    def last_words(self) -> str:
        """Pytest empties its files after each phase, into that phase's report."""
        return "".join(map(_head_and_tail, self._opened)) + self.cuda_error

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.pop())


def _head_and_tail(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    if size <= _HEAD + _TAIL:
        data = os.pread(descriptor, size, 0)
    else:
        gap = f"\n… {size - _HEAD - _TAIL:,} bytes left out …\n".encode()
        data = os.pread(descriptor, _HEAD, 0) + gap + os.pread(descriptor, _TAIL, size - _TAIL)
    return data.decode(errors="replace")
