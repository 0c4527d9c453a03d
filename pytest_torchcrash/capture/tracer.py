"""Answering each stop of a traced thread, and catching a process just before it dies."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Hashable, Iterator

from msgspec.structs import replace

from pytest_torchcrash.capture import procfs, ptrace, pystacks, resources, roles, signals
from pytest_torchcrash.capture.cgroups import OomCounter
from pytest_torchcrash.capture.native import x86_64
from pytest_torchcrash.capture.ptrace import Event, Siginfo
from pytest_torchcrash.capture.signals import REQUESTS
from pytest_torchcrash.capture.stops import Stop, Stops
from pytest_torchcrash.capture.tree import Delivery, Node, Tree
from pytest_torchcrash.files import encodable
from pytest_torchcrash.record.model import FAULTS, Signal

_STOPPING = {signal.SIGSTOP, *signals.STOPS}
_NEVER_FATAL = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH} | _STOPPING
_BATCH = 256  # stops to answer before the caller may look at its clocks again
_HOLD_SECONDS = 2.0
_MAX_CHILD_CRASHES = 32


class _Budget:
    """Time for what is useful and not essential: a second, and a hundredth of the run."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._spent = 0.0

    @property
    def available(self) -> bool:
        return self._spent < 1.0 + self._tree.now() / 100

    def charge(self, seconds: float) -> None:
        self._spent += seconds


