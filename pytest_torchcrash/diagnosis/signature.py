"""A short name for a failure, the same whatever the addresses within one build of torch."""

from pytest_torchcrash.diagnosis import frames
from pytest_torchcrash.diagnosis.facts import DEEP, is_overflow
from pytest_torchcrash.diagnosis.failure import Failure
from pytest_torchcrash.record.stack import NativeFrame
from pytest_torchcrash.record.symbols import shorten

_FRAMES = 3


def of(failure: Failure) -> str:
    native, python = failure.native, failure.python.frames
    innermost = [frame.function for frame in python[:1]]
    if failure.kind == "error":
        code = failure.process.exit_code
        status = "exit" if code is None else f"exit {code}"
        label = failure.error.type if failure.error else failure.signal or status
        return f"{label} in {innermost[0]}" if innermost else label
    label = failure.signal or ("hang" if failure.kind == "hang" else "crash")
    if failure.kind == "killed":
        return label  # where it happened to be says nothing about why
    if native.cycle and (native.depth >= DEEP or is_overflow(failure) or not native.complete):
        # Which frame meets the end of the stack is chance, and so is where the cycle starts.
        telling = [frame for frame in native.cycle if not frames.kind(frame)] or native.cycle
        return f"{label} in recursion of {', '.join(sorted(set(map(_name, telling))))}"
    telling = [frame for frame in native.frames if not frames.kind(frame)]
    if failure.kind == "hang":
        # A spinning or polling thread is somewhere else in its wait each time.
        telling = [frame for frame in telling if not frames.is_c_library(frame)]
        if failure.thread and failure.thread.running and python:
            telling = []
    names = list(dict.fromkeys(map(_name, telling)))[:_FRAMES]
    if failure.kind == "hang" or not names:
        names += innermost
    return f"{label} in {' < '.join(names)}" if names else label


def _name(frame: NativeFrame) -> str:
    return shorten(frame.function) if frame.function else frame.library or "??"
