"""The exception that a thread is handling."""

import functools
import os

from pytest_torchcrash import pausing
from pytest_torchcrash.capture.stacks.python.frames import FrameReader, printable
from pytest_torchcrash.capture.stacks.python.objects import BASE_EXC, Objects
from pytest_torchcrash.record.exceptions import Traceback
from pytest_torchcrash.record.stack import PythonFrame, fold

_MAX_ARGUMENTS = 8


def in_flight(state: int, objects: Objects, frames: FrameReader) -> Traceback | None:
    """What `sys.exception()` would give in that thread. Each generator has a slot of its own."""
    address = being_handled(state, objects)
    return read(address, objects, frames) if address else None


def being_handled(state: int, objects: Objects) -> int:
    layout, word = objects.layout, objects.memory.word
    slots = objects.follow(word(state + layout.thread_exc_info), layout.exc_info_previous)
    for slot in pausing.each(slots.addresses, objects.pause):
        value = word(slot + layout.exc_info_value)
        if value and objects.is_a(value, BASE_EXC):
            return value
    return 0


def read(exception: int, objects: Objects, frames: FrameReader) -> Traceback:
    stack = [place for _, place in passed_through(exception, objects, frames)]
    name = objects.type_name(exception)
    message = printable(_message(exception, name, objects))
    return Traceback(name, message, fold(stack, True, objects.pause))


def _message(exception: int, name: str, objects: Objects) -> str:
    """Its arguments, as far as they are strings and integers. Its `__str__` cannot be run."""
    arguments = objects.items(objects.memory.word(exception + objects.layout.exception_args))
    values = [objects.simple_value(each) for each in arguments[:_MAX_ARGUMENTS]]
    if len(values) == 1 and values[0] is not None:
        # A KeyError shows its key, unless torch has given it a message of several lines.
        is_key = name == "KeyError" and "\n" not in str(values[0])
        return repr(values[0]) if is_key else str(values[0])
    if (
        len(values) == 2
        and isinstance(values[0], int)
        and values[1] == os.strerror(values[0] % 256)
    ):
        return f"[Errno {values[0]}] {values[1]}"
    return ", ".join("…" if value is None else repr(value) for value in values)


def passed_through(
    exception: int, objects: Objects, frames: FrameReader
) -> list[tuple[int, PythonFrame]]:
    """Each frame's address and place, from where it was raised to where it is being handled."""
    layout, memory = objects.layout, objects.memory
    first = memory.word(exception + layout.exception_traceback)
    if not first or objects.type_name(first) != "traceback":  # it may have been set to None
        return []
    describe = functools.cache(frames.describe)
    found = []
    entries = objects.follow(first, layout.traceback_next).addresses
    for entry in pausing.each(entries, objects.pause):
        frame = memory.word(entry + layout.traceback_frame)
        if layout.frame_object_frame is not None:
            frame = memory.word(frame + layout.frame_object_frame)
        offset = memory.int32(entry + layout.traceback_instruction)
        found.append((frame, describe(frames.code_of(frame), offset)))
    found.reverse()
    return found
