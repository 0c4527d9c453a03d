"""Python's objects in another process. What is not as expected raises OSError or ValueError."""

import array
from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchcrash import debug, pausing
from pytest_torchcrash.capture.stacks.memory import Memory
from pytest_torchcrash.capture.stacks.python.layout import Layout
from pytest_torchcrash.pausing import FRAMES_AT_ONCE, Pause, no_pause

# Py_TPFLAGS_*_SUBCLASS
LONG, TUPLE, BYTES, UNICODE, DICT, BASE_EXC = (1 << bit for bit in (24, 26, 27, 28, 29, 30))

_MAX_ITEMS = 1 << 24  # a larger size is damage
_MAX_TEXT = 4096
_MAX_TYPE_NAME = 200
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by the bytes of a character
_DIGIT_BITS, _MAX_DIGITS = 30, 3
_NEGATIVE = 2  # in lv_tag


class LinkedList(NamedTuple):
    """The links of a list. It is not `complete` if it leads in a circle or into bad memory."""

    addresses: Sequence[int]
    complete: bool


class Objects:
    def __init__(self, memory: Memory, layout: Layout, pause: Pause = no_pause) -> None:
        self.memory, self.layout, self.pause = memory, layout, pause
        self._names: dict[int, str | None] = {}

    def follow(self, first: int, next_offset: int) -> LinkedList:
        """A linked list of any length. A circle is found by Brent's method, with no set."""
        addresses, word = array.array("Q"), self.memory.word
        address, marker, marked_at = first, 0, 0
        try:
            while address:
                if address == marker:
                    period = len(addresses) - marked_at
                    return LinkedList(_before_repeat(addresses, period, self.pause), False)
                if len(addresses) % FRAMES_AT_ONCE == 0:
                    self.pause()
                if len(addresses) >= 2 * marked_at:
                    marker, marked_at = address, len(addresses)
                following = word(address + next_offset)
                addresses.append(address)
                address = following
        except OSError as error:
            debug.ignored(error)
            return LinkedList(addresses, False)
        return LinkedList(addresses, True)

    def is_a(self, address: int, flag: int) -> bool:
        kind = self.memory.word(address + self.layout.object_type)
        return bool(self.memory.word(kind + self.layout.type_flags) & flag)

    def type_name(self, address: int) -> str:
        kind = self.memory.word(address + self.layout.object_type)
        name = self.memory.word(kind + self.layout.type_name)
        return self.memory.string(name, _MAX_TYPE_NAME).decode(errors="replace")

    def items(self, address: int) -> list[int]:
        """The addresses in a tuple."""
        size = self._size(address, TUPLE)
        return list(array.array("Q", self.memory.read(address + self.layout.tuple_items, 8 * size)))

    def data(self, address: int) -> bytes:
        return self.memory.read(address + self.layout.bytes_data, self._size(address, BYTES))

    def text(self, address: int) -> str:
        """The start of a str. Python spells a file name's undecodable bytes as surrogates."""
        layout, memory = self.layout, self.memory
        self._require(address, UNICODE)
        state = memory.int32(address + layout.str_state) >> layout.str_kind_bit
        width, is_compact, is_ascii = state & 7, state >> 3 & 1, state >> 4 & 1
        if width not in _ENCODINGS:
            raise ValueError(f"the str at {address:#x} is damaged")
        if not is_compact:  # an instance of a subclass
            start = memory.word(address + layout.str_compact_data)
        elif is_ascii:
            start = address + layout.str_ascii_data
        else:
            start = address + layout.str_compact_data
        length = min(memory.word(address + layout.str_length), _MAX_TEXT)
        return memory.read(start, length * width).decode(_ENCODINGS[width], "surrogatepass")

    def name(self, address: int) -> str | None:
        """A str that many objects share, such as a dict's key. None for another type."""
        if address not in self._names:
            self._names[address] = self.text(address) if self.is_a(address, UNICODE) else None
        return self._names[address]

    def simple_value(self, address: int) -> str | int | None:
        """A str or an int, also within a cell. None for anything else."""
        if self.type_name(address) == "cell":
            address = self.memory.word(address + self.layout.cell_value)
        if address and self.is_a(address, UNICODE):
            return self.text(address)
        if address and self.is_a(address, LONG):
            return self._integer(address)
        return None

    def _integer(self, address: int) -> int | None:
        start = address + self.layout.object_size
        size = int.from_bytes(self.memory.read(start, 8), "little", signed=True)
        if self.layout.minor >= 12:
            count, is_negative = size >> 3, size & 3 == _NEGATIVE
        else:
            count, is_negative = abs(size), size < 0
        if count > _MAX_DIGITS:
            return None
        digits = (self.memory.int32(start + 8 + 4 * at) for at in range(count))
        value = sum(digit << _DIGIT_BITS * at for at, digit in enumerate(digits))
        return -value if is_negative else value

    def _size(self, address: int, flag: int) -> int:
        self._require(address, flag)
        size = self.memory.word(address + self.layout.object_size)
        if size > _MAX_ITEMS:
            raise ValueError(f"the object at {address:#x} is damaged")
        return size

    def _require(self, address: int, flag: int) -> None:
        if not self.is_a(address, flag):
            raise ValueError(f"the object at {address:#x} has an unexpected type")


def _before_repeat(addresses: Sequence[int], period: int, pause: Pause) -> Sequence[int]:
    """The way into a circle, and one turn of it."""
    turns = range(len(addresses) - period)
    places = pausing.each(turns, pause)
    start = next((at for at in places if addresses[at] == addresses[at + period]), len(turns))
    return addresses[: start + period]
