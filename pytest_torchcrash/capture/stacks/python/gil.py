"""Which thread holds the GIL, and which wait for it."""

import re
from typing import Literal, NamedTuple

from pytest_torchcrash.capture.stacks.image import ProcessImage
from pytest_torchcrash.capture.stacks.python.locating import Runtime
from pytest_torchcrash.record.model import Thread

_SIZE = 224  # from `last_holder` to the end of the mutexes and conditions that follow it
_TAKES = re.compile(r"take_gil|PyEval_(RestoreThread|AcquireThread)|_PyThreadState_Attach")
_DEPTH = 6


class Gil(NamedTuple):
    """`holder` is the address of a thread's state, or 0."""

    address: int
    holder: int


def of(image: ProcessImage, runtime: Runtime, interpreter: int) -> Gil:
    """From 3.12 on it is part of an interpreter."""
    layout, memory = runtime.layout, image.memory
    owner = interpreter if layout.minor >= 12 else runtime.address
    address = owner + layout.gil_holder
    is_locked = memory.int32(owner + layout.gil_locked) == 1
    return Gil(address, memory.word(address) if is_locked else 0)


def relation(
    gil: Gil, thread: Thread, state: int | None, image: ProcessImage
) -> Literal["holds", "waits"] | None:
    if not gil.holder:
        return None
    if state == gil.holder:
        return "holds"
    if any(_TAKES.match(each.function or "") for each in thread.native.frames[:_DEPTH]):
        return "waits"
    # A stripped Python has none of those names. The futex's address is still in a register.
    registers = image.threads.get(thread.tid or 0)
    if registers and thread.running is False and thread.native.frames and image.processor:
        futex = registers.values[image.processor.first_argument]
        if gil.address <= futex < gil.address + _SIZE:
            return "waits"
    return None
