"""Following "was ended by" and "waits for" from one process, until they lead no further."""

import enum
from collections.abc import Collection
from typing import NamedTuple

from pytest_torchcrash import debug
from pytest_torchcrash.graph import endings, waiting, wakers
from pytest_torchcrash.graph.events import Events
from pytest_torchcrash.graph.failure import Failure, is_old, label, main_thread
from pytest_torchcrash.knowledge import lost_peers, waits
from pytest_torchcrash.knowledge.waits import Wait
from pytest_torchcrash.record.model import Process

_BUSY = 0.5  # of a core
_MAX_STEPS = 64
_ON_THE_PROGRAM = (Wait.BATCH, Wait.MESSAGE, Wait.RESULT, Wait.QUEUE, Wait.EVENT, Wait.LOCK)
_OF_A_SERVER = (Wait.EVENT_LOOP, Wait.CLIENT)


class End(enum.IntEnum):
    """How a trail ends. Of several trails, the first here explains most."""

    RANKS = enum.auto()  # which of them is decided over all hosts
    FAILURE = enum.auto()
    BUSY = enum.auto()
    BLOCKED = enum.auto()  # by something outside the job, or in native code
    OLD_FAILURE = enum.auto()  # the waiter went on for a while after it
    DEADLOCK = enum.auto()
    GONE = enum.auto()  # nothing is left that could end its wait
    ASLEEP = enum.auto()
    POLLING = enum.auto()
    ECHO = enum.auto()  # it lost a peer, or timed out
    PEERS = enum.auto()
    IDLE = enum.auto()


class Trail(NamedTuple):
    """Each of `steps` follows from the next. In a deadlock, the last waits for the one at `first`.

    `first` is the position of the first failure.
    """

    steps: tuple[Failure, ...]
    end: End
    first: int

    @property
    def failure(self) -> Failure:
        return self.steps[self.first]


def follow(start: Failure, events: Events, stop_at: Collection[Process] = ()) -> Trail:
    """`stop_at` are the ranks, other than `start`, at which the trail is to end."""
    return _Search(events, {id(each) for each in stop_at}).trail((start,))


class _Search:
    def __init__(self, events: Events, stop_at: set[int]) -> None:
        self._events, self._stop_at = events, stop_at
        self._ends: dict[object, End] = {}  # of the trail from each step that has been followed

    def trail(self, path: tuple[Failure, ...]) -> Trail:
        step = path[-1]
        debug.log.debug("%s: %s, waiting for %s", label(step), step.kind, step.wait.name.lower())
        found = self._best(path)
        self._ends[_key(step)] = found.end
        return found

    def _best(self, path: tuple[Failure, ...]) -> Trail:
        step, here = path[-1], len(path) - 1
        found, known = [], []
        for cause in self._causes(step) if len(path) < _MAX_STEPS else ():
            again = next((at for at, each in enumerate(path) if _key(each) == _key(cause)), None)
            if self._is_another_rank(cause, path):
                if id(path[0].process) not in self._stop_at:
                    found.append(Trail((*path, cause), End.RANKS, len(path)))
                elif _may_send(cause, step):
                    return Trail(path, End.PEERS, here)
            elif again is not None:
                found += _circle(path, again)
            elif _key(cause) in self._ends:
                known.append(self._ends[_key(cause)])
            else:
                found.append(self.trail((*path, cause)))
        best = _choose(found, step)
        if best and (best.end is not End.IDLE or best.first < here):
            return best
        # What it waits for has a trail already, as the rest of a pipeline has.
        is_explained = step.wait in _ON_THE_PROGRAM and any(end is not End.IDLE for end in known)
        if is_explained or (known and step.wait is Wait.PIPE):
            return Trail(path, End.IDLE, here)
        return Trail(path, self._end(path), here)

    def _is_another_rank(self, cause: Failure, path: tuple[Failure, ...]) -> bool:
        is_own = cause.process is path[0].process or cause.process is path[-1].process
        return id(cause.process) in self._stop_at and not is_own

    def _causes(self, step: Failure) -> list[Failure]:
        if self._events.record.log:
            return []  # it has no tree
        if step.kind == "hang":
            return waiting.causes(step, self._events)
        if self._events.failure(step.process) is not step:  # it has not ended its process
            has_ended_thread = step.error is not None and step.error.origin in ("thread", "task")
            return endings.causes(step, self._events) if has_ended_thread else []
        found = endings.causes(step, self._events)
        if found or step.error is None or step.raised_in:
            return found
        if lost_peers.has_waited_in_vain(step.error) or lost_peers.has_lost_child(step.error):
            return waiting.after_timeout(step, self._events)
        return []

    def _end(self, path: tuple[Failure, ...]) -> End:
        step = path[-1]
        if step.kind != "hang":
            if self._events.echo(step):
                return End.ECHO
            waiters = [each for each in path[:-1] if each.kind == "hang"] or path[:-1]
            went_on = bool(waiters) and is_old(step, waiters[-1], self._events.record)
            return End.OLD_FAILURE if went_on else End.FAILURE
        thread = step.waiting
        if step.wait in waits.FOR_RANKS:
            return End.PEERS
        if step.wait is Wait.WORK:
            return End.IDLE
        if thread and (thread.running if thread.cpu is None else thread.cpu >= _BUSY):
            return End.BUSY
        if step.wait is Wait.TIME:
            return End.POLLING if thread and wakers.is_polling(thread) else End.ASLEEP
        # Without native stacks or all of its threads, we may have missed what it waits for.
        is_complete = thread is not None and thread.running is not None
        return End.GONE if step.wait in _ON_THE_PROGRAM and is_complete else End.BLOCKED


