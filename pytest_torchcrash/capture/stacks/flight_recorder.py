"""torch's flight recorder, read from a rank's memory.

Its layout is private to torch. The size of an entry selects a known layout, every entry is checked
against what must hold for it, and nothing is reported unless all of them pass.
"""

import functools
import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pytest_torchcrash import debug
from pytest_torchcrash.capture.stacks.image import ProcessImage
from pytest_torchcrash.capture.stacks.memory import Memory
from pytest_torchcrash.capture.stacks.native import modules
from pytest_torchcrash.capture.stacks.python import locating
from pytest_torchcrash.capture.stacks.python.frames import FrameReader
from pytest_torchcrash.capture.stacks.python.objects import Objects
from pytest_torchcrash.knowledge import collectives
from pytest_torchcrash.knowledge.collectives import GroupSetup, RecorderEntry
from pytest_torchcrash.record.collectives import Collectives
from pytest_torchcrash.record.stack import PythonFrame

# `FlightRecorder<...>::get()::instance`: gloo's and the newer backends', then ProcessGroupNCCL's.
_INSTANCES = {
    "libtorch_cpu.so": ("_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance",),
    "libtorch_cuda.so": (
        "_ZZN4c10d14FlightRecorderIN3c104cuda9CUDAEventEE3getEvE8instance",
        "_ZZN4c10d14FlightRecorderIN2at4cuda9CUDAEventEE3getEvE8instance",
        "_ZZN4c10d14FlightRecorder3getEvE8instance",
    ),
}
_RING = struct.Struct("<48xQQ8xQQQ")  # entries_.begin and end, max_entries_, next_, id_
_PAIR = struct.Struct("<QQ")  # a std::string's data and size, or a std::vector's begin and end
_SMALL_VECTOR = struct.Struct("<QI")
_PY_FRAME = struct.Struct("<Qi4x")
# Within an entry, from the end of its ids. A std::tuple holds its members in reverse.
_GROUP_NAME, _NUMBER, _NAME, _TRACEBACK, _CREATED = 40, 72, 96, 128, 160
_IS_P2P, _INPUT_DIMS, _SIZES = 176, 224, 368
_FRAMES_IN_TRACEBACK = 8
# std::map: the root within the map; within a node, its children and what our map holds.
_ROOT, _CHILDREN, _DESCRIPTION, _KEY_NAME, _RANKS = 16, 16, 32, 64, 96
_PROFILING_NAME = re.compile(r"[\w-]+:[\w <>-]+")
_YEAR_2020, _YEAR_2100 = 1.57e18, 4.1e18  # in nanoseconds
_MAX_ENTRIES, _MAX_ITEMS, _MAX_TEXT = 2000, 1 << 20, 512


class _Layout(NamedTuple):
    ids: int  # bytes at the start of an entry
    members: int  # where the recorder has pg_name_to_ranks_


# By the size of an entry, whose last word is `retired_`.
_LAYOUTS = {464: _Layout(8, 144), 504: _Layout(8, 144), 512: _Layout(16, 208)}


def read(image: ProcessImage) -> Collectives | None:
    """None if nothing was recorded. Raises OSError or ValueError if it does not check out."""
    entries: list[tuple[int, RecorderEntry]] = []
    setups: dict[str, GroupSetup] = {}
    for recorder in _recorders(image):
        begin, end, limit, _, made = image.memory.unpack(_RING, recorder)
        if not made:
            continue
        count = min(made, limit)
        size, rest = divmod(end - begin, count or 1)
        _check(not rest and size in _LAYOUTS, "its entries have an unknown size")
        reader = _EntryReader(image, _LAYOUTS[size], size)
        for number in range(made - min(count, _MAX_ENTRIES), made):
            image.pause()
            entries.append(reader.entry(begin + number % limit * size, number))
        setups |= _setups(image.memory, recorder + _LAYOUTS[size].members)
    if not entries:
        return None
    entries.sort(key=lambda pair: pair[0])
    return collectives.gather((entry for _, entry in entries), setups)


