"""Who could end a thread's wait: a thread, a process, or one that has already failed."""

import dataclasses
import re
from collections.abc import Iterable

from msgspec.structs import replace

from pytest_torchcrash.graph import connections, wakers
from pytest_torchcrash.graph import failure as failures
from pytest_torchcrash.graph.events import Events
from pytest_torchcrash.graph.failure import Failure, hanging, is_there, main_thread
from pytest_torchcrash.graph.family import is_from_multiprocessing, is_rank
from pytest_torchcrash.knowledge import frames, launchers, lost_peers, waits
from pytest_torchcrash.knowledge.frames import PythonKind
from pytest_torchcrash.knowledge.waits import Wait
from pytest_torchcrash.logs.formats import tracebacks
from pytest_torchcrash.record.exceptions import Origin
from pytest_torchcrash.record.model import Process, Role, Thread

_PIPE = re.compile(r"pipe:\[(\d+)\]")


def causes(hang: Failure, events: Events) -> list[Failure]:
    process, thread = hang.process, hang.waiting or Thread()
    if error := exception_behind(hang, events):
        return [error]
    children = events.family.children(process)
    if not is_rank(process) and any(is_rank(each) and is_there(each) for each in children):
        return _states(filter(is_rank, children), events)  # a launcher, however it waits
    match hang.wait:
        case Wait.BATCH:
            workers = [each for each in children if each.role == "worker"]
            pinning = [
                each for each in process.threads if PythonKind.PINS_MEMORY.is_in(each.python.frames)
            ]
            at_work = [
                each for each in _hangs(process, pinning) if each.wait in (Wait.NOTHING, Wait.GPU)
            ]
            lost = _printed(hang, events, "feeder", "worker") + _printed(hang, events, "thread")
            return _states(workers, events) + at_work + lost
        case Wait.CHILD:
            return _children(hang, children, events)
        case Wait.PIPE:
            return _at_other_end(hang, events)
        case Wait.SOCKET | Wait.CLIENT | Wait.EVENT_LOOP:
            tasks = _printed(hang, events, "task") if hang.wait is Wait.EVENT_LOOP else []
            fresh = [each for each in tasks if not failures.is_old(each, hang, events.record)]
            return connections.causes(hang, events) + fresh
        case Wait.FILE_LOCK:
            holder = events.family.with_pid(thread.call.pid if thread.call else None)
            return _states([holder] if holder and holder is not process else [], events)
        case Wait.MESSAGE | Wait.RESULT:
            processes = _relatives(process, hang.wait, events)
            relatives = _in_manager(hang, processes, events) or _states(processes, events)
            lost = _printed(hang, events, "feeder", "child") + _printed(hang, events, "thread")
            threads = [each for each in _threads(hang, events) if not _awaits_task(each, hang)]
            return wakers.likely(relatives + threads, hang, events.record) + lost
        case Wait.THREAD:
            return _joined(hang, events)
        case Wait.QUEUE | Wait.EVENT | Wait.LOCK:
            threads = wakers.likely(_threads(hang, events), hang, events.record)
            return threads + _printed(hang, events, "thread")
        case Wait.PEERS | Wait.RENDEZVOUS if not is_rank(process):
            return _states(_siblings(process, events), events)  # ranks that nothing has numbered
        case Wait.TIME if thread is main_thread(process):
            return _watched(hang, children, events) + _polled(hang, events)
        case Wait.NOTHING if not process.threads:  # nothing could be read of it
            return _states(filter(is_there, children), events)
    return []


