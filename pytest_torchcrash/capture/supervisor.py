"""One supervised run, from a job to its record.

This takes over the calling process's children and signals, so it needs a process of its own:
`torchcrash run` is one, and `isolated.run` starts one.
"""

import contextlib
import datetime
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pytest_torchcrash import __version__
from pytest_torchcrash.capture import machine, procfs, sources
from pytest_torchcrash.capture.forwarding import Forwarder
from pytest_torchcrash.capture.job import Job
from pytest_torchcrash.capture.launch import Launch
from pytest_torchcrash.capture.relay import Relay
from pytest_torchcrash.capture.tracer import REQUESTS, Tracer
from pytest_torchcrash.capture.tree import Node, Tree
from pytest_torchcrash.capture.watch import SAMPLE_SECONDS, Watch
from pytest_torchcrash.files import encodable
from pytest_torchcrash.record.model import FORMAT_VERSION, Record, Stop
from pytest_torchcrash.record.store import OUTPUT_FILE

_AWAITED = {signal.SIGCHLD} | REQUESTS
_ENDING = REQUESTS - {signal.SIGUSR1, signal.SIGUSR2}
_BRIEFLY = 0.02
# How long to follow what outlives the command. A rank may still crash on its way out.
_RANK_GRACE, _OTHER_GRACE = 10.0, 0.5
_CLEAN_UP_SECONDS, _KILL_SECONDS = 1.0, 5.0


class Run(NamedTuple):
    """A record that is not saved yet, and the interpreter that ran torch, if one was seen.

    `request` is the signal, if any, by which the user or a scheduler asked the run to end.
    """

    record: Record
    interpreter: str | None
    request: int | None


def supervise(job: Job) -> Run:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where it is ignored, there is no status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        return _Supervisor(job, mask).run()
    finally:
        while signal.sigtimedwait(_AWAITED, 0):
            pass  # these were meant for the job
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Supervisor:
    def __init__(self, job: Job, mask: set[int]) -> None:
        self._job = job
        self._began = datetime.datetime.now(datetime.timezone.utc)
        # As they were given to us: Python may have added a locale to os.environ.
        self._variables = (procfs.variables(os.getpid()) or dict(os.environ)) | job.variables
        self._script = sources.script(job.command, job.directory or ".")
        self._relay = Relay(Path(job.folder, OUTPUT_FILE), echo=job.attached)
        self._launch = Launch(job, self._variables, self._relay.streams, mask)
        self._relay.close_streams()
        self._tree = Tree(self._launch.pid, job.command)
        self._forwarder = Forwarder(self._launch.pid)
        self._tracer = Tracer(self._tree, self._forwarder.delivered)
        self._watch = Watch(job.limits, self._tree)
        self._stop: Stop | None = None
        self._cancelled = False
        self._request: int | None = None

    def run(self) -> Run:
        self._follow_while(self._may_go_on)
        if self._stop:
            if not self._launch.denied:
                self._tracer.take_all_stacks()
        else:
            self._follow_while(self._has_grace)
        record = self._record()
        if self._job.attached and not self._stop:
            self._tracer.detach_all()
        else:
            self._end_tree()
        output = self._relay.finish()
        self._launch.check()
        record = replace(record, output=output.text, notes=(*record.notes, *output.notes))
        return Run(record, self._interpreter(), self._request)

    def _follow_while(self, condition: Callable[[], bool]) -> None:
        while True:
            more = self._tracer.pump()
            if not condition():
                return
            if not more and self._tree.root.ended is None:
                self._forwarder.flush()
            hurried = self._forwarder.busy or self._tree.root.ended is not None
            info = signal.sigtimedwait(
                _AWAITED, 0 if more else _BRIEFLY if hurried else SAMPLE_SECONDS
            )
            if info and info.si_signo in REQUESTS:
                if info.si_signo in _ENDING and info.si_pid not in self._pids():
                    self._request = info.si_signo
                if self._job.attached and self._tree.root.ended is None:
                    self._forwarder.received(info)
                else:
                    self._cancelled = True

    def _pids(self) -> set[int]:
        return {node.pid for node in self._tree.nodes}

    def _may_go_on(self) -> bool:
        if self._tree.root.ended is not None or self._cancelled:
            return False
        if reason := self._watch.verdict(self._relay.written):
            self._stop = Stop(reason, self._tree.now())
        return not reason

    def _has_grace(self) -> bool:
        deadline, live = self._job.limits.deadline, self._tree.live
        if self._cancelled or not live or (deadline and time.monotonic() > deadline):
            return False
        matter = any(node.role in ("rank", "worker") or node.death for node in live)
        waited = self._tree.now() - (self._tree.root.ended or 0)
        return waited < (_RANK_GRACE if matter else _OTHER_GRACE)

    def _end_tree(self) -> None:
        if self._launch.denied and not self._job.attached:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._launch.pid, signal.SIGKILL)  # all that can be found untraced
        self._kill(lambda node: not node.cleans_up, _CLEAN_UP_SECONDS)
        self._kill(lambda node: True, _KILL_SECONDS)

    def _kill(self, chosen: Callable[[Node], bool], seconds: float) -> None:
        """Kill the chosen, also those still to be born, until the tree is empty or time is up."""
        give_up = self._tree.now() + seconds

        def strike() -> bool:
            self._tracer.kill([node for node in self._tree.live if chosen(node)])
            return bool(self._tree.live) and self._tree.now() < give_up

        strike()
        self._follow_while(strike)

    def _record(self) -> Record:
        job, tree, notes = self._job, self._tree, []
        if self._launch.denied:
            tree.root.forked = False
            notes.append(
                f"ptrace was denied ({self._launch.denied}), so there are no stacks and no child"
                " processes here. Python's faulthandler was switched on: see the output."
            )
        for node in tree.nodes:
            node.threads = tuple(sources.annotate(each, node.directory) for each in node.threads)
        return Record(
            version=FORMAT_VERSION,
            torchcrash=__version__,
            command=tuple(map(encodable, job.command)),
            directory=encodable(job.directory or procfs.directory(os.getpid())),
            script=self._script,
            began=self._began.isoformat(timespec="seconds"),
            duration=tree.now(),
            stop=self._stop,
            processes=tuple(node.freeze() for node in tree.nodes),
            omitted_processes=tree.omitted,
            environment=replace(
                job.environment,
                system=machine.system(),
                variables=machine.allowed(self._variables),
                limits=procfs.limits(os.getpid()) | ({} if job.attached else {"core_file": 0}),
            ),
            notes=tuple(notes),
        )

    def _interpreter(self) -> str | None:
        pythons = [node for node in self._tree.nodes if node.interpreter]
        return min(pythons, key=lambda node: not node.has_torch).interpreter if pythons else None
