"""Everything that is particular to x86-64."""

import struct
from collections.abc import Callable, Sequence

from pytest_torchcrash.capture.stacks.processors.interface import Processor, Registers

# DWARF register numbers. The return address has a column of its own, after the last register.
FRAME_POINTER, STACK_POINTER, PROGRAM_COUNTER = 6, 7, 16
IRELATIVE = 37  # R_X86_64_IRELATIVE

_DWARF_ORDER = "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip"
_USER_REGS_STRUCT = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip"
    " cs eflags rsp ss fs_base gs_base ds es fs gs"
)
_LAYOUT = struct.Struct("<27Q")
_NO_SYSTEM_CALL = (1 << 64) - 1

_SYSTEM_CALLS = {
    0: "read",
    1: "write",
    7: "poll",
    17: "pread64",
    19: "readv",
    20: "writev",
    23: "select",
    35: "nanosleep",
    44: "sendto",
    45: "recvfrom",
    46: "sendmsg",
    47: "recvmsg",
    61: "wait4",
    62: "kill",
    72: "fcntl",
    73: "flock",
    202: "futex",
    219: "restart_syscall",
    230: "clock_nanosleep",
    231: "exit_group",
    232: "epoll_wait",
    247: "waitid",
    270: "pselect6",
    271: "ppoll",
    281: "epoll_pwait",
}


def registers(raw: bytes) -> Registers | None:
    if len(raw) != _LAYOUT.size:
        return None
    named = dict(zip(_USER_REGS_STRUCT.split(), _LAYOUT.unpack(raw), strict=True))
    values = tuple(named[name] for name in _DWARF_ORDER.split())
    return Registers(values, named["rip"], named["rsp"], named["orig_rax"] != _NO_SYSTEM_CALL)


def step_from_entry(values: Sequence[int], word: Callable[[int], int]) -> list[int]:
    """The caller of a function that has pushed nothing, as after a call to a bad address."""
    caller = list(values)
    caller[PROGRAM_COUNTER] = word(values[STACK_POINTER])
    caller[STACK_POINTER] += 8
    return caller


def step_by_frame_pointer(values: Sequence[int], word: Callable[[int], int]) -> list[int]:
    """The caller of a function that keeps the chain of saved rbp values."""
    caller, frame = list(values), values[FRAME_POINTER]
    caller[FRAME_POINTER], caller[PROGRAM_COUNTER] = word(frame), word(frame + 8)
    caller[STACK_POINTER] = frame + 16
    return caller


PROCESSOR = Processor(
    stack_pointer=STACK_POINTER,
    program_counter=PROGRAM_COUNTER,
    first_argument=5,  # rdi
    irelative=IRELATIVE,
    registers=registers,
    step_from_entry=step_from_entry,
    step_by_frame_pointer=step_by_frame_pointer,
    system_calls=_SYSTEM_CALLS,
)