def exception_behind(hang: Failure, events: Events) -> Failure | None:
    """The exception after which the thread only cleans up, printed or still in flight."""
    process, thread = hang.process, hang.waiting
    printed = events.error(process)
    raised = filter(None, [printed, thread.handling if thread else None])
    if hang.wait is Wait.THREAD and any(map(lost_peers.has_waited_in_vain, raised)):
        return None  # it has given up on a thread, which it must still join
    if printed and thread is main_thread(process) and lost_peers.is_own_failure(printed):
        return failures.raised(process, printed)
    error = thread.handling if thread else None
    if error is None or not lost_peers.is_own_failure(error):
        return None
    if error.type in ("SystemExit", "KeyboardInterrupt") and hang.wait not in waits.FOR_RANKS:
        return None
    # A rank that has caught an exception has still left the path that its peers are on.
    is_blocked = hang.wait not in (Wait.NOTHING, Wait.TIME)
    if hang.wait is Wait.PEERS or (error.fatal and (is_blocked or _was_missed(process, events))):
        return failures.raised(process, tracebacks.unwrapped(error))
    return None


def _was_missed(process: Process, events: Events) -> bool:
    """Whether it is a rank whose peers failed only because they lost it or waited for it."""
    if not is_rank(process) or process.seen is None:
        return False
    ends = list(filter(None, map(events.failure, events.family.rounds[-1])))
    return bool(ends) and all(map(events.echo, ends))


def after_timeout(failure: Failure, events: Events) -> list[Failure]:
    """Whom a process had waited for, when it raised that nothing had come."""
    children = events.family.children(failure.process)
    stuck = [
        hanging(each) for each in children if each.seen is not None and not events.failure(each)
    ]
    role: Role = "worker" if any(each.role == "worker" for each in children) else "child"
    return stuck + _printed(failure, events, "feeder", role) + _printed(failure, events, "thread")


def _states(processes: Iterable[Process], events: Events) -> list[Failure]:
    """Where each one is, or else how it failed. Those that ended well are left out."""
    found = (events.hang(each) if is_there(each) else events.failure(each) for each in processes)
    return list(filter(None, found))


def _hangs(process: Process, threads: Iterable[Thread]) -> list[Failure]:
    return [hanging(process, each) for each in threads]


def _children(hang: Failure, children: list[Process], events: Events) -> list[Failure]:
    call = hang.waiting.call if hang.waiting else None
    if call and (child := events.family.with_pid(call.pid)):
        return _states([child], events)
    alive = list(filter(is_there, children))
    polled = _at_other_end(hang, events)
    programs = list(filter(events.family.runs_python, alive))
    # A shell's monitors run beside the program that it started last.
    return polled or _states(reversed(programs or alive), events)


def _at_other_end(hang: Failure, events: Events) -> list[Failure]:
    call = hang.waiting.call if hang.waiting else None
    pipes = {int(found[1]) for name in (call.files if call else ()) if (found := _PIPE.match(name))}
    is_writing = call is not None and call.name == "write"
    holders = [
        each
        for each in events.record.processes
        if pipes & set(each.reads if is_writing else each.writes)
        and not launchers.is_cleaner(each.command)
    ]
    others = _states((each for each in holders if each is not hang.process), events)
    if not others and is_writing and PythonKind.SPAWN.is_in(hang.python.frames):
        # It keeps the child's end open while it sends the arguments, so it never learns of a death.
        children = events.family.children(hang.process)
        others = _states(
            [each for each in children if not launchers.is_cleaner(each.command)][-1:], events
        )
    is_own = any(each is hang.process for each in holders)
    return others + (_threads(hang, events) if is_own and not others else [])


def _relatives(process: Process, wait: Wait, events: Events) -> list[Process]:
    """Those with which it can share a queue or a pool."""
    found = list(filter(_is_started, events.family.children(process)))
    parent = events.family.parent(process)
    if wait is Wait.MESSAGE and parent and _is_started(process):
        found += [parent, *filter(_is_started, _siblings(process, events))]
    elif wait is Wait.MESSAGE and parent and process.role == "worker":
        # Its parent waits for it, and another worker may hold their lock.
        beside = (each for each in events.family.children(parent) if each is not process)
        found += [each for each in beside if _is_started(each) or _is_elsewhere(each, events)]
    return found


def _is_elsewhere(worker: Process, events: Events) -> bool:
    return (
        worker.role == "worker"
        and is_there(worker)
        and events.hang(worker).wait is not Wait.MESSAGE
    )


def _is_started(process: Process) -> bool:
    return is_from_multiprocessing(process) and process.role != "worker"


