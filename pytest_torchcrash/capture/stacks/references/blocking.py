"""The object in which a thread's frames are blocked, and the locks that they are inside."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from pytest_torchcrash import debug
from pytest_torchcrash.capture.stacks.python import PythonProcess
from pytest_torchcrash.capture.stacks.references.heap import Frame, Heap
from pytest_torchcrash.knowledge.frames import PythonKind
from pytest_torchcrash.knowledge.objects import ObjectKind

_MAX_FRAMES = 128
_LOCKS = (ObjectKind.LOCK, ObjectKind.REENTRANT_LOCK)
_BLOCKS_IN_C = (*_LOCKS, ObjectKind.SEMAPHORE, ObjectKind.SIMPLE_QUEUE)
_CODE = ("function", "method", "builtin_function_or_method", "module", "tuple", "frozenset")
_PARKED_ON = -8  # from a parked thread's semaphore to the address that it waits on


class Blocked(NamedTuple):
    address: int
    kind: Literal["lock", "object"]
    timed: bool = False


def own_frames(python: PythonProcess, tid: int) -> list[Frame]:
    """Without those that a forked process has from its parent. The innermost is first."""
    frames: list[Frame] = []
    with debug.ignoring(OSError, ValueError):
        for frame in map(Frame._make, python.innermost_frames(tid, _MAX_FRAMES)):
            frames.append(frame)
            if PythonKind.PROCESS_BOOTSTRAP.matches(frame.place):
                break
            if PythonKind.FORK.matches(frame.place):  # its target has returned
                break
    return frames


def awaited(
    heap: Heap, frames: list[Frame], futexes: Mapping[int, int | None], tid: int
) -> Blocked | None:
    """Queues, events, futures and barriers all wait in a condition's `wait`."""
    if not frames or futexes.get(tid, 0) is None:
        return None
    waiting = list(
        itertools.takewhile(lambda each: PythonKind.BLOCKING.matches(each.place), frames)
    )
    for frame in waiting:
        variables = heap.variables(frame)
        subject = variables.get("self", 0)
        is_join = PythonKind.JOINS_THREAD.matches(frame.place)
        if is_join or (frame is frames[0] and PythonKind.AWAITS_CONDITION.matches(frame.place)):
            timeout = heap.class_of(variables.get("timeout", 0))
            return Blocked(subject, "object", timeout is not None and timeout.name != "NoneType")
    for value in heap.frames.value_stack(frames[0].address)[1]:
        each = heap.without_method(_without_iterator(heap, value))
        kind = heap.kind_of(each)
        if kind in _BLOCKS_IN_C and _is_behind(heap, each, futexes.get(tid)):
            return Blocked(each, "lock" if kind in _LOCKS else "object")
    return None


def _without_iterator(heap: Heap, address: int) -> int:
    """As in `for item in iter(queue.get, None)`."""
    of = heap.class_of(address)
    return heap.fields(address, of)[0] if of and of.name == "callable_iterator" else address


def _is_behind(heap: Heap, address: int, futex: int | None) -> bool:
    """The value stack may have stale locks. The right one has the futex, if that is known."""
    of = heap.class_of(address)
    if futex is None or of is None or futex in heap.fields(address, of):
        return True
    if heap.layout.minor < 13:
        return False
    parked_on = heap.memory.word(futex + _PARKED_ON)
    return address <= parked_on < address + of.size


def held(heap: Heap, frames: list[Frame]) -> Iterator[int]:
    """A `with` keeps its lock's `__exit__` on the value stack. A thread holds its own handle."""
    for frame in frames:
        if PythonKind.THREAD_TOP.matches(frame.place):
            yield heap.variables(frame).get("self", 0)
        yield from _held_in(heap, frame)


def _held_in(heap: Heap, frame: Frame, depth: int = 0) -> Iterator[int]:
    for each in map(heap.without_method, heap.frames.value_stack(frame.address)[0]):
        of = heap.class_of(each)
        if of is None:
            continue
        attributes = heap.attributes(each)
        if of.kind in (ObjectKind.LOCK, ObjectKind.LOOP_LOCK):
            yield each
        elif of.kind is ObjectKind.CONDITION and not _is_waiting(heap, attributes):
            yield attributes.get("_lock", 0)
        elif depth < 2 and (inner := _generator_frame(heap, attributes.get("gen", 0))):
            yield from _held_in(heap, inner, depth + 1)  # as @contextmanager makes


def _generator_frame(heap: Heap, address: int) -> Frame | None:
    of = heap.class_of(address)
    return heap.frame_of(address) if of and of.is_generator else None


def _is_waiting(heap: Heap, condition: dict[str, int]) -> bool:
    """Whoever waits in a condition has let go of its lock."""
    waiters = condition.get("_waiters", 0)
    of = heap.class_of(waiters)
    return of is not None and heap.length(waiters, of) > 0


def is_data(heap: Heap, address: int) -> bool:
    """Whether it is of a type that one thread may change for another to see."""
    of = heap.class_of(address)
    return of is not None and not of.is_type and of.name not in _CODE


def is_flag(heap: Heap, module: int, name: str) -> bool:
    """Whether a global has a plain value, which can change only by assignment."""
    of = heap.class_of(heap.table(module).get(name, 0))
    return of is not None and of.is_leaf