class Tracer:
    """`on_request` hears of each forwardable signal to the root, and may correct its sender."""

    def __init__(self, tree: Tree, on_request: Callable[[Siginfo], Siginfo]) -> None:
        self._tree = tree
        self._on_request = on_request
        self._stops = Stops(tree)
        self._budget = _Budget(tree)
        self._held: dict[Node, tuple[float, list[Stop]]] = {}
        self._child_crashes = 0
        self._recording = True
        self._root_is_stopped = False
        self._oom = OomCounter()

    def pump(self) -> bool:
        """Answer the stops that are waiting. True if there may be more."""
        self._release_survivors()
        self._oom.sample()
        for _ in range(_BATCH):
            if not (stop := self._stops.next()):
                return False
            self._on_stop(stop)
        return True

    def root_is_stopped(self) -> bool:
        return self._root_is_stopped

    def python_stacks(self, node: Node) -> Hashable | None:
        if not roles.runs_python(node):
            return None
        try:
            threads = pystacks.read(node.pid)
        except pystacks.Unreadable as error:  # as when they changed under our hands
            return str(error)
        return tuple((tid, tuple(thread.frames)) for tid, thread in threads.items())

    def take_all_stacks(self) -> None:
        self._stops.stop_all()
        for node in self._tree.live:
            if not node.death:
                with _noting(node):
                    _take_stacks(node)

    def kill(self, chosen: Callable[[Node], bool]) -> None:
        self._recording = False
        for node in filter(chosen, self._tree.live):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(node.pid, signal.SIGKILL)

    def conclude(self, output: Callable[[], str]) -> None:
        """A tracer has seen everything as it happened."""

    def let_go(self) -> None:
        self._stops.stop_all()
        while stop := self._stops.next():
            ptrace.detach(stop.tid, stop.pending_signal)

    def _on_stop(self, stop: Stop) -> None:
        if self._recording and (node := self._tree.owners.get(stop.tid)):
            with _noting(node):
                self._observe(stop, node)
        by_job_control = stop.event is Event.STOP and stop.signal in _STOPPING
        if stop.tid == self._tree.root.pid:
            self._root_is_stopped = by_job_control
        if by_job_control:
            ptrace.listen(stop.tid)
        else:
            ptrace.resume(stop.tid, stop.pending_signal)

    def _observe(self, stop: Stop, node: Node) -> None:
        match stop.event:
            case Event.FORK | Event.VFORK | Event.CLONE if stop.created:
                self._on_birth(node, stop, stop.created)
            case Event.EXEC:
                node.caught.clear()
                roles.on_exec(node)
                if node.interpreter:
                    self._oom.watch(node.pid)  # a launcher may have moved it
            case Event.EXIT:
                # The last moment at which a SIGKILLed process still has its memory.
                self._on_exit(node, stop.tid)
            case Event.SIGNAL if stop.signal != signal.SIGCHLD and not node.death:
                self._on_signal(node, stop.tid)

    def _on_birth(self, node: Node, stop: Stop, created: Node) -> None:
        roles.on_activity(node)
        if created is not node and node.interpreter and self._budget.available:
            began = time.process_time()
            roles.on_fork(node, stop.tid, created, stop.event is Event.VFORK)
            if created.role != "rank":  # ranks are few, and must not go unnamed
                self._budget.charge(time.process_time() - began)

    def _on_exit(self, node: Node, tid: int) -> None:
        node.last_exit = self._tree.now()
        if tid == node.pid:
            roles.on_exit(node)
        status = ptrace.event_message(tid) or 0
        if os.WIFSIGNALED(status & 0xFFFF) and not node.death:
            name = ptrace.signal_name(os.WTERMSIG(status & 0xFFFF))
            # All threads die at once, and this one is first by chance.
            death = Signal(name, node.last_exit, tid=node.pid, core=procfs.last_core(node.pid))
            if name == "SIGKILL":
                death = replace(death, oom_kill=self._oom.struck(tid))
            self._on_death(node, tid, Delivery(death, None), None)
        elif status and tid == node.pid and node.role != "child" and not node.death:
            node.resources, node.limits = resources.of(tid), procfs.limits(tid)
            self._tree.news += 1

    def _on_signal(self, node: Node, tid: int) -> None:
        if not (info := ptrace.siginfo(tid)):
            return
        if node is self._tree.root and info.number in signals.FORWARDED:
            info = self._on_request(info)
        if info.number in _NEVER_FATAL:
            return
        status = procfs.status(tid)
        if procfs.has_signal(status, "SigIgn", info.number):
            return
        name = ptrace.signal_name(info.number)
        caught = procfs.has_signal(status, "SigCgt", info.number)
        if caught and name not in FAULTS and info.number not in REQUESTS:
            return  # a timer, say
        delivery = self._delivery(tid, info)
        # The kernel sends a second SIGSEGV when there is no stack left for the first's handler.
        again = info.sender == node.pid or (info.code == "SI_KERNEL" and name == "SIGSEGV")
        earlier = node.caught.get(info.number) if again else None
        if caught:
            node.caught[info.number] = earlier or delivery
            if info.number in REQUESTS and name not in node.handled:
                node.handled[name] = delivery.signal
                self._tree.news += node is self._tree.root  # SIGKILL may follow, also for us
        else:
            self._on_death(node, tid, delivery, earlier)

    def _delivery(self, tid: int, info: Siginfo) -> Delivery:
        registers = x86_64.registers(ptrace.register_set(tid))
        arrival = Signal(
            name=ptrace.signal_name(info.number),
            time=self._tree.now(),
            code=info.code,
            address=info.address,
            sender=info.sender,
            sender_name=encodable(procfs.name(info.sender)) or None if info.sender else None,
            tid=tid,
            core=procfs.last_core(tid),
            pinned=procfs.status(tid).get("Cpus_allowed_list", "").isdecimal(),
            stack_pointer=registers.stack_pointer if registers else None,
        )
        return Delivery(arrival, registers)

    def _on_death(self, node: Node, tid: int, fatal: Delivery, earlier: Delivery | None) -> None:
        node.death = fatal.signal
        roles.settle(node)
        self._tree.news += node.role != "child" or fatal.signal.name in FAULTS
        if not self._deserves_stacks(node, fatal.signal.name):
            return
        began = time.process_time()
        # A thread left running could exit meanwhile, and that would erase the crash. So the
        # others stay stopped until the signal has killed them.
        self._stops.stop_all(node, already=tid)
        _take_stacks(node, fatal, earlier)
        stops = self._stops.withdraw(node.tids - {tid})
        self._stops.restore(stop for stop in stops if stop.event is Event.EXIT)
        held = [stop for stop in stops if stop.event is not Event.EXIT]
        self._held[node] = (self._tree.now(), held)
        if node.role == "child" and fatal.signal.name not in FAULTS:
            self._budget.charge(time.process_time() - began)

    def _deserves_stacks(self, node: Node, name: str) -> bool:
        if name == "SIGPIPE":
            return False
        if node.role != "child":
            return True
        if name in FAULTS:
            self._child_crashes += 1
            wanted = self._child_crashes <= _MAX_CHILD_CRASHES
        else:
            wanted = self._budget.available
        if not wanted:
            node.notes.append("No stacks: too many children had died before it.")
        return wanted

    def _release_survivors(self) -> None:
        """Let go of a process that the signal did not kill, as when a handler came just in time."""
        for node, (since, stops) in list(self._held.items()):
            if node.ended is not None or (node.last_exit or 0) >= since:
                del self._held[node]
            elif self._tree.now() - since > _HOLD_SECONDS:
                del self._held[node]
                if any(procfs.state(stop.tid) == "t" for stop in stops):
                    node.death, node.threads = None, ()
                    self._stops.restore(stops)


def _take_stacks(
    node: Node, fatal: Delivery | None = None, earlier: Delivery | None = None
) -> None:
    from pytest_torchcrash.capture import snapshot  # a run that passes never loads the unwinder

    snapshot.take(node, fatal, earlier)


@contextlib.contextmanager
def _noting(node: Node) -> Iterator[None]:
    """The job comes first: a fault of ours becomes a note, and the thread goes on."""
    try:
        yield
    except Exception as error:
        node.note(f"Capture failed here: {error!r}.")
