"""A system call at which a thread has stopped: reading its arguments, and changing its course."""

import errno
import os
import platform
import struct
from collections.abc import Callable
from typing import NamedTuple

from pytest_torchcrash.capture.linux import ptrace
from pytest_torchcrash.runs.containment import system_calls
from pytest_torchcrash.runs.containment.system_calls import AT_FDCWD


class _Layout(NamedTuple):
    """Places in the kernel's user_regs_struct, in words."""

    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int


_IS_ARM = platform.machine() == "aarch64"
_LAYOUT = (
    _Layout(8, (0, 1, 2, 3, 4, 5), 0, 31) if _IS_ARM else _Layout(15, (14, 13, 12, 7, 9, 8), 10, 19)
)
_CALLS = system_calls.by_number()
_PLACES = {
    number: dict(zip(call.arguments.split(), _LAYOUT.arguments, strict=False))
    for number, call in _CALLS.items()
}
_RED_ZONE = 128  # bytes below the stack pointer that a function may use
_SHORT_PATH, _PATH_MAX = 256, 4096
_NO_CALL = -1


class Memories:
    """Keeps /proc/TID/mem open while one thread makes call after call."""

    def __init__(self) -> None:
        self._tid, self._file = 0, -1

    def of(self, tid: int) -> int:
        if tid != self._tid:
            self.forget()
            self._file = os.open(f"/proc/{tid}/mem", os.O_RDWR)
            self._tid = tid
        return self._file

    def forget(self) -> None:
        """A thread gets new memory as it starts a program."""
        if self._tid:
            os.close(self._file)
            self._tid = 0


class StoppedCall:
    """`on_success` may correct the call's output, and returns its result."""

    def __init__(self, tid: int, raw_registers: bytes, memories: Memories) -> None:
        self.tid, self._memories = tid, memories
        self._original = raw_registers
        self._registers = memoryview(bytearray(raw_registers)).cast("q")
        number = _as_int(self._registers[_LAYOUT.number])
        # A filter of the job's own may stop other calls.
        self.kind, self._places = _CALLS.get(number), _PLACES.get(number, {})
        self._free = self._registers[_LAYOUT.stack] - _RED_ZONE
        self._is_changed = False
        self.on_success: Callable[[int], int] | None = None

    def has(self, name: str) -> bool:
        return name in self._places

    def pointer(self, name: str) -> int:
        return self._registers[self._places[name]]

    def integer(self, name: str, default: int = 0) -> int:
        """An argument of C's type int."""
        place = self._places.get(name)
        return default if place is None else _as_int(self._registers[place])

    @property
    def flags(self) -> int:
        assert self.kind
        return self.integer("flags", self.kind.implied)

    def folder_link(self, name: str = "fd") -> str:
        """The link in /proc to the descriptor, or to the current folder."""
        descriptor = self.integer(name, AT_FDCWD)
        if descriptor == AT_FDCWD:
            return f"/proc/{self.tid}/cwd"
        return f"/proc/{self.tid}/fd/{descriptor}"

    def path(self, name: str = "path") -> str:
        """Empty if the call is about a descriptor."""
        if not self.has(name) or not self.pointer(name):
            return ""
        for size in (_SHORT_PATH, _PATH_MAX):
            text, end, _ = self.read(self.pointer(name), size).partition(b"\0")
            if end:
                return os.fsdecode(text)
        raise OSError(errno.ENAMETOOLONG, "the path has no end")

    def read(self, address: int, size: int) -> bytes:
        """It is shorter where the memory ends."""
        try:
            if data := os.pread(self._memories.of(self.tid), size, address):
                return data
            self._memories.forget()  # another thread has started a program, and taken this id
            return os.pread(self._memories.of(self.tid), size, address)
        except (OSError, OverflowError) as error:
            raise _as_fault(error) from None

    def write(self, address: int, data: bytes) -> None:
        try:
            if os.pwrite(self._memories.of(self.tid), data, address) != len(data):
                raise OSError(errno.EFAULT, "the memory ends")
        except (OSError, OverflowError) as error:
            raise _as_fault(error) from None

    def replace(self, name: str, value: int) -> None:
        self._registers[self._places[name]] = value
        self._is_changed = True

    def point_to(self, name: str, data: bytes) -> None:
        """Give the call this string in place of its own. It goes below the thread's stack."""
        self._free = (self._free - len(data) - 1) & ~15
        self.write(self._free, data + b"\0")
        self.replace(name, self._free)

    def proceed(self) -> bool:
        """Let the kernel make the call. True if the thread will stop again, for `complete`."""
        if self._is_changed:
            ptrace.set_registers(self.tid, self._registers.tobytes())
        if self._is_changed or self.on_success:
            ptrace.resume_until_call_exit(self.tid)
            return True
        ptrace.resume(self.tid)
        return False

    def skip(self, result: int) -> None:
        """The kernel does not make the call. A negative `result` is an errno."""
        registers = memoryview(bytearray(self._original)).cast("q")
        registers[_LAYOUT.result] = result
        if _IS_ARM:
            ptrace.set_registers(self.tid, struct.pack("i", _NO_CALL), ptrace.NT_ARM_SYSTEM_CALL)
        else:
            registers[_LAYOUT.number] = _NO_CALL
        ptrace.set_registers(self.tid, registers.tobytes())
        ptrace.resume(self.tid)

    def complete(self, raw_registers: bytes) -> None:
        """Put the arguments back, since compiled code counts on a call leaving them alone."""
        registers = memoryview(bytearray(raw_registers)).cast("q")
        result, original = registers[_LAYOUT.result], memoryview(self._original).cast("q")
        for place in _LAYOUT.arguments:
            registers[place] = original[place]
        if self.on_success and result >= 0:
            try:
                result = self.on_success(result)
            except OSError as error:
                result = -(error.errno or errno.EIO)
        registers[_LAYOUT.result] = result
        ptrace.set_registers(self.tid, registers.tobytes())


def _as_int(register: int) -> int:
    return (register + 0x80000000 & 0xFFFFFFFF) - 0x80000000


def _as_fault(error: Exception) -> OSError:
    if isinstance(error, PermissionError):
        return error
    return OSError(errno.EFAULT, "bad address")
