"""Which process of a hung tree the others are waiting for."""

import enum
import itertools
import re

from pytest_torchcrash.diagnosis.frames import native_text, python_text
from pytest_torchcrash.record.model import Process, Record, Thread

_HELPER = re.compile(r"multiprocessing\.resource_tracker|torch_shm_manager")
_AWAITS_WORK = re.compile(
    r"/worker\.py:\d+ in _worker_loop$|/pool\.py:\d+ in worker$|in _process_worker$"
)
_AWAITS_BATCH = re.compile(r"dataloader\.py:\d+ in _(try_get_data|shutdown_workers)$")
_IN_COLLECTIVE = re.compile(r"c10d::|/distributed_c10d\.py:")
_BLOCKING = re.compile(
    r"(?<!/torch)/(multiprocessing/\w+|concurrent/futures/\w+|selectors|subprocess|threading|queue)"
    r"\.py:"
)
_LAUNCHING = re.compile(r"/torch/(distributed/elastic/|multiprocessing/spawn\.py)")
_DESTRUCTOR = re.compile(r"::~\w")
_WAIT_CALL = re.compile(r"_*(GI_+)?(wait(4|3|pid|id)?|sigsuspend|sigtimedwait) in ")


class State(enum.IntEnum):
    """What a process is doing, from the likeliest cause of a hang to the least."""

    STUCK = enum.auto()
    AWAITS_BATCH = enum.auto()
    IN_COLLECTIVE = enum.auto()
    AWAITS_CHILD = enum.auto()
    AWAITS_WORK = enum.auto()


def main_thread(process: Process) -> Thread | None:
    own = (thread for thread in process.threads if thread.tid == process.pid)
    return next(own, process.threads[0] if process.threads else None)


def state(process: Process) -> State:
    thread = main_thread(process) or Thread()
    python = [python_text(frame) for frame in thread.python.frames]
    native = [native_text(frame) for frame in thread.native.frames]
    if any(_DESTRUCTOR.search(text) for text in native):
        return State.STUCK  # wherever the collector happened to run
    # The standard library's frames for blocking, and the frame that called them.
    waiting = list(itertools.takewhile(_BLOCKING.search, python))
    waiter = python[: len(waiting) + 1]
    if waiting and any(map(_AWAITS_WORK.search, waiter)):
        return State.AWAITS_WORK
    if any(map(_AWAITS_BATCH.search, waiter)):
        return State.AWAITS_BATCH
    if any(map(_IN_COLLECTIVE.search, [*native[:16], *python[:1]])):
        return State.IN_COLLECTIVE
    if waiting or any(map(_LAUNCHING.search, python[:1])):
        return State.AWAITS_CHILD
    return State.AWAITS_CHILD if any(map(_WAIT_CALL.match, native[:4])) else State.STUCK


def culprit(record: Record) -> Process | None:
    """Follow the waits down from the command. A child that nobody waits for is never blamed."""
    if not record.processes:
        return None
    children: dict[int | None, list[Process]] = {}
    for process in record.processes[1:]:
        if process.left_running and not _HELPER.search(" ".join(process.command)):
            children.setdefault(process.parent, []).append(process)

    def search(process: Process) -> tuple[State, Process]:
        own, below = state(process), children.pop(process.pid, [])
        ranks = [child for child in below if child.role == "rank"]
        if ranks and process.rank is None:
            own = State.AWAITS_CHILD  # a launcher, however it waits
        awaited = list(ranks)
        if own is State.AWAITS_BATCH:
            awaited += [child for child in below if child.role == "worker" or _serves(child)]
        elif own is State.AWAITS_CHILD and not ranks:
            awaited = below
        # Of two that only wait for children, the one further down is nearer the cause.
        found = [search(child) for child in awaited]
        found.insert(len(found) if own is State.AWAITS_CHILD else 0, (own, process))
        return min(found, key=lambda pair: pair[0])

    return search(record.processes[0])[1]


def _serves(process: Process) -> bool:
    """A fork server, whose children are started on its parent's behalf."""
    return "multiprocessing.forkserver" in " ".join(process.command)
