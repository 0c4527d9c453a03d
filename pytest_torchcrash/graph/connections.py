"""Who could end a wait on a socket or in an event loop. It may well be nothing in the job."""

from pytest_torchcrash.graph.events import Events
from pytest_torchcrash.graph.failure import Failure, hanging, is_old, is_there
from pytest_torchcrash.knowledge import waits
from pytest_torchcrash.knowledge.frames import PythonKind
from pytest_torchcrash.knowledge.waits import Wait
from pytest_torchcrash.record.model import Process, Record


def causes(hang: Failure, events: Events) -> list[Failure]:
    found = _of_a_loop(hang, events) if hang.wait is Wait.EVENT_LOOP else []
    return (found or _at_other_end(hang, events)) + unnoticed_deaths(hang, events)


def unnoticed_deaths(hang: Failure, events: Events) -> list[Failure]:
    """Children that failed as the wait began or later, and whose status it never asked for."""
    children = events.family.children(hang.process) if events.record.stop else []
    failed = (events.failure(each) for each in children if each.pid in hang.process.unreaped)
    return [
        each
        for each in filter(None, failed)
        if _was_not_meant(each) and not is_old(each, hang, events.record)
    ]


def _was_not_meant(failure: Failure) -> bool:
    """A parent may have killed its child, and a tool's exit status may be an answer."""
    death = failure.process.death
    return failure.kind == "fault" or bool(failure.error or (death and death.oom_kill))


def _of_a_loop(hang: Failure, events: Events) -> list[Failure]:
    """What it has handed to a thread or a pool, or else the processes that it started."""
    process = hang.process
    helpers = list(filter(waits.works_for_loop, process.threads))
    children = [events.hang(each) for each in events.family.children(process) if is_there(each)]
    workers = [hanging(process, each) for each in helpers] + children
    tasks = [each for each in workers if helpers and _runs_a_task(each)]
    calls = [each.call for each in (hang.waiting, *helpers) if each and each.call]
    watched = {pid for call in calls for pid in (call.pid, *call.pids)}
    return tasks or [each for each in children if each.pid in watched]


def _runs_a_task(hang: Failure) -> bool:
    stack = waits.own_frames(hang.waiting) if hang.waiting else ()
    return PythonKind.RUNS_TASK.is_in(stack) and hang.wait is not Wait.WORK


def _at_other_end(hang: Failure, events: Events) -> list[Failure]:
    if not (call := hang.waiting.call if hang.waiting else None):
        return []
    peers = set(call.peers)
    holders = [each for each in events.record.processes if not peers.isdisjoint(each.sockets)]
    others = [each for each in holders if each is not hang.process]
    found = (each for holder in others or holders for each in _serving(holder, events.record))
    # Where the call names no socket, a helper such as a logger's may have one beside the right one.
    is_sure = any(name.startswith("socket:") for name in call.files)
    return [
        each
        for each in found
        if each.waiting is not hang.waiting and (is_sure or each.python.frames)
    ]


def _serving(server: Process, record: Record) -> list[Failure]:
    """The threads that may have the request: those in the user's code, or else the main one."""
    own = [hanging(server, each) for each in server.threads if waits.users_frames(each, record)]
    return [each for each in own or [hanging(server)] if each.wait is not Wait.CLIENT]
