"""A thread's frames: their files, functions, lines and local variables."""

import struct
from collections.abc import Iterator, Sequence

from pytest_torchcrash import debug, pausing
from pytest_torchcrash.capture.stacks.python import line_tables
from pytest_torchcrash.capture.stacks.python.cells import Cells
from pytest_torchcrash.capture.stacks.python.objects import Objects
from pytest_torchcrash.encoding import encodable
from pytest_torchcrash.record.stack import PythonFrame

_OWNED_BY_GENERATOR = 1
_OWNED_BY_INTERPRETER = 3  # this and above mark where C code called Python. They are no frames.
_MAX_COUNTED = 256
_BLOCK_SIZE = 12  # of a PyTryBlock
_TAG_BITS, _TAGGED_INT = 3, 3  # of a reference on the stack, from Python 3.14 on


class FrameReader:
    def __init__(self, objects: Objects, runtime: int) -> None:
        self._cells = Cells(objects, runtime)
        self._objects, self._memory, self._layout = objects, objects.memory, objects.layout
        self._known: dict[tuple[int, ...], PythonFrame | None] = {}
        layout = objects.layout
        # One read for each frame: its code, its instruction, and from 3.11 on its owner.
        gap = layout.frame_instruction - layout.frame_code - 8
        if layout.minor < 11:
            self._fields = struct.Struct(f"<{layout.frame_code}xQ{gap}xi")
        else:
            to_owner = layout.frame_owner - layout.frame_instruction - 8
            self._fields = struct.Struct(f"<{layout.frame_code}xQ{gap}xQ{to_owner}xB")

    def innermost(self, state: int) -> int:
        """The address of a thread's current frame, or 0."""
        frame = self._memory.word(state + self._layout.thread_frame)
        if frame and self._layout.cframe_frame is not None:
            return self._memory.word(frame + self._layout.cframe_frame)
        return frame

    def stack(self, state: int) -> tuple[list[PythonFrame], bool]:
        """Innermost first, and whether the outermost was reached."""
        frames: list[PythonFrame] = []
        with debug.ignoring(OSError, ValueError):
            chain = self._objects.follow(self.innermost(state), self._layout.frame_previous)
            for piece in pausing.pieces(chain.addresses, self._objects.pause):
                frames.extend(filter(None, map(self.place, piece)))
            return frames, chain.complete
        return frames, False

    def innermost_frames(self, state: int, limit: int) -> list[tuple[int, PythonFrame]]:
        """The address and the place of each."""
        found = []
        address = self.innermost(state)
        for _ in range(limit):
            if not address:
                break
            if place := self.place(address):
                found.append((address, place))
            address = self._memory.word(address + self._layout.frame_previous)
        return found

    def variables(self, state: int, wanted: PythonFrame, names: Sequence[str]) -> Iterator[int]:
        """The addresses of these variables' values, in the innermost frame that equals `wanted`."""
        return (value for name, value in self.all_variables(state, wanted) if name in names)

    def all_variables(self, state: int, wanted: PythonFrame) -> Iterator[tuple[str, int]]:
        chain = self._objects.follow(self.innermost(state), self._layout.frame_previous)
        addresses = pausing.each(chain.addresses, self._objects.pause)
        frame = next((each for each in addresses if self.place(each) == wanted), None)
        return self.variables_at(frame) if frame else iter(())

    def _slot_names(self, code: int) -> list[int]:
        layout = self._layout
        tables = filter(None, [layout.code_variables, layout.code_cells, layout.code_free])
        return [each for at in tables for each in self._objects.items(self._memory.word(code + at))]

    def variables_at(self, frame: int) -> Iterator[tuple[str, int]]:
        for slot, name in enumerate(self._slot_names(self.code_of(frame))):
            if value := self._slot(frame, slot):
                yield self._objects.name(name) or "", value

    def _slot(self, frame: int, number: int) -> int:
        """The address of the object in it, or 0."""
        value = self._memory.word(frame + self._layout.frame_locals + 8 * number)
        return 0 if value & _TAG_BITS == _TAGGED_INT else value & ~_TAG_BITS

    def value_stack(self, frame: int) -> tuple[list[int], list[int]]:
        """What its `with` and `try` blocks keep there, and the rest, of which some may be stale."""
        code = self.code_of(frame)
        first = len(self._slot_names(code))
        size = min(self._memory.int32(code + self._layout.code_stack_size), _MAX_COUNTED)
        values = [self._slot(frame, first + at) for at in range(size)]
        depth = self._handler_depth(frame, code)
        return values[:depth], values[depth:]

    def _handler_depth(self, frame: int, code: int) -> int:
        """The depth to which an exception would unwind the value stack."""
        layout, memory = self._layout, self._memory
        if layout.minor < 11:
            blocks = memory.int32(frame + layout.frame_block_count)
            last = frame + layout.frame_block_levels + _BLOCK_SIZE * (blocks - 1)
            return memory.int32(last) if blocks > 0 else 0
        offset = memory.word(frame + layout.frame_instruction) - self._instructions(frame, code)
        table = self._objects.data(memory.word(code + layout.code_handlers))
        return line_tables.handler_depth(table, offset)

    def calls(self, state: int) -> tuple[int, ...]:
        """How many frames each call of the interpreter's loop runs, innermost first."""
        layout, counts, count = self._layout, [], 0
        address = self.innermost(state)
        for _ in range(_MAX_COUNTED):
            if not address:
                break
            count += self.place(address) is not None
            if self._begins_call(address) and count:
                counts.append(count)
                count = 0
            address = self._memory.word(address + layout.frame_previous)
        return tuple(counts)

    def _begins_call(self, frame: int) -> bool:
        """Whether C code called it. From 3.11 on, one Python function calls another without C."""
        layout = self._layout
        if layout.minor < 11:
            return True
        is_entry, owner = self._memory.read(frame + layout.frame_owner - 1, 2)
        return bool(is_entry) if layout.minor == 11 else owner >= _OWNED_BY_INTERPRETER

    def code_of(self, frame: int) -> int:
        return self._memory.word(frame + self._layout.frame_code) & ~_TAG_BITS

    def describe(self, code: int, offset: int) -> PythonFrame:
        """The frame that is at `offset` bytes into a code object's instructions."""
        layout, objects, word = self._layout, self._objects, self._memory.word
        objects.pause()
        table = objects.data(word(code + layout.code_lines))
        first_line = self._memory.int32(code + layout.code_first_line)
        line = line_tables.line(layout.minor, table, first_line, offset)
        file, name = (objects.text(word(code + at)) for at in (layout.code_file, layout.code_name))
        source = printable(self._cells.source(file, line) or "") or None
        return PythonFrame(printable(self._cells.name(file)), line or None, printable(name), source)

    def place(self, address: int) -> PythonFrame | None:
        """None for one that Python's own tracebacks leave out."""
        key = self._memory.unpack(self._fields, address)
        if key not in self._known:
            self._known[key] = self._decode(address, *key)
        return self._known[key]

    def _decode(
        self, frame: int, code: int, instruction: int, owner: int = 0
    ) -> PythonFrame | None:
        layout, code = self._layout, code & ~_TAG_BITS
        if layout.minor < 11:
            return self.describe(code, 2 * instruction if layout.minor == 10 else instruction)
        if owner >= _OWNED_BY_INTERPRETER:
            return None
        offset = instruction - self._instructions(frame, code)
        has_begun = offset >= 2 * self._memory.int32(code + layout.code_first_traceable)
        return self.describe(code, offset) if has_begun or owner == _OWNED_BY_GENERATOR else None

    def _instructions(self, frame: int, code: int) -> int:
        """Where they start. Without the GIL, each thread may run a copy of its own."""
        layout, memory = self._layout, self._memory
        if layout.code_copies is None:
            return code + layout.code_instructions
        index = memory.int32(frame + layout.frame_copy_index)
        return memory.word(memory.word(code + layout.code_copies) + 8 + 8 * index)


def printable(text: str) -> str:
    """Spell out the surrogates, which JSON cannot hold: as bytes, where they stand for bytes."""
    try:
        return encodable(text)
    except UnicodeEncodeError:  # a surrogate that stands for no byte
        return text.encode(errors="backslashreplace").decode()
