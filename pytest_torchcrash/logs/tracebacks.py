"""Python tracebacks in a job's output, and whose they are."""

import re
from dataclasses import dataclass, field

import msgspec

from pytest_torchcrash.record.stack import PythonFrame, Stack, fold

_RANK_PREFIX = re.compile(r"\[rank(\d{1,9})\]: ?")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HEADER = "Traceback (most recent call last):"
_FRAME = re.compile(r'\s+File "([^"]+)", line (\d{1,9})(?:, in (\S+))?')
_EXCEPTION = re.compile(r"([A-Za-z_][\w.<>]*)(?::\s?(.*))?$")
_FROM_WORKER = re.compile(r"Caught \w+ in DataLoader worker process (\d{1,9})")
_FROM_RANK = re.compile(r"-- Process (\d{1,9}) terminated with the following error")
_NOT_FATAL = ("Exception ignored", "Exception in thread", "--- Logging error")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_MESSAGE_LINES = 12
_MAX_LINE = 4096


class Traceback(msgspec.Struct, frozen=True):
    """An exception that was printed. `fatal` is false if the program is known to have gone on.

    `rank` and `worker` are set where the text says in which process it was raised.
    """

    type: str
    message: str
    stack: Stack[PythonFrame]
    rank: int | None = None
    worker: int | None = None
    fatal: bool = True

    @property
    def summary(self) -> str:
        """The type, and the first sentence or line of the message."""
        first, *rest = self.message.lstrip("\n").split("\n")
        if first.startswith(" "):  # an indented paragraph
            first = " ".join(" ".join([first, *rest]).split()).partition(". ")[0]
        return f"{self.type}: {first.strip()}" if first.strip() else self.type


@dataclass
class _Draft:
    rank: int | None
    worker: int | None = None
    fatal: bool = True
    superseded: bool = False
    frames: list[PythonFrame] = field(default_factory=list)
    type: str | None = None
    message: list[str] = field(default_factory=list)


def parse(text: str) -> list[Traceback]:
    """The tracebacks in the order in which they begin.

    Of a chain, only the last is kept. One that merely passes on a worker's or a rank's traceback
    gives way to that.
    """
    drafts: list[_Draft] = []
    current: dict[int | None, _Draft] = {}  # ranks write at once, each with its prefix
    previous: dict[int | None, str] = {}
    for line in text.splitlines():
        line, stream = _COLOUR.sub("", line[-_MAX_LINE:]).rstrip(), None
        if prefix := _RANK_PREFIX.search(line):
            line, stream = line[prefix.end() :], int(prefix[1])
        if line.endswith(_HEADER):
            current[stream] = _begin(stream, line, previous.get(stream, ""), current.get(stream))
            drafts.append(current[stream])
        elif stream in current:
            _continue(current[stream], line)
        if line:
            previous[stream] = line
    return [
        Traceback(
            draft.type,
            "\n".join(draft.message).rstrip(),
            fold(draft.frames[::-1]),
            draft.rank,
            draft.worker,
            draft.fatal,
        )
        for draft in drafts
        if draft.type and not draft.superseded
    ]


def _begin(stream: int | None, header: str, before: str, last: _Draft | None) -> _Draft:
    draft = _Draft(stream, fatal=not before.startswith(_NOT_FATAL))
    from_rank = _FROM_RANK.search(before)
    if last and (from_rank or header.startswith("Original ") or before.startswith(_CHAINED)):
        last.superseded = True
        draft = _Draft(last.rank, last.worker, last.fatal)
    if from_rank:
        draft.rank = int(from_rank[1])
    if from_worker := _FROM_WORKER.search(before):
        draft.worker = int(from_worker[1])
    return draft


def _continue(draft: _Draft, line: str) -> None:
    if draft.type:
        if len(draft.message) < _MESSAGE_LINES:
            draft.message.append(line)
    elif frame := _FRAME.match(line):
        draft.frames.append(PythonFrame(frame[1], int(frame[2]), frame[3] or "<module>"))
    elif line.startswith("    ") and draft.frames:
        if draft.frames[-1].source is None and line.strip(" ^~"):
            draft.frames[-1] = msgspec.structs.replace(draft.frames[-1], source=line.strip())
    elif draft.frames and (raised := _EXCEPTION.match(line)):
        draft.type, draft.message = raised[1], [raised[2] or ""]
