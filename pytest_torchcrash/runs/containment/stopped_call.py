"""A system call at which a thread has stopped: reading its arguments, and changing its course."""

import contextlib
import ctypes
import errno
import os
import platform
import struct
from collections.abc import Callable, Iterator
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
_PATH_MAX = 4096
_NO_CALL = -1


class StoppedCall:
    """`on_success` may correct the call's output, and returns its result."""

    def __init__(self, tid: int, raw_registers: bytes) -> None:
        self.tid = tid
        self._original = raw_registers
        self._registers = memoryview(bytearray(raw_registers)).cast("q")
        number = ctypes.c_int(self._registers[_LAYOUT.number]).value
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
        return ctypes.c_int(self.pointer(name)).value if self.has(name) else default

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
        text, end, _ = self.read(self.pointer(name), _PATH_MAX).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "the path has no end")
        return os.fsdecode(text)

    def read(self, address: int, size: int) -> bytes:
        """It is shorter where the memory ends."""
        with self._memory(os.O_RDONLY) as memory:
            return os.pread(memory, size, address)

    def write(self, address: int, data: bytes) -> None:
        with self._memory(os.O_WRONLY) as memory:
            if os.pwrite(memory, data, address) != len(data):
                raise OSError(errno.EFAULT, "the memory ends")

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

    @contextlib.contextmanager
    def _memory(self, flags: int) -> Iterator[int]:
        memory = os.open(f"/proc/{self.tid}/mem", flags)
        try:
            yield memory
        except (OSError, OverflowError) as error:
            raise OSError(errno.EFAULT, "bad address") from error
        finally:
            os.close(memory)
