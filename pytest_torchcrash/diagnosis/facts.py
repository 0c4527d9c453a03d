"""The facts about a first failure that rules may test. What is not known is None or empty."""

import re
from dataclasses import dataclass

from pytest_torchcrash.diagnosis import frames
from pytest_torchcrash.diagnosis.failure import Failure
from pytest_torchcrash.record.model import Outcome, Record, Role
from pytest_torchcrash.record.stack import NativeFrame

DEEP = 1000  # frames: no ordinary stack has this many
_LARGEST_FRAME = 1 << 16
_COLLECTOR = re.compile(r"(gc_collect\w*|_?PyGC_Collect\w*|delete_garbage|collect_with_callback)\b")


@dataclass(frozen=True)
class Facts:
    outcome: Outcome
    signal: str | None
    role: Role | None
    forked: bool | None
    collecting: bool | None
    overflow: bool | None
    truncated: bool
    corrupt: bool
    depth: int
    top: tuple[NativeFrame, ...]
    caller: tuple[NativeFrame, ...]
    frames: tuple[NativeFrame, ...]
    cycle: tuple[NativeFrame, ...]
    other_threads: tuple[NativeFrame, ...]
    python: tuple[str, ...]
    error: tuple[str, ...]
    output: tuple[str, ...]
    mapping: tuple[str, ...]


def is_overflow(failure: Failure) -> bool | None:
    """Whether the fault was an access just beside the stack pointer, to no usable memory."""
    death = failure.process.death
    if not death or death.address is None or death.stack_pointer is None:
        return None
    usable = death.mapping is not None and not death.mapping.permissions.startswith("---")
    beside = abs(death.address - death.stack_pointer) < _LARGEST_FRAME
    return death.name == "SIGSEGV" and beside and not usable


def gather(outcome: Outcome, failure: Failure, record: Record) -> Facts:
    process, native, error = failure.process, failure.native, failure.error
    telling = tuple(
        f for f in native.frames if not frames.is_c_library(f) and frames.kind(f) != "runtime"
    )
    in_collector = any(_COLLECTOR.match(frame.function or "") for frame in native.frames)
    mapping = process.death and process.death.mapping
    told = f"{error.type}: {error.message}" if error else ""
    return Facts(
        outcome=outcome,
        signal=failure.signal,
        role=failure.role,
        forked=None if failure.raised_in_worker else process.forked,
        collecting=in_collector or process.collecting,
        overflow=is_overflow(failure),
        truncated=not native.complete,
        corrupt=failure.thread is not None and failure.thread.corrupt,
        depth=native.depth,
        top=telling[:1],
        caller=telling[1:2],
        frames=native.frames,
        cycle=native.cycle,
        other_threads=tuple(
            frame
            for thread in process.threads
            if thread is not failure.thread
            for frame in thread.native.frames
        ),
        python=tuple(map(frames.python_text, failure.python.frames)),
        # Also as one line, for a message may have been wrapped anywhere.
        error=(told, " ".join(told.split())) if error else (),
        # A log's record may have had to cut the passage itself.
        output=(record.output, *filter(None, [process.message])),
        mapping=(f"{mapping.permissions} {mapping.path or ''}".strip(),) if mapping else (),
    )
