"""Objects that were used in a way which their library does not allow."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pytest_torchcrash import debug
from pytest_torchcrash.capture.stacks.python import PythonProcess
from pytest_torchcrash.capture.stacks.references.heap import Frame, Heap
from pytest_torchcrash.capture.stacks.references.reach import Reach
from pytest_torchcrash.record.model import ClosedMmap, Thread

_MAX_FRAMES, _MAX_OBJECTS, _MAX_VIEWS = 16, 500, 8
_MAX_EXAMINED = 20_000
_BOUND = ("builtin_function_or_method", "builtin_method", "method")
_UNBOUND = ("method_descriptor", "wrapper_descriptor", "cython_function_or_method", *_BOUND)
# After the header, in a NumPy array and in an mmap. Each begins with the address of its data.
_ARRAY_BASE, _MMAP_SIZE = 32, 8


def with_shared_objects(python: PythonProcess, threads: Sequence[Thread]) -> tuple[Thread, ...]:
    """Name the native object on which a thread makes a call, if another does so too."""
    if sum(bool(each.python.frames) for each in threads) < 2:
        return tuple(threads)
    heap = Heap(python)
    receivers = {each.tid: _receivers(heap, each.tid or 0) for each in threads}
    users = Counter(address for each in receivers.values() for address in each)
    found = []
    for thread in threads:
        shared = (name for address, name in receivers[thread.tid].items() if users[address] > 1)
        found.append(replace(thread, shares=next(shared, None)))
    return tuple(found)


def _receivers(heap: Heap, tid: int) -> dict[int, str]:
    """The value stack has a call's function, and after it the `self` or first argument."""
    found = {}
    with debug.ignoring(OSError, ValueError):
        for frame, _ in heap.python.innermost_frames(tid, 1):
            values = heap.frames.value_stack(frame)[1]
            for function, following in zip(values, [*values[1:], 0], strict=False):
                of = heap.class_of(function)
                if of and of.name.rpartition(".")[2] in _UNBOUND:
                    for each in (heap.without_method(function), following):
                        if each != function and (name := _native_class(heap, each)):
                            found[each] = name
    return found


def _native_class(heap: Heap, address: int) -> str | None:
    """The name of its class, or of its first base, that an extension defines."""
    of = heap.class_of(address)
    package, dot, _ = of.builtin.partition(".") if of else ("", "", "")
    is_extensions = dot and package not in sys.stdlib_module_names
    return of.builtin if of and is_extensions and "function" not in of.builtin else None


def closed_mmap(python: PythonProcess, tid: int, address: int) -> ClosedMmap | None:
    """Whether a thread's variables lead to a closed mmap, or to a view of one at `address`."""
    heap = Heap(python)
    word, header = heap.memory.word, heap.layout.object_size
    found: ClosedMmap | None = None
    for each in itertools.islice(_nearby(heap, tid), _MAX_EXAMINED):
        with debug.ignoring(OSError):
            owner = _owner(heap, each)
            if _builtin(heap, owner) == "mmap.mmap" and not word(owner + header):
                size = word(owner + header + _MMAP_SIZE)
                if owner != each and abs(address - word(each + header)) < size:
                    return "at_fault"
                found = "nearby"
    return found


def _nearby(heap: Heap, tid: int) -> Iterator[int]:
    """A search leaves out what refers to nothing that Python knows of, as arrays do."""
    search = Reach(heap, _MAX_OBJECTS)
    for frame in map(Frame._make, heap.python.innermost_frames(tid, _MAX_FRAMES)):
        search.add_frame(frame)
        with debug.ignoring(OSError, ValueError):
            yield from heap.variables(frame).values()
            yield from heap.table(heap.globals_of(frame)).values() if frame.is_users else ()
    for address in list(search.run().found)[:_MAX_OBJECTS]:
        yield address
        with debug.ignoring(OSError, ValueError):
            if (of := heap.class_of(address)) and of.is_container:
                yield from heap.items(address, of)
            elif of and of.own:
                yield from heap.attributes(address).values()


def _owner(heap: Heap, address: int) -> int:
    """The object whose memory an array shows."""
    for _ in range(_MAX_VIEWS):
        if _builtin(heap, address) != "numpy.ndarray":
            break
        address = heap.memory.word(address + heap.layout.object_size + _ARRAY_BASE)
    return address


def _builtin(heap: Heap, address: int) -> str | None:
    of = heap.class_of(address)
    return of.builtin if of else None


def with_overdue_callbacks(python: PythonProcess, thread: Thread) -> Thread:
    """An event loop never sleeps on callbacks that are ready, unless another thread added them."""
    if thread.running is not False or not thread.python.frames[1:]:
        return thread
    if [each.function for each in thread.python.frames[:2]] != ["select", "_run_once"]:
        return thread
    heap = Heap(python)
    with debug.ignoring(OSError, ValueError):
        variables = heap.variables(Frame(*python.innermost_frames(thread.tid or 0, 2)[-1]))
        ready = heap.attributes(variables.get("self", 0)).get("_ready", 0)
        is_polling = heap.integer(variables.get("timeout", 0)) == 0
        if not is_polling and (of := heap.class_of(ready)):
            return replace(thread, overdue=heap.length(ready, of))
    return thread