def _choose(found: list[Trail], step: Failure) -> Trail | None:
    if step.wait is Wait.EVENT_LOOP:  # an idle server may well not be what it awaits
        found = [each for each in found if each.steps[-1].wait not in _OF_A_SERVER]
    if any(map(_ends_in_a_stuck_one, found)):
        found = [each for each in found if not _is_a_last_resort(each)]
    return min(found, key=lambda each: each.end, default=None)


def _circle(path: tuple[Failure, ...], start: int) -> list[Trail]:
    """The last step waits for the one at `start`. That is not always a deadlock."""
    last, first = path[-1], path[start]
    if any(map(_is_writing, path[start:])):
        return [Trail(path, End.DEADLOCK, start)]
    if _has_finished(first):
        return []  # it waits for nothing but the end of the others
    if all(each.wait is not Wait.EVENT_LOOP for each in path[start:]):
        return [Trail(path, End.DEADLOCK, start)]
    # An event loop watches more than it awaits. A process that only listens to it is not at fault.
    if first.wait is Wait.EVENT_LOOP and last.process is not first.process:
        return [Trail(path, End.IDLE, start)]
    return [Trail(path, End.BLOCKED, len(path) - 1)]


def _may_send(rank: Failure, waiter: Failure) -> bool:
    """Whether it is another rank that has yet to come to multiprocessing's queue or barrier."""
    is_elsewhere = rank.kind == "hang" and rank.wait not in (Wait.MESSAGE, *waits.FOR_RANKS)
    return waiter.wait is Wait.MESSAGE and is_elsewhere


def _is_writing(step: Failure) -> bool:
    return bool(step.waiting and step.waiting.call and step.waiting.call.name == "write")


def _ends_in_a_stuck_one(trail: Trail) -> bool:
    """A sleep in a `while` loop may be a monitor's."""
    last = trail.steps[-1].waiting
    is_periodic = last is not None and (last.polls or "").startswith("while")
    return trail.end is End.GONE or (trail.end is End.ASLEEP and not is_periodic)


def _is_a_last_resort(trail: Trail) -> bool:
    """Whoever waits for a message closes a circle, though it may only have nothing to do."""
    last = trail.steps[-1]
    is_idle = last.wait in (Wait.MESSAGE, Wait.QUEUE) and not _is_writing(last)
    return trail.end is End.OLD_FAILURE or (trail.end is End.DEADLOCK and is_idle)


def _key(step: Failure) -> object:
    return id(step.process), id(step.waiting), step.kind, step.error and step.error.stack


def _has_finished(step: Failure) -> bool:
    is_main = step.waiting is not None and step.waiting is main_thread(step.process)
    return is_main and step.waiting is not None and waits.is_finishing(step.waiting)
