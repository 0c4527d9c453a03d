"""The runs before any cut: how the script fails, how often, and what it executes."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pytest_torchcrash.diagnosis import fingerprint
from pytest_torchcrash.diagnosis.fingerprint import Fingerprint
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.reduce import tracing
from pytest_torchcrash.reduce.original import Original
from pytest_torchcrash.reduce.runner import DraftRun, DraftRunner, TimeLimit
from pytest_torchcrash.reduce.secrets import KnownSecrets
from pytest_torchcrash.reduce.tracing import Trace
from pytest_torchcrash.runs import script_run
from pytest_torchcrash.runs.rates import Rate

_FIRST_RUNS, _FLAKY_RUNS = 3, 12
_RAREST = 1 / 3
_QUIET_SECONDS = 20.0  # how long a script that does nothing gets to wake up, once
_MISSING_FILE = re.compile(r"No such file or directory: '([^/'][^']*)'")


class NoFailureAlone(TorchcrashError):
    """In an empty folder the script passes, or misses a file. It may fail in the user's."""


@dataclass(frozen=True)
class FirstRuns:
    """`example` is one of the runs that `rate` counts. `numbers_vary` in its message, or not."""

    example: DraftRun
    rate: Rate
    numbers_vary: bool
    limit: TimeLimit
    trace: Trace
    secrets: KnownSecrets

    @property
    def expected(self) -> Fingerprint:
        return self._fingerprint(self.example)

    def matches(self, run: DraftRun) -> bool:
        return self._fingerprint(run) == self.expected

    def _fingerprint(self, run: DraftRun) -> Fingerprint:
        found = self.secrets.without(fingerprint.of(run.diagnosis))
        return found.without_numbers() if self.numbers_vary else found


def take(source: Original, runner: DraftRunner) -> FirstRuns:
    text, stated = source.draft.text, source.script.settings.timeout
    limit = TimeLimit(stated or script_run.DEFAULT_TIMEOUT)
    with runner.containment.lasting_folder() as folder:
        texts = [*[text] * _FIRST_RUNS, tracing.instrumented(source.draft, folder / "trace")]
        *runs, instrumented = runner.run(texts, limit)
        if _wakes_up(source, runner, runs):
            limit = limit._replace(may_hang=False)
            *runs, instrumented = runner.run(texts, limit)
        trace = tracing.read(source.draft, folder / "trace", runner.numbers)
    if not _agree(runs) and runner.width > 1:
        # Runs that share a port, a file or a GPU get in each other's way.
        width, runner.width = runner.width, 1
        runs = runner.run([text] * _FIRST_RUNS, limit)
        if not _agree(runs):
            runner.width = width
    if not _agree(runs) or runs[0].diagnosis.outcome == "pass":
        more = _FIRST_RUNS if _agree(runs) else _FLAKY_RUNS - len(runs)
        runs += runner.run([text] * more, limit)
    same = _commonest(source, runs)
    if not source.is_made_up:
        _check_set_up(source, same[0])
    numbers_vary = len({_fingerprint(run, ignore_numbers=False) for run in same}) > 1
    # A watched run that failed otherwise may have stopped short, or taken another path.
    is_faithful = _fingerprint(instrumented, ignore_numbers=True) == _fingerprint(
        same[0], ignore_numbers=True
    )
    rate = Rate(len(same), len(runs))
    if not is_faithful:
        trace = Trace()
    return FirstRuns(same[0], rate, numbers_vary, limit, trace, runner.secrets)


def _fingerprint(run: DraftRun, ignore_numbers: bool) -> Fingerprint:
    found = fingerprint.of(run.diagnosis)
    return found.without_numbers() if ignore_numbers else found


def _agree(runs: list[DraftRun]) -> bool:
    return len({_fingerprint(run, ignore_numbers=True) for run in runs}) == 1


def _wakes_up(source: Original, runner: DraftRunner, runs: list[DraftRun]) -> bool:
    """Whether a hang was only a quiet wait. A header that expects a hang is believed."""
    settings = source.script.settings
    idle = [stop for run in runs if (stop := run.diagnosis.record.stop) and stop.reason == "idle"]
    if not idle or any("hang" in row.outcomes for row in settings.expect):
        return False
    timeout = settings.timeout or (idle[0].time or 0) + _QUIET_SECONDS
    (patient,) = runner.run([source.draft.text], TimeLimit(timeout, may_hang=False))
    return patient.diagnosis.record.stop is None


def _commonest(source: Original, runs: list[DraftRun]) -> list[DraftRun]:
    path = source.title
    failed = [run for run in runs if run.diagnosis.outcome != "pass"]
    if not failed:
        raise NoFailureAlone(
            f"{path} does not fail: it passed in all of {len(runs)} runs. To look for a rare"
            f" failure, run: torchcrash run --repeat 100 -- python {path}"
        )
    kinds = Counter(_fingerprint(run, ignore_numbers=True) for run in failed)
    ((kind, count),) = kinds.most_common(1)
    if count < _RAREST * len(runs):
        others = f" {len(failed) - count} more failed in other ways." * (len(kinds) > 1)
        raise TorchcrashError(
            f"{path} fails too rarely to reduce: {count} of {len(runs)} runs ended in"
            f" {kind.signature or kind.outcome}, and it takes one in three.{others} Make it fail"
            " more often, for example by looping over the part that fails."
        )
    return [run for run in failed if _fingerprint(run, ignore_numbers=True) == kind]


def _check_set_up(source: Original, run: DraftRun) -> None:
    """Refuse a failure that only our way of running the script caused."""
    failure, path = run.diagnosis.failure, source.title
    error = failure.error if failure else None
    if error and error.type == "ModuleNotFoundError":
        raise TorchcrashError(
            f"{path} stops at {error.summary}. Name the interpreter that has it with --python."
        )
    if error and (missing := _MISSING_FILE.search(error.summary)):
        if Path(Path(missing[1]).parts[0]).exists():
            raise NoFailureAlone(f"{path} cannot find {missing[1]} in an empty folder.")
    elif not error and "the following arguments are required" in run.diagnosis.record.output:
        raise TorchcrashError(
            f"{path} requires arguments, and it is run with none. Give them defaults in the script."
        )
