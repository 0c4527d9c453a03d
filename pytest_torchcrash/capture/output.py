"""Keeping a bounded head and tail of a job's output."""

MIB = 1 << 20


class HeadAndTail:
    def __init__(self, head: int, tail: int) -> None:
        self._head_limit, self._tail_limit = head, tail
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0

    def add(self, data: bytes) -> bytes:
        """Keep `data`, and return the part of it that joined the head."""
        self._total += len(data)
        room = self._head_limit - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._tail_limit]
        return data[:room]

    def rest(self) -> bytes:
        """What follows the head."""
        dropped = self._total - len(self._head) - len(self._tail)
        gap = b"\n[torchcrash: %d bytes of output left out]\n" % dropped if dropped else b""
        return gap + self._tail

    def text(self) -> str:
        return (self._head + self.rest()).decode(errors="replace")