def count(image: ProcessImage) -> int | None:
    """How many collectives it has begun. None if that cannot be read."""
    with debug.ignoring(OSError, ValueError):
        return sum(image.memory.unpack(_RING, each)[-1] for each in _recorders(image))
    return None


def _check(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _recorders(image: ProcessImage) -> Iterator[int]:
    for region in image.regions:
        if region.offset:
            continue
        library = modules.original_path(image, region).rpartition("/")[2]
        if library not in _INSTANCES:
            continue
        if address := modules.variable(image, region, _INSTANCES[library]):
            yield from filter(None, [image.memory.word(address)])
        else:  # its symbol is private, and so only in the file
            _check(image.files(region), f"{library} was deleted or replaced while the job ran")


def _text(memory: Memory, address: int) -> str:
    data, size = memory.unpack(_PAIR, address)
    _check(size <= _MAX_TEXT, "a name in it is too long")
    return str(memory.unpack(struct.Struct(f"{size}s"), data)[0], "utf-8")


def _vector(memory: Memory, address: int) -> bytes:
    begin, end = memory.unpack(_PAIR, address)
    _check(0 <= end - begin <= 8 * _MAX_ITEMS and not (end - begin) % 8, "a list in it is damaged")
    return memory.read(begin, end - begin)


def _setups(memory: Memory, address: int) -> dict[str, GroupSetup]:
    found: dict[str, GroupSetup] = {}
    nodes, seen = [memory.word(address + _ROOT)], {0}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            members = memoryview(_vector(memory, node + _RANKS)).cast("Q").tolist()
            _check(max(members, default=0) < _MAX_ITEMS, "a group's ranks are out of range")
            setup = GroupSetup(_text(memory, node + _DESCRIPTION), members)
            found[_text(memory, node + _KEY_NAME)] = setup
            nodes += memory.unpack(_PAIR, node + _CHILDREN)
    return found


class _EntryReader:
    def __init__(self, image: ProcessImage, layout: _Layout, size: int) -> None:
        self._memory, self._layout, self._size = image.memory, layout, size
        # The recorder keeps the code objects alive, also after Python has shut down.
        runtime = locating.find(image)
        self._frames = runtime and FrameReader(
            Objects(image.memory, runtime.layout), runtime.address
        )
        self._site = functools.cache(self._read_site)

    def entry(self, address: int, expected_id: int) -> tuple[int, RecorderEntry]:
        """When it was made, and the entry."""
        memory, start = self._memory, address + self._layout.ids
        _check(memory.word(address) == expected_id, "its entries are not numbered in order")
        name, created = _text(memory, start + _NAME), memory.word(start + _CREATED)
        _check(_PROFILING_NAME.fullmatch(name), "an entry names no collective")
        _check(_YEAR_2020 < created < _YEAR_2100, "an entry has no time")
        flags = [memory.word(at) & 0xFF for at in (address + self._size - 8, start + _IS_P2P)]
        _check(max(flags) <= 1, "a flag in it is neither true nor false")
        traceback = memory.word(start + _TRACEBACK)
        stack = self._site(_vector(memory, traceback + _FRAMES_IN_TRACEBACK)) if traceback else ()
        group, number = _text(memory, start + _GROUP_NAME), memory.word(start + _NUMBER)
        size = self._elements(start)
        return created, RecorderEntry(group, number, name, size, stack, *map(bool, flags))

    def _elements(self, start: int) -> int | None:
        """Of the first input."""
        dimensions, sizes = self._numbers(start + _INPUT_DIMS), self._numbers(start + _SIZES)
        return math.prod(sizes[: dimensions[0]]) if dimensions else None

    def _numbers(self, address: int) -> tuple[int, ...]:
        data, count = self._memory.unpack(_SMALL_VECTOR, address)
        _check(count <= _MAX_ITEMS, "a shape in it is damaged")
        return self._memory.unpack(struct.Struct(f"<{count}q"), data)

    def _read_site(self, frames: bytes) -> tuple[PythonFrame, ...]:
        _check(not len(frames) % _PY_FRAME.size, "a stack in it is damaged")
        if not self._frames:
            return ()
        return collectives.call_site(
            self._frames.describe(code, offset) for code, offset in _PY_FRAME.iter_unpack(frames)
        )
