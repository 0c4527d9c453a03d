"""Forking candidates from a warm interpreter, since imports take most of a run's time."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from pytest_torchcrash.capture import fork_server
from pytest_torchcrash.environments.interpreter import Interpreter
from pytest_torchcrash.reduce import original as sources
from pytest_torchcrash.reduce.draft import Draft
from pytest_torchcrash.reduce.first_runs import FirstRuns
from pytest_torchcrash.reduce.original import Original
from pytest_torchcrash.reduce.runner import DraftRunner
from pytest_torchcrash.runs import script_run, start

_TRIALS = 2
_LOADS_DYNAMO = re.compile(r"\boptim\b|\.compile\b")


@contextlib.contextmanager
def with_fork_server(
    runner: DraftRunner,
    source: Original,
    interpreter: Interpreter,
    found: FirstRuns,
    modules: Sequence[str],
) -> Iterator[None]:
    """Within this, `runner.screen` forks, provided that the whole script fails the same way so."""
    if not modules or source.script.settings.nproc or found.rate.is_mixed:
        yield
        return
    with forking(runner, source, interpreter, modules, found.limit.timeout):
        if runner.server:
            trials = runner.screen([source.draft.text] * _TRIALS, found.limit)
            if not all(map(found.matches, trials)):
                runner.server = None
        yield


@contextlib.contextmanager
def forking(
    runner: DraftRunner,
    source: Original,
    interpreter: Interpreter,
    modules: Sequence[str],
    seconds: float,
) -> Iterator[None]:
    """Give the runner a server, if that can import `modules` in time."""
    gpus = script_run.gpus(source.script.settings, interpreter, shared=False)
    with (
        start.reserve(gpus) as given,
        runner.containment.server_guard() as guard,
        fork_server.serving(
            interpreter.python, modules, given | runner.variables, seconds, guard
        ) as runner.server,
    ):
        try:
            yield
        finally:
            runner.server = None


def libraries(drafts: Sequence[Draft], own: Iterable[str]) -> list[str]:
    """Not the script's `own` modules, whose import may be where it fails."""
    imported = {name for draft in drafts for name in sources.imports(draft)}
    names = sorted(imported - {*own, *sys.stdlib_module_names})
    # Torch imports this only with the first optimizer, and it takes as long as torch itself.
    lazy = "torch" in names and any(_LOADS_DYNAMO.search(draft.text) for draft in drafts)
    return names + ["torch._dynamo"] * lazy
