"""Which process a printed traceback ended. All of a job's processes write to one stream."""

import math
import re

from pytest_torchcrash.graph.failure import called_exit, end_time, main_thread
from pytest_torchcrash.graph.family import Family, is_from_multiprocessing, is_python, is_rank
from pytest_torchcrash.knowledge import launchers, lost_peers, waits
from pytest_torchcrash.knowledge.frames import NativeKind, PythonKind
from pytest_torchcrash.logs import progress
from pytest_torchcrash.logs.formats import tracebacks
from pytest_torchcrash.record.exceptions import Traceback
from pytest_torchcrash.record.model import Process, Record

_RELAY_SECONDS = 0.5  # output is timed when we read it, which may be after its writer has gone
_BUFFERED = 8192  # bytes that Python may have held back, and prints only as it exits
_GIVES_UP = re.compile(
    r"what\(\):|terminated with exception:|^libgomp: |OMP: Error|hipError\w+: |HSA_STATUS_ERROR"
    r"|Memory access fault by|failed assertion|Terminating the process after|coredump: Detected"
)
_RANK_PREFIX = re.compile(r"\[rank(\d{1,6})\]")
_MAX_FINAL_LINES = 16


def all_of(record: Record) -> tuple[Traceback, ...]:
    if record.log:
        return tuple(each.raised for each in record.processes if each.raised)
    return tracebacks.parse(record.output) if record.exceptions is None else record.exceptions


def by_process(record: Record, family: Family) -> dict[int, Traceback]:
    """The exception that ended each process's program, under the process's id()."""
    if record.log:
        return {id(each): each.raised for each in record.processes if each.raised}
    left = [each for each in all_of(record) if each.fatal and each.origin != "feeder"]
    found: dict[int, Traceback] = {}
    for process in record.processes:
        if error := _known_own(process, record, family):
            printed = [each for each in left if _is_same(each, error)]
            found[id(process)] = printed[-1] if printed else error
            left = [each for each in left if each is not found[id(process)]]
    printing = (each for each in record.processes if not launchers.is_daemon(each.command))
    latest_first = sorted(printing, key=end_time, reverse=True)
    tests = _names_its_rank, _was_in_flight, _was_uncaught, _stopped_the_ranks, _was_its_last_word
    for is_own in tests:
        for process in latest_first if left else ():
            if id(process) in found or process.exit_code == 0:
                continue
            own = [each for each in left if is_own(each, process, record, family)]
            if error := next(reversed(own), None):
                found[id(process)] = error
                left = [each for each in left if each is not error]
    for process in record.processes:
        if id(process) not in found and (error := _in_flight(process)):
            found[id(process)] = tracebacks.unwrapped(error)
    return found


def last_words(record: Record) -> str | None:
    """The last line of output, before any launcher began to report."""
    output = record.output
    if notices := list(launchers.notices().finditer(output)):
        start = notices[-1].start()
        for notice in reversed(notices):  # those of the last attempt stand together
            start = notice.start() if output.count("\n", notice.start(), start) < 4 else start
        output = output[: output.rfind("\n", 0, start) + 1]
    lines = [line.strip() for line in output[-_BUFFERED:].splitlines() if line.strip()]
    is_progress = progress.shape(lines[-1]) in map(progress.shape, lines[-4:-1]) if lines else True
    return None if is_progress else lines[-1]


def _known_own(process: Process, record: Record, family: Family) -> Traceback | None:
    """One that was read from its memory, or from a file that only it writes its errors to."""
    ending = (each for each in reversed(process.exceptions) if each.fatal)
    return next((each for each in ending if _was_uncaught(each, process, record, family)), None)


def _is_same(printed: Traceback, read: Traceback) -> bool:
    """A traceback that was passed on begins where it was first raised."""
    stacks = (printed.relayed_at or printed.stack, read.relayed_at or read.stack)
    one, other = ([(each.file, each.line) for each in stack.frames[-3:]] for stack in stacks)
    is_wrapped = read.type.endswith("ExceptionGroup") or printed.origin == "pool"
    return one == other and (is_wrapped or printed.type.endswith(read.type))


def _names_its_rank(error: Traceback, process: Process, record: Record, family: Family) -> bool:
    if error.rank is None or not is_rank(process):
        return False
    # mp.spawn counts on each host, and prints the traceback after its rank has gone.
    is_spawned = error.origin == "child"
    number = process.local_rank if is_spawned and process.local_rank is not None else process.rank
    return error.rank == number and _is_within(error, process, any_delay=True)


def _in_flight(process: Process) -> Traceback | None:
    """The exception whose handler called `os._exit`."""
    thread = called_exit(process) if process.exit_code else None
    is_own_call = thread and thread.handling and not called_exit_natively(process)
    return thread.handling if thread and is_own_call else None


