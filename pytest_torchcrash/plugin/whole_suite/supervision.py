"""Supervising one pytest and its xdist workers: their limits, their questions and their end."""

import marshal
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_torchcrash.capture import exit_status, seizing
from pytest_torchcrash.capture.exit_status import signal_name
from pytest_torchcrash.capture.forked import FamilyWatch, ForkedJob
from pytest_torchcrash.capture.linux import signals
from pytest_torchcrash.capture.linux.kernel_log import KernelLog
from pytest_torchcrash.capture.output.shared import RelayState
from pytest_torchcrash.capture.tracing.tree import Node
from pytest_torchcrash.plugin.inner import journal, questions
from pytest_torchcrash.plugin.inner.plan import Crash, Plan
from pytest_torchcrash.plugin.record_folders import OldRecords
from pytest_torchcrash.plugin.whole_suite import helpers
from pytest_torchcrash.plugin.whole_suite.progress import PytestProgress
from pytest_torchcrash.plugin.whole_suite.settings import WholeSuiteSettings
from pytest_torchcrash.record.model import FORMAT_VERSION, Record, Stop, StopReason

if TYPE_CHECKING:
    from pytest_torchcrash.capture.output.relay import Relay
    from pytest_torchcrash.plugin.whole_suite.accounts import Accounts
    from pytest_torchcrash.plugin.whole_suite.incidents import Incident

_STALL_SECONDS = 60.0
_WORKER_SECONDS = 5.0  # from the close of a worker's pipes until it has ended
_MAX_SURVIVED = 10  # for each pytest


class SessionEnd(NamedTuple):
    """`status` is below 0 for a signal. `has_returned` means that `pytest.main` had."""

    status: int
    crash: Crash | None
    survived: list[str]
    was_interrupted: bool
    session_began: bool
    has_collected: bool
    took_over: bool
    has_returned: bool


@dataclass(eq=False)
class _Watched:
    """One pytest. `incident` is of an end that it should not have had, until that is told."""

    progress: PytestProgress
    node: Node | None = None
    watch: FamilyWatch | None = None
    output: RelayState | None = None
    output_size: int = 0
    nested_runs: tuple[int, ...] = ()
    has_ended: bool = False
    incident: "Incident | None" = None


