"""Walking a thread's stack from its registers to its outermost frame."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchcrash.capture.native import expression, x86_64
from pytest_torchcrash.capture.native.cfi import Kind, Row
from pytest_torchcrash.capture.native.cursor import FormatError
from pytest_torchcrash.capture.native.memory import Memory
from pytest_torchcrash.capture.native.modules import Modules
from pytest_torchcrash.capture.native.x86_64 import PROGRAM_COUNTER, STACK_POINTER, Registers

MAX_DEPTH = 4_000_000  # a 64 MiB stack of the smallest frames


class Walk(NamedTuple):
    """One address in each frame, innermost first.

    A caller's address is its return address less one, which lies within the call instruction.
    The return address itself may belong to the next function, if the call never returns.
    """

    addresses: list[int]
    complete: bool


def unwind(registers: Registers, modules: Modules, memory: Memory) -> Walk:
    values: Sequence[int] = registers.values
    addresses: list[int] = []
    interrupted = True  # the innermost frame, or one that a signal interrupted: no call to look at
    try:
        while len(addresses) < MAX_DEPTH:
            address = values[PROGRAM_COUNTER] - (not interrupted)
            addresses.append(address)
            if row := modules.row(address):
                caller = _step(row, values, memory)
                if caller is None or (not caller[PROGRAM_COUNTER] and not row.signal_frame):
                    return Walk(addresses, True)
            else:
                caller = _guess(values, interrupted, modules, memory)
            interrupted = bool(row and row.signal_frame)
            # Stacks grow down, but a signal handler may run on one of its own. vfork keeps its
            # return address in a register, so the innermost frame may take no room.
            growth = caller[STACK_POINTER] - values[STACK_POINTER]
            if not interrupted and growth < (len(addresses) > 1):
                break
            values = caller
    except (OSError, FormatError, IndexError):
        pass  # a corrupt stack: what was read so far still helps
    return Walk(addresses, False)


def _step(row: Row, values: Sequence[int], memory: Memory) -> list[int] | None:
    """The caller's registers, or None in the outermost frame."""
    word = memory.word
    if row.cfa.expression:
        cfa = expression.evaluate(row.cfa.expression, values, word)
    else:
        cfa = values[row.cfa.register] + row.cfa.offset
    caller = list(values)
    caller[STACK_POINTER] = cfa
    for register, (kind, number, code) in row.rules.items():
        if register > PROGRAM_COUNTER:
            continue
        if kind is Kind.OFFSET:
            caller[register] = word(cfa + number)
        elif kind is Kind.VAL_OFFSET:
            caller[register] = cfa + number
        elif kind is Kind.REGISTER:
            caller[register] = values[number]
        elif kind is Kind.EXPRESSION:
            caller[register] = word(expression.evaluate(code, values, word, cfa))
        elif kind is Kind.VAL_EXPRESSION:
            caller[register] = expression.evaluate(code, values, word, cfa)
        elif register == PROGRAM_COUNTER:
            return None
    return caller


def _guess(values: Sequence[int], interrupted: bool, modules: Modules, memory: Memory) -> list[int]:
    """Step out of code that has no table, accepting only a caller that is code."""
    steps = [x86_64.step_from_entry] if interrupted else []
    for step in (*steps, x86_64.step_by_frame_pointer):
        caller = step(values, memory.word)
        if modules.is_code(caller[PROGRAM_COUNTER]):
            return caller
    raise FormatError("no unwind table, and no frame pointer")
