"""Of the threads and processes that share a queue or a lock, those that a waiter depends on."""

import re

from pytest_torchcrash.graph.failure import Failure
from pytest_torchcrash.knowledge import source, waits
from pytest_torchcrash.knowledge.frames import PythonKind
from pytest_torchcrash.knowledge.waits import Wait
from pytest_torchcrash.record.model import Record, Thread

_WAKES_ANOTHER = re.compile(
    r"\.(put|get|send|recv|set|notify|release|acquire|task_done)\w*\(|\bwith (?!open|torch)"
)
_POLLING_SECONDS = 3.0  # a thread that has run within this time is not simply blocked


def likely(found: list[Failure], waiter: Failure, record: Record) -> list[Failure]:
    if late := _late_in_team(found, waiter, record):
        return late + [each for each in found if each.kind != "hang"]
    if waiter.wait is Wait.LOCK:  # a server holds none between two requests
        found = [each for each in found if each.wait is not Wait.CLIENT]
    if waiter.wait in (Wait.MESSAGE, Wait.QUEUE):  # one that waits at the same line is no help
        here = waits.users_frames(waiter.waiting, record)
        found = [
            each for each in found if not here or waits.users_frames(each.waiting, record) != here
        ]
    return [each for each in found if not _is_monitor(each, record)]


def is_polling(thread: Thread) -> bool:
    return bool(thread.polls) if thread.asleep is None else thread.asleep < _POLLING_SECONDS


def _late_in_team(found: list[Failure], waiter: Failure, record: Record) -> list[Failure]:
    """Those that run the same function as others, which are at the barrier or have no work."""

    def entry(each: Failure) -> tuple[str, str] | None:
        own = waits.users_frames(each.waiting, record)
        return (own[-1].file, own[-1].function) if own else None

    resting = (Wait.MESSAGE, Wait.QUEUE, waiter.wait)
    teams = {entry(each) for each in (waiter, *found) if each.wait in resting} - {None}
    return [each for each in found if each.wait not in resting and entry(each) in teams]


def _is_monitor(hang: Failure, record: Record) -> bool:
    """Whether it sleeps or serves, and its code hands nothing to anyone."""
    thread = hang.waiting
    if hang.kind != "hang" or thread is None or thread.handling:
        return False
    sleeps = hang.wait in (Wait.TIME, Wait.CLIENT) or (
        hang.wait is Wait.EVENT and is_polling(thread)
    )
    if not sleeps or PythonKind.RUNS_TASK.is_in(thread.python.frames):
        return False
    texts = [
        (source.script_of(frame, record), frame)
        for frame in waits.users_frames(hang.waiting, record)
    ]
    if not texts or not all(text for text, _ in texts):
        return is_polling(thread)
    return not any(_WAKES_ANOTHER.search(source.function_text(t or "", f)) for t, f in texts)
