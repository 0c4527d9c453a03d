"""Telling a slow job from a stuck one, by the signs of progress that `--stall` uses."""

import time
from collections.abc import Hashable, Sequence

from pytest_torchcrash import debug
from pytest_torchcrash.capture.attached.found_tree import FoundTree
from pytest_torchcrash.capture.linux import procfs
from pytest_torchcrash.capture.stall import looks
from pytest_torchcrash.capture.stall.looks import Look
from pytest_torchcrash.capture.stall.signs import Sign
from pytest_torchcrash.capture.stall.survey import Survey
from pytest_torchcrash.capture.tracing.tree import Node

_SAMPLES = 20
_MAX_PAUSE = 5.0  # seconds


class Watcher:
    """`progressed` has the pids that have shown progress since the first sample."""

    def __init__(self, found: FoundTree, seconds: float) -> None:
        self.found, self._seconds = found, seconds
        self._first: dict[Hashable, Sign] = {}
        self.progressed: set[int] = set()
        self.samples = 0

    def sample(self) -> None:
        """Nothing is stopped for it."""
        tree = self.found.tree
        parents = {node.pid: node.parent.pid for node in tree.live if node.parent}
        survey = Survey(tree, parents, self._look, written=0, seconds=self._seconds)
        for _ in survey.steps():
            pass
        for key, sign in survey.signs.items() if self.samples else ():
            if sign.shows_progress(self._first.get(key), self._seconds):
                debug.log.debug("progress: %s", key)
                self.progressed.add(self._owner(key))
        self._first = survey.signs | self._first
        self.samples += 1
        tree.activity.sample(tree.now(), tree.owners)

    def _look(self, node: Node) -> Look:
        return Look() if self.found.programs.is_locked(node.pid) else looks.from_memory(node)

    def _owner(self, key: Hashable) -> int:
        """A sign's key is its kind, and then the id of a thread or a process."""
        tree = self.found.tree
        return tree.owners.get(key[1] if isinstance(key, tuple) else 0, tree.root).pid


def watch(trees: Sequence[FoundTree], seconds: float) -> list[Watcher]:
    """Sample each tree at least twice, the last time `seconds` after the first."""
    watchers = [Watcher(each, seconds) for each in trees]
    end = time.monotonic() + seconds
    pause = min(seconds / _SAMPLES, _MAX_PAUSE)
    while True:
        began = time.monotonic()
        processes = procfs.processes()
        for watcher in watchers:
            watcher.found.update(processes)
        alive = [each for each in watchers if each.found.tree.root.ended is None]
        for watcher in alive:
            watcher.sample()
        if not alive or (began >= end and alive[0].samples > 1):
            return watchers
        now = time.monotonic()
        due, cost = max(began + pause, now), now - began
        # A sample that would still run at the end would only put off the last one.
        time.sleep(max(0.0, (due if due + cost < end else end) - now))
