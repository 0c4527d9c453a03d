"""Everything that is particular to 64-bit Arm."""

import functools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_torchcrash import debug
from pytest_torchcrash.capture.stacks.processors.interface import (
    CallSite,
    Processor,
    Registers,
    SignalReturn,
)

# DWARF register numbers. x0 to x30 have their own. VG is the number of words in an SVE vector.
FRAME_POINTER, LINK_REGISTER, STACK_POINTER, PROGRAM_COUNTER, VG = 29, 30, 31, 32, 46
IRELATIVE = 1032  # R_AARCH64_IRELATIVE

_USER_REGS_STRUCT = struct.Struct("<33Q8x")  # x0 to x30, sp, pc and pstate
_SVC = bytes.fromhex("010000d4")  # svc #0
_MOV_X8 = bytes.fromhex("681180d2")  # mov x8, #139, which is rt_sigreturn
# In struct rt_sigframe: a siginfo, a ucontext up to its uc_mcontext, and fault_address.
_SIGCONTEXT_REGS = 128 + 176 + 8

_SYSTEM_CALLS = {
    22: "epoll_pwait",
    25: "fcntl",
    32: "flock",
    63: "read",
    64: "write",
    65: "readv",
    66: "writev",
    67: "pread64",
    72: "pselect6",
    73: "ppoll",
    94: "exit_group",
    95: "waitid",
    98: "futex",
    101: "nanosleep",
    115: "clock_nanosleep",
    128: "restart_syscall",
    129: "kill",
    206: "sendto",
    207: "recvfrom",
    211: "sendmsg",
    212: "recvmsg",
    260: "wait4",
}


def registers(raw: bytes, vector_length: int | None = None) -> Registers | None:
    """A frame that holds SVE vectors needs their length in bytes. The default is this machine's."""
    if len(raw) != _USER_REGS_STRUCT.size:
        return None
    values = _USER_REGS_STRUCT.unpack(raw)
    if length := vector_length or _default_vector_length():
        values += (0,) * (VG - len(values)) + (length // 8,)
    return Registers(values, values[PROGRAM_COUNTER], values[STACK_POINTER], None)


@functools.cache
def _default_vector_length() -> int | None:
    with debug.ignoring(OSError, ValueError):
        return int(Path("/proc/sys/abi/sve_default_vector_length").read_text())
    return None


def step_from_entry(values: Sequence[int], word: Callable[[int], int]) -> list[int]:
    """The caller of a function that has called nothing, as after a call to a bad address."""
    with debug.ignoring(OSError):
        # Generated code may have pushed a frame record, and then that has the caller's x29.
        if word(values[FRAME_POINTER] + 8) == values[LINK_REGISTER]:
            return step_by_frame_pointer(values, word)
    caller = list(values)
    caller[PROGRAM_COUNTER] = values[LINK_REGISTER]
    return caller


def step_by_frame_pointer(values: Sequence[int], word: Callable[[int], int]) -> list[int]:
    """The caller of a function that keeps the chain of frame records.

    A record may lie anywhere in its frame, so the caller's stack pointer is only a lower bound.
    """
    caller, frame = list(values), values[FRAME_POINTER]
    caller[FRAME_POINTER], caller[PROGRAM_COUNTER] = word(frame), word(frame + 8)
    caller[STACK_POINTER] = frame + 16
    return caller


PROCESSOR = Processor(
    stack_pointer=STACK_POINTER,
    program_counter=PROGRAM_COUNTER,
    first_argument=0,
    irelative=IRELATIVE,
    registers=registers,
    step_from_entry=step_from_entry,
    step_by_frame_pointer=step_by_frame_pointer,
    system_calls=_SYSTEM_CALLS,
    frame_anchor=FRAME_POINTER,
    signs_return_addresses=True,
    signal_return=SignalReturn("__kernel_rt_sigreturn", _MOV_X8 + _SVC, _SIGCONTEXT_REGS),
    call_site=CallSite(_SVC, (8, 0, 1, 2, 3, 4, 5)),
)
