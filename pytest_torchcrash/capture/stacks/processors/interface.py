"""All that the stack readers need to know of a processor."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytest_torchcrash.capture.stacks.memory import Memory

# From a frame's registers and a reader of memory words to its caller's registers.
Step = Callable[[Sequence[int], Callable[[int], int]], list[int]]

_CLOCKS = (0, 1)  # CLOCK_REALTIME and CLOCK_MONOTONIC
_TIMER_ABSTIME = 1


class Registers(NamedTuple):
    values: tuple[int, ...]  # by DWARF number
    program_counter: int
    stack_pointer: int
    in_system_call: bool | None  # None where only the code tells: ask the processor


class Sleep(NamedTuple):
    """A system call that only waits for time to pass."""

    time_address: int  # of a timespec or timeval, which both start with the seconds
    clock: int | None  # set if that time is a reading of this clock, and not a duration


class SignalReturn(NamedTuple):
    """The code to which a signal handler returns, where it has no unwind table."""

    name: str
    code: bytes
    registers_at: int  # from the stack pointer to the interrupted registers, in DWARF's order


class CallSite(NamedTuple):
    """How code makes a system call, where the kernel forgets the call as a thread stops."""

    instruction: bytes
    registers: tuple[int, ...]  # those of the number and of the arguments


class Processor(NamedTuple):
    stack_pointer: int  # its DWARF number
    program_counter: int  # its DWARF number, after all other registers that a frame restores
    first_argument: int  # the DWARF number of a system call's
    irelative: int  # the type of relocation that stores an ifunc's choice
    registers: Callable[[bytes], Registers | None]  # from a user_regs_struct, as in NT_PRSTATUS
    step_from_entry: Step  # out of a function that has pushed nothing
    step_by_frame_pointer: Step
    system_calls: Mapping[int, str]  # the names of those that we look for
    # Its DWARF number, if a step with no table cannot know the caller's stack pointer.
    frame_anchor: int | None = None
    signs_return_addresses: bool = False
    signal_return: SignalReturn | None = None
    call_site: CallSite | None = None

    def in_system_call(self, registers: Registers, memory: Memory) -> bool:
        """Whether a stopped thread was blocked in a system call, or is just leaving one."""
        if self.call_site is None:
            return bool(registers.in_system_call)
        instruction, here = self.call_site.instruction, registers.program_counter
        return any(has_code(memory, at, instruction) for at in (here, here - len(instruction)))

    def interrupted_call(self, registers: Registers, memory: Memory) -> list[int]:
        """The number and arguments of the call that a stopped thread has been set back to."""
        site = self.call_site
        if site and has_code(memory, registers.program_counter, site.instruction):
            return [registers.values[number] for number in site.registers]
        return []

    def sleep(self, call: Sequence[int]) -> Sleep | None:
        """Recognise a sleep, given a system call's number and arguments."""
        number, *arguments = call or [-1]
        match self.system_calls.get(number):
            case "nanosleep":
                return Sleep(arguments[0], None)
            case "clock_nanosleep":
                return Sleep(arguments[2], arguments[0] if arguments[1] & _TIMER_ABSTIME else None)
            case "restart_syscall" if arguments[0] in _CLOCKS and not arguments[1]:
                return Sleep(arguments[2], None)  # after a stop, with the arguments that it had
            case "select" | "pselect6" if arguments[0] == 0 and arguments[4]:
                return Sleep(arguments[4], None)  # time.sleep before Python 3.11
        return None


def has_code(memory: Memory, address: int, code: bytes) -> bool:
    try:
        return memory.read(address, len(code)) == code
    except OSError:  # no code is there at all
        return False
