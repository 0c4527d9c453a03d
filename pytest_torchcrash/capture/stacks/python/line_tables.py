"""From an instruction's offset in bytes to its line. CPython has had three formats."""

import functools
import struct

from pytest_torchcrash.capture.stacks.native.cursor import Cursor, FormatError

_NO_LINE = -128  # in Python 3.10
# The codes of a location entry, from Python 3.11 on. Those below ONE_LINE0 keep the line.
_ONE_LINE0, _NO_COLUMNS, _LONG, _NONE = 10, 13, 14, 15


@functools.lru_cache(maxsize=512)  # a job's processes stand on the same lines
def line(minor: int, table: bytes, first_line: int, offset: int) -> int | None:
    if offset < 0:
        return first_line
    if minor < 10:
        return _from_lnotab(table, first_line, offset)
    if minor == 10:
        return _from_linetable(table, first_line, offset)
    try:
        return _from_locations(Cursor(table), first_line, offset)
    except FormatError as error:
        raise ValueError("an instruction lies outside its code") from error


def _pairs(table: bytes) -> list[tuple[int, int]]:
    """Each step in the offset, with the step in the line."""
    return list(struct.iter_unpack("Bb", table[: len(table) // 2 * 2]))


def _from_lnotab(table: bytes, number: int, offset: int) -> int:
    for size, change in _pairs(table):
        offset -= size
        if offset < 0:
            break
        number += change
    return number


def _from_linetable(table: bytes, number: int, offset: int) -> int | None:
    for size, change in _pairs(table):
        if change != _NO_LINE:
            number += change
        offset -= size
        if offset < 0:
            return None if change == _NO_LINE else number
    return None


def _from_locations(table: Cursor, number: int, offset: int) -> int | None:
    while True:
        first = table.byte()
        code, instructions = first >> 3 & 15, (first & 7) + 1
        if code < _ONE_LINE0:
            table.take(1)
        elif code < _NO_COLUMNS:
            number += code - _ONE_LINE0
            table.take(2)
        elif code != _NONE:
            change = _varint(table)
            number += -(change >> 1) if change & 1 else change >> 1
        if code == _LONG:
            for _ in ("end line", "column", "end column"):
                _varint(table)
        offset -= 2 * instructions
        if offset < 0:
            return None if code == _NONE else number


def _varint(table: Cursor) -> int:
    value = shift = 0
    while True:
        byte = table.byte()
        value |= (byte & 63) << shift
        shift += 6
        if not byte & 64:
            return value


def handler_depth(table: bytes, offset: int) -> int:
    """The stack depth in the entry of co_exceptiontable that covers an instruction, or 0."""
    numbers, number = [], 0
    for byte in table:
        number = number << 6 | byte & 63
        if not byte & 64:
            numbers.append(number)
            number = 0
    for at in range(0, len(numbers) - 3, 4):
        start, length, _, depth_and_flag = numbers[at : at + 4]
        if start <= offset // 2 < start + length:
            return depth_and_flag >> 1
    return 0