def _siblings(process: Process, events: Events) -> list[Process]:
    parent = events.family.parent(process)
    others = events.family.children(parent) if parent else []
    return [each for each in others if each is not process and each.command == process.command]


def _threads(hang: Failure, events: Events) -> list[Failure]:
    """The process's other threads that do the program's work. A library's monitors do not."""
    main = main_thread(hang.process)
    return _hangs(
        hang.process,
        (
            each
            for each in hang.process.threads
            if each is not hang.waiting
            and (
                each is main
                or PythonKind.RUNS_TASK.is_in(each.python.frames)
                or any(frames.is_users(frame, events.record) for frame in each.python.frames)
            )
        ),
    )


def _awaits_task(other: Failure, hang: Failure) -> bool:
    """Whether both wait for a result, and `other` is outside the pool that `hang` works in."""
    in_pool = [PythonKind.RUNS_TASK.is_in(each.python.frames) for each in (hang, other)]
    return hang.wait is other.wait is Wait.RESULT and in_pool == [True, False]


def _joined(hang: Failure, events: Events) -> list[Failure]:
    thread, threads = hang.waiting or Thread(), hang.process.threads
    if thread.joins:
        joined = _hangs(hang.process, (each for each in threads if each.tid == thread.joins))
        # A pool's own thread only waits for the pool's processes.
        if all(each.wait is Wait.MESSAGE and not _has_users_code(each, events) for each in joined):
            return _states(_relatives(hang.process, Wait.RESULT, events), events) or joined
        return joined
    keep_it_alive = [each for each in threads if each.daemon is False and each is not thread]
    return _hangs(hang.process, keep_it_alive) or _threads(hang, events)


def _watched(hang: Failure, children: list[Process], events: Events) -> list[Failure]:
    """A loop that sleeps may wait for a flag that a failed thread or child was to set."""
    if not (hang.waiting and (hang.waiting.polls or wakers.is_polling(hang.waiting))):
        return []

    def is_missed(child: Failure) -> bool:
        is_known = child.process.pid not in hang.process.unreaped
        got_over = is_known and failures.is_old(child, hang, events.record)
        return bool(child.error or child.kind == "fault") and not got_over

    ended = (each for each in children if _is_started(each) and not is_there(each))
    found = [
        *filter(is_missed, _states(ended, events)),
        *_printed(hang, events, "thread"),
        *connections.unnoticed_deaths(hang, events),
    ]
    return [each for each in found if not (each.error and each.error.outlived)]


def _polled(hang: Failure, events: Events) -> list[Failure]:
    """Those whose end or result the loop asks for."""
    wait = waits.polled(hang.waiting.polls) if hang.waiting else None
    return causes(dataclasses.replace(hang, wait=wait), events) if wait else []


def _in_manager(hang: Failure, relatives: list[Process], events: Events) -> list[Failure]:
    """The threads in which a manager runs the user's methods, if it is one that is called."""
    if not PythonKind.CALLS_MANAGER.is_in(hang.python.frames):
        return []
    threads = (each for process in relatives for each in _hangs(process, process.threads))
    return [
        each
        for each in threads
        if PythonKind.SERVES_MANAGER.is_in(each.python.frames) and _has_users_code(each, events)
    ]


def _has_users_code(hang: Failure, events: Events) -> bool:
    stack = hang.waiting.python.frames if hang.waiting else ()
    return any(frames.is_users(frame, events.record) for frame in stack)


def _printed(
    waiter: Failure, events: Events, origin: Origin, raised_in: Role | None = None
) -> list[Failure]:
    """The last exception that ended a thread or dropped an item. Its text names no process."""
    process = waiter.process
    errors = [
        each
        for each in events.unclaimed
        if each.origin == origin
        and each.rank in (None, process.rank)
        and (each.time is None or each.time >= (process.started or 0))
    ]
    if raised_in == "child" and not events.family.children(process):
        raised_in = None
    return [
        Failure("error", process, replace(each, relayed_at=waiter.python), raised_in)
        for each in errors[-1:]
    ]
