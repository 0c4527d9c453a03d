"""Passing over ordinary output unread. Cleaning and reading a line costs far more than a search."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

# Whatever a reader can begin on or go on with has one of these.
_SIGNS = (
    b"Traceback",
    b'File "',
    b"frame #",
    b"0x0000",
    b"[0x",
    b"terminat",
    b"Terminated",
    b"Fatal ",
    b"fatal exception",
    b"ignal",
    b"ion fault",
    b"segfault",
    b"core dumped",
    b"illed",
    b"Abort",
    b"us error",
    b"llegal ",
    b"point exception",
    b"rror: ",
    b"exit",
    b"Exit",
    b"xception",
    b"(): ",
    b"corrupt",
    b"detected",
    b"traps: ",
    b"Timeout (",
    b"ing program",
    b"etaching",
    b"ttaching",
    b" version",
    b"[pip",
    b"[conda",
)
_BLOCK = 1 << 14
_WHOLE = 16  # blocks at either end of a log that are read whatever they hold
_PASSAGE = 1 << 18


def passages(pieces: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The text around each sign of a failure, after the number of lines skipped to reach it."""
    skipped, passage = 0, b""
    for wanted, block in _sifted(_blocks(pieces)):
        if passage and (not wanted or len(passage) >= _PASSAGE):
            cut = _last_break(passage) if wanted else len(passage)
            yield skipped, passage[:cut]
            skipped, passage = 0, passage[cut:]
        if wanted:
            passage += block
        else:
            skipped += block.count(b"\n") or 1
    if passage:
        yield skipped, passage


def _last_break(passage: bytes) -> int:
    """After a line that is shorter than the one before it, no wrapped line is parted."""
    lines = passage[-_BLOCK:].splitlines(keepends=True)
    cut = len(passage)
    for line, before in itertools.pairwise(reversed(lines)):
        if len(line) < len(before):
            return cut
        cut -= len(line)
    return len(passage)


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks that end with a line, unless the line is longer than several of them."""
    rest = b""
    for piece in pieces:
        data, start = rest + piece, 0
        while len(data) - start >= 4 * _BLOCK:
            least, most = start + _BLOCK, start + 4 * _BLOCK
            ends = (data.find(mark, least, most) + 1 for mark in (b"\n", b"\r", b" "))
            end = next(filter(None, ends), most)
            yield data[start:end]
            start = end
        rest = data[start:]
    if rest:
        yield rest


def _sifted(blocks: Iterator[bytes]) -> Iterator[tuple[bool, bytes]]:
    """Each block, and whether it or a neighbour has a sign."""
    waiting: deque[tuple[bool, bytes]] = deque()
    after_sign = False
    for number, block in enumerate(blocks):
        has_sign = number < _WHOLE or _has_sign(block)
        if has_sign and waiting:
            waiting[-1] = True, waiting[-1][1]
        waiting.append((has_sign or after_sign, block))
        after_sign = has_sign
        if len(waiting) > _WHOLE:
            yield waiting.popleft()
    for _, block in waiting:
        yield True, block


def _has_sign(block: bytes) -> bool:
    unwrapped = block.replace(b"\n", b"")
    return any(sign in unwrapped for sign in _SIGNS)