def _was_in_flight(error: Traceback, process: Process, record: Record, family: Family) -> bool:
    def origin(each: Traceback) -> list[tuple[str, int | None]]:
        return [(frame.file, frame.line) for frame in each.stack.frames[:1]]

    handled = _in_flight(process)
    return handled is not None and origin(tracebacks.unwrapped(handled)) == origin(error)


def _stopped_the_ranks(error: Traceback, process: Process, record: Record, family: Family) -> bool:
    """Where each rank logs its own exception, the one that lost no peer has come least far."""
    if not (is_rank(process) and lost_peers.is_own_failure(error)):
        return False

    def progress_made(rank: Process) -> tuple[int, float]:
        groups = rank.collectives.groups if rank.collectives else ()
        return sum(each.last or 0 for each in groups), end_time(rank)

    ranks = next(each for each in family.rounds if any(one is process for one in each))
    if process is not min(ranks, key=progress_made):
        return False
    return _was_its_last_word(error, process, record, family)


def _was_uncaught(error: Traceback, process: Process, record: Record, family: Family) -> bool:
    if not _may_be(error, process) or _has_called_exit(process):
        return False
    thread = main_thread(process)
    is_finishing = thread is not None and waits.is_finishing(thread)
    interrupted = process.death is not None and process.death.name == "SIGINT"
    if not (process.exit_code == 1 or is_finishing or interrupted):
        return False
    if error.origin == "child":
        return _is_multiprocessing_child(process) and _is_within(error, process)
    outermost = (error.relayed_at or error.stack).frames[-1:]
    if not PythonKind.PROGRAM_TOP.is_in(outermost) or _is_multiprocessing_child(process):
        return False
    # With -m, Python ends in the same way after sys.exit, and so it does where we saw no stack.
    is_sure = thread is not None and "-m" not in process.command[:3] and not is_finishing
    went_on = not is_sure and _went_on(error, record) and outermost[0].function == "<module>"
    return not went_on and _runs(process, outermost[0].file) and _is_within(error, process)


def _was_its_last_word(error: Traceback, process: Process, record: Record, family: Family) -> bool:
    """Many programs catch an exception, print it and exit with a failure."""
    if not (process.exit_code and _may_be(error, process, family)) or called_exit_natively(process):
        return False
    if error.origin == "child" and not _is_multiprocessing_child(process):
        return False
    return not _went_on(error, record) and _is_within(error, process, any_delay=True)


def called_exit_natively(process: Process) -> bool:
    thread = called_exit(process)
    source = thread.python.frames[0].source if thread and thread.python.frames else None
    return thread is not None and "exit" not in (source or "")


def _may_be(error: Traceback, process: Process, family: Family | None = None) -> bool:
    """With `family`, also where it came from a process below, that we could not see."""
    if (
        error.rank is not None
        and error.origin != "child"
        and process.rank not in (None, error.rank)
    ):
        return False
    if launchers.is_remote(process.command):
        return False
    if launchers.is_report(error) and process.role in ("rank", "worker") and error.rank is None:
        return "CalledProcess" in error.type
    return is_python(process) or (
        process.role == "main" and family is not None and not family.runs_python(process)
    )


def _has_called_exit(process: Process) -> bool:
    thread = main_thread(process)
    by_python = thread is not None and NativeKind.SYSTEM_EXIT.is_in(thread.native.frames)
    return called_exit(process) is not None or (
        by_python and not _is_multiprocessing_child(process)
    )


def _is_multiprocessing_child(process: Process) -> bool:
    return process.role != "main" and is_from_multiprocessing(process)


def _runs(process: Process, file: str) -> bool:
    """Whether a traceback that begins in this file can be of the process's program."""
    if not process.command or file.startswith("<") or file.endswith("runpy.py"):
        return file != "<string>" or not process.command or "-c" in process.command
    name = file.rpartition("/")[2]
    return any(word.rpartition("/")[2] == name for word in process.command)


def _is_within(error: Traceback, process: Process, any_delay: bool = False) -> bool:
    end = math.inf if any_delay or process.ended is None else process.ended + _RELAY_SECONDS
    return error.time is None or (process.started or 0) <= error.time <= end


def _went_on(error: Traceback, record: Record) -> bool:
    """A little progress that ends the output may only have come out of a buffer."""
    if not error.outlived:
        return False
    after = record.output.rpartition(error.type)[2]
    return len(after) > 2 * _BUFFERED or last_words(record) is not None


def final_lines(record: Record, process: Process) -> list[str]:
    """Where a process that had no exception may have said why it ends. The output has no pids."""
    own = (
        line
        for line in record.output.splitlines()
        if _GIVES_UP.search(line) and not _is_another_ranks(line, process)
    )
    return list(dict.fromkeys([*own, *filter(None, [last_words(record)])]))[-_MAX_FINAL_LINES:]


def _is_another_ranks(line: str, process: Process) -> bool:
    named = _RANK_PREFIX.match(line)
    return named is not None and process.rank not in (None, int(named[1]))