class Supervision:
    def __init__(
        self,
        pid: int,
        settings: WholeSuiteSettings,
        folder: Path,
        plan: Plan,
        old_records: OldRecords,
        mask: set[int],
    ) -> None:
        self._settings, self._folder, self._plan = settings, folder, plan
        self._old_records, self._mask = old_records, mask
        untraced = seizing.trace(pid, kill_on_exit=True)
        self._job = ForkedJob(pid, tuple(sys.orig_argv), untraced, age=0)
        self._tree, self._kernel = self._job.tree, KernelLog()
        self._main = _Watched(
            PytestProgress(journal.path(folder, plan.number), pid), self._tree.root
        )
        self._pytests = {journal.MAIN: self._main}
        self._relay: Relay | None = None
        self._questions: list[tuple[_Watched, questions.Question, str, float]] = []
        self._told: set[Node] = set()

    def run(self, child: socket.socket) -> SessionEnd:
        self._start(child)
        self._job.follow(self._read_journals, self._look)
        crashed = next((each for each in self._pytests.values() if each.incident), None)
        survivors = self._survivors() if crashed else []
        self._job.finish(kill=crashed is not None)
        if self._relay:
            self._relay.finish()
            self._relay.wait_until_delivered()
        crash = None
        survived: list[str] = []
        if crashed and crashed.incident:
            crash, survived = self._explain_end(crashed.incident, survivors)
        for each in self._pytests.values():
            each.progress.close()
        self._kernel.close()
        root, main = self._tree.root, self._main.progress
        status = exit_status.returncode(Record(FORMAT_VERSION, processes=(root.freeze(),)))
        return SessionEnd(
            status,
            crash,
            survived,
            was_interrupted=self._is_interrupted,
            session_began=main.session_began,
            has_collected=main.has_collected,
            took_over=main.took_over,
            has_returned=main.has_returned,
        )

    def _start(self, child: socket.socket) -> None:
        """Where pytest does not capture its descriptors, the relay is the way to its last words."""
        streams = {}
        if not self._settings.captures and self._plan.last_status is None:
            from pytest_torchcrash.capture.output.relay import Relay

            self._relay = Relay(self._folder / f"output-{self._plan.number}", True, tuple)
            streams = self._relay.streams
        variables = self._job.variables | self._settings.simulation()
        socket.send_fds(child, [marshal.dumps((variables, list(streams)))], list(streams.values()))
        if self._relay:
            self._relay.close_streams()

    @property
    def _is_interrupted(self) -> bool:
        return bool(self._job.received & signals.ENDING)

    def _read_journals(self) -> None:
        if self._main.progress.has_workers:
            for file in self._folder.glob(journal.path(Path(), self._plan.number, "*").name):
                name = file.name.partition(".")[2]
                if name not in self._pytests:
                    self._pytests[name] = _Watched(PytestProgress(file))
        for watched in self._pytests.values():
            if not watched.has_ended:
                self._read_journal(watched)

    def _read_journal(self, watched: _Watched) -> None:
        for entry in watched.progress.read():
            watched.watch = None
            if isinstance(entry, journal.TestBegan):
                self._old_records.remove(entry.nodeid)
                if watched is self._main and entry.time > self._job.last_received:
                    self._job.received.clear()  # a debugger or a test has dealt with them
            elif isinstance(entry, journal.Asked):
                question = pickle.loads(entry.question)
                self._questions.append((watched, question, entry.mailbox, journal.now()))
        if not watched.node:
            nodes = (node for node in self._tree.nodes[::-1] if node.pid == watched.progress.pid)
            watched.node = next(nodes, None)
            if watched.node:
                watched.node.role = "main"  # so that its stacks are always taken

    def _look(self) -> None:
        for watched in self._pytests.values():
            if not watched.node or watched.has_ended:
                continue
            if watched.node.ended is not None:
                self._read_journal(watched)
                self._on_end(watched, watched.node, None)
            elif reason := self._limit_reached(watched, watched.node):
                self._stop(watched, watched.node, reason)
        self._questions = [each for each in self._questions if not self._answer(*each)]

    def _limit_reached(self, watched: _Watched, node: Node) -> StopReason | None:
        progress, idle = watched.progress, self._settings.idle
        if progress.is_debugging or node.death or node.is_exiting:
            return None
        if progress.deadline:
            return "deadline" if journal.now() >= progress.deadline else None
        watched.nested_runs = tuple(filter(helpers.is_at_work, watched.nested_runs))
        if idle == 0 or watched.nested_runs or not self._may_hang(watched):
            watched.watch = None
            return None
        if not watched.watch:
            # A test that reports within this time costs us no look at it.
            if journal.now() - progress.heard < (idle or _STALL_SECONDS) / 10:
                return None
            from pytest_torchcrash.capture.job import Limits

            limits = Limits(idle=idle) if idle else Limits(stall=_STALL_SECONDS)
            watched.output = self._relay.state if self._relay else RelayState()
            watched.watch = self._job.hang_detector(node, limits, watched.output)
        if watched.output and watched.output_size != progress.output_size:
            watched.output_size = progress.output_size
            watched.output.count(1)
        return watched.watch.verdict()

    def _may_hang(self, watched: _Watched) -> bool:
        """Not while xdist's processes wait for each other, or after `pytest.main`."""
        progress = watched.progress
        if progress.is_in_test or progress.collector:
            return True
        if progress.has_returned:
            return self._settings.is_command
        return watched is self._main and not progress.has_workers

    def _stop(self, watched: _Watched, node: Node, reason: StopReason) -> None:
        test = watched.progress.test
        self._job.take_all_stacks()
        self._read_journal(watched)
        has_moved_on = not (watched.progress.deadline if reason == "deadline" else watched.watch)
        if not has_moved_on and watched.progress.test is test:
            quiet = {"stall": _STALL_SECONDS, "idle": self._settings.idle}.get(reason)
            self._on_end(watched, node, Stop(reason, self._tree.now(), quiet))
        self._job.forget_stacks()

    def _on_end(self, watched: _Watched, node: Node, stop: Stop | None) -> None:
        watched.has_ended = True
        if stop or self._is_abnormal(watched, node):
            watched.incident = self._incident(watched, node, stop, self._output(watched))
            self._job.kill(node)  # what it has left may hold a port, or xdist's pipe

    def _is_abnormal(self, watched: _Watched, node: Node) -> bool:
        progress = watched.progress
        if self._plan.last_status is not None:
            return False
        if node.faulted:
            return True
        if not node.death:
            return bool(progress.test or progress.collector)
        if watched is not self._main and (progress.has_returned or self._main.progress.tests_ended):
            return False  # xdist kills a worker that is slow to exit
        if node.death.name in map(signal_name, self._job.received):
            return False
        # Python itself ends so, for a KeyboardInterrupt that nothing has caught.
        return node.death.name != "SIGINT" or bool(progress.test)

    def _output(self, watched: _Watched) -> str:
        relayed = self._relay.so_far().text if self._relay else ""
        return relayed + watched.progress.last_words()

    def _incident(self, watched: _Watched, top: Node, stop: Stop | None, output: str) -> "Incident":
        """Without the processes that had ended before this test began, which were other tests'."""
        from pytest_torchcrash.plugin.whole_suite import incidents

        nodes = [
            node for node in self._job.family(top) if node is top or self._is_recent(watched, node)
        ]
        self._told.update(node for node in nodes if node.death)
        return incidents.take(self._tree, nodes, watched.progress, stop, output, self._kernel)

    def _is_recent(self, watched: _Watched, node: Node) -> bool:
        progress = watched.progress
        since = progress.test.time if progress.test else progress.phase_began
        if not progress.tests and not progress.tests_ended:
            since = progress.began
        end = node.death.time if node.death else node.ended
        return end is None or end >= self._tree.at(since)

    def _survivors(self) -> list["Incident"]:
        """Of each child that has crashed, and that no test has been failed for."""
        pytests = {each.node: each for each in self._pytests.values() if each.node}
        crashed = [node for node in self._tree.nodes if node.faulted and node not in self._told]
        found = []
        for node in [each for each in crashed if each not in pytests][:_MAX_SURVIVED]:
            from pytest_torchcrash.plugin.whole_suite import incidents

            top = next(each for each in node.above if each in pytests)
            found.append(incidents.of_survivor(self._tree, node, top, pytests[top].progress))
        self._told.update(crashed)
        return found

    def _answer(
        self, asker: _Watched, question: questions.Question, mailbox: str, asked: float
    ) -> bool:
        """False if it is too early for that."""
        work: Callable[[Accounts], object] | None = None
        match question:
            case questions.NestedRun():
                asker.nested_runs += helpers.run_nested(mailbox, self._mask, question)
                return True
            case questions.ChildCrash() if asker.node and self._has_new_crash(asker, asker.node):
                incident = self._incident(asker, asker.node, None, question.output)
                work = lambda accounts: accounts.of_child(incident, question.when)  # noqa: E731
            case questions.WorkerCrash() if worker := self._pytests.get(question.name):
                is_expected = not worker.progress.has_returned
                if is_expected and not worker.has_ended and journal.now() < asked + _WORKER_SECONDS:
                    return False
                if ending := worker.incident:
                    worker.incident = None
                    work = lambda accounts: accounts.of_ending(ending)  # noqa: E731
            case questions.UntoldCrashes() if survivors := self._survivors():
                work = lambda accounts: accounts.survived(survivors)  # noqa: E731
        helpers.diagnose(mailbox, self._mask, self._settings, work)
        return True

    def _has_new_crash(self, watched: _Watched, top: Node) -> bool:
        """Tests kill their own helpers, but a DataLoader worker is killed for want of memory."""
        for node in self._tree.nodes:
            if node.death and node not in self._told and top in node.above:
                is_killed_worker = node.death.name == "SIGKILL" and node.role == "worker"
                if (node.faulted or is_killed_worker) and self._is_recent(watched, node):
                    return True
        return False

    def _explain_end(
        self, incident: "Incident", survivors: list["Incident"]
    ) -> tuple[Crash, list[str]]:
        """A signal cuts the slow parts short, and does not lose the crash."""
        if incident is not self._main.incident:  # a worker's, which xdist has not noticed
            incident = incident._replace(kind="session")
        may_try_alone = not self._is_interrupted
        mailbox = questions.AnswerPipe(str(self._folder))
        pids = helpers.diagnose(
            mailbox.path,
            self._mask,
            self._settings,
            lambda accounts: (
                accounts.of_ending(incident, may_try_alone),
                accounts.survived(survivors),
            ),
        )

        def pass_signals_on() -> None:
            arrival = signals.wait(0)
            if arrival and arrival.number in signals.ENDING:
                self._job.received.add(arrival.number)
                for pid in pids:
                    os.kill(pid, signal.SIGINT)

        answer: tuple[Crash, list[str]] | None = mailbox.wait(pass_signals_on) if pids else None
        mailbox.close()
        for pid in pids:
            os.waitpid(pid, 0)
        return answer or (incident.crash("The process ended, and its diagnosis failed.", []), [])
