"""One reduction from end to end, with the best script so far always on disk."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from msgspec.structs import replace

from pytest_torchcrash.environments import inspection as targets
from pytest_torchcrash.environments.interpreter import Interpreter, prepare_interpreter
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.reduce import first_runs, header, original, result, screening
from pytest_torchcrash.reduce.altered_files import Files
from pytest_torchcrash.reduce.analysis import Analysis
from pytest_torchcrash.reduce.draft import Draft, count_lines
from pytest_torchcrash.reduce.first_runs import FirstRuns
from pytest_torchcrash.reduce.original import Original
from pytest_torchcrash.reduce.result import ReducedScript
from pytest_torchcrash.reduce.runner import DraftRun, DraftRunner
from pytest_torchcrash.reduce.search import Answer, Search
from pytest_torchcrash.reduce.tester import Tester
from pytest_torchcrash.runs import obstacles
from pytest_torchcrash.runs.containment.session import Containment
from pytest_torchcrash.runs.rates import Rate

_STRICT_HITS = 3
_LAST_RUNS = 12
_REAL_SECRETS = "the real secrets, in place of those that are masked below"


class Reduction:
    """Call `examine`, `shrink` and `finish`. `lines` are those of `out`, once that is written.

    `libraries` are the modules that a fork server imports beforehand.
    """

    def __init__(
        self, source: Original, out: Path, interpreter: Interpreter, runner: DraftRunner
    ) -> None:
        self.source, self.interpreter, self.runner = source, interpreter, runner
        self.best = source.draft
        runner.secrets.learn(source.draft.text, is_code=True)
        self.lines: int | None = None
        own = [path.stem for path in source.neighbours(source.draft)]
        self.libraries = screening.libraries([source.draft], own)
        self.is_moved = out.parent.resolve() != source.folder
        self._out = out
        self._confirming: list[DraftRun] = []

    @classmethod
    def of_script(
        cls,
        script: Path,
        out: Path,
        python: str,
        simulate: bool,
        timeout: float | None = None,
        containment: Containment | None = None,
    ) -> "Reduction":
        source = original.load(script, python)
        original.check_destination(out, source)
        settings = source.script.settings
        settings = replace(
            settings, gpus=settings.gpus or int(simulate), timeout=timeout or settings.timeout
        )
        changed = dataclasses.replace(source.script, settings=settings)
        source = dataclasses.replace(source, script=changed)
        may_need_gpu = bool(settings.gpus or header.USES_GPU.search(source.draft.text))
        interpreter = prepare(python, simulate, may_need_gpu)
        if obstacle := obstacles.find(source.script, interpreter):
            hint = " Try --cuda simulate." if obstacle.lacks_gpu else ""
            raise TorchcrashError(f"{script} {obstacle.reason}.{hint}")
        runner = DraftRunner(source, interpreter, containment or Containment())
        return cls(source, out, interpreter, runner)

    def examine(self) -> FirstRuns:
        found = first_runs.take(self.source, self.runner)
        self._keep(self.source.draft, found, [], "not reduced yet")
        return found

    def shrink(self, found: FirstRuns, on_progress: Callable[[], None]) -> Rate:
        """Returns how often the result failed the same way in the runs that confirmed it."""
        drafts = [self.source.draft]
        with contextlib.closing(self._testers(found)) as testers:
            for tester in testers:
                rate, is_sound = self._round(drafts, found, tester, on_progress)
                if is_sound:
                    break
        return rate

    def finish(
        self, found: FirstRuns, rate: Rate, needs: Sequence[str], beside: Files
    ) -> ReducedScript:
        """Say in the script what it `needs`, and keep the record of one more run of just that."""
        text = self._keep(self.best, found, self._confirming, result.state(rate), needs)
        self.runner.name = self._out.name
        runs = (self.runner.run([text], found.limit)[0] for _ in range(_LAST_RUNS))
        run = next(filter(found.matches, runs), None)
        if run is None:
            run = next(filter(found.matches, self._confirming))
            if self.runner.secrets.hide(self.best.text, is_code=True) != self.best.text:
                needs = [*needs, _REAL_SECRETS]
                self._keep(self.best, found, self._confirming, result.state(rate), needs)
        folder = result.keep(run.diagnosis.record, self._out, beside, self.interpreter.python)
        return ReducedScript(
            count_lines(text), self.source.lines, self.runner.count, rate, tuple(needs), folder
        )

    def beside_script(self) -> tuple[list[str], Files]:
        """What the best version needs from the original's folder: in words, and the files."""
        paths = self.source.neighbours(self.best)
        needs = [f"the module {path.name}" for path in paths]
        if "__file__" in self.best.text:
            named = [
                each
                for each in self.source.folder.iterdir()
                if result.is_named(each.name, self.best.text)
            ]
            needs += [f"{each.name} beside it" for each in named if each not in paths]
            paths += [each for each in named if each.is_file()]
        return needs, {
            each.name: each for each in paths if result.size_of(each) <= result.LIMIT_BYTES
        }

    def _testers(self, found: FirstRuns) -> Generator[Tester, None, None]:
        """Each is slower and stricter than the last."""
        with screening.with_fork_server(
            self.runner, self.source, self.interpreter, found, self.libraries
        ):
            if self.runner.server:
                yield Tester(self.runner, found)
        cold = Tester(self.runner, found)
        yield cold
        cold.hits = _STRICT_HITS  # a cut made the failure flaky, so one run is not enough
        yield cold

    def _round(
        self, drafts: list[Draft], found: FirstRuns, tester: Tester, on_progress: Callable[[], None]
    ) -> tuple[Rate, bool]:
        """Search on from the last draft, and confirm. False if a cut had to be taken back."""

        def test(texts: Sequence[str]) -> list[Answer]:
            on_progress()
            return tester.test(texts)

        stack = tuple(self.source.draft.labels_at(found.example.lines))
        for draft in Search(
            Analysis(drafts[-1], found.trace, stack), test, self.runner.width
        ).drafts():
            drafts.append(draft)
            self._keep(draft, found, [], "not confirmed yet")
        on_progress()
        smallest = drafts[-1]
        return self._confirm(drafts, found, tester), drafts[-1] is smallest

    def _confirm(self, drafts: list[Draft], found: FirstRuns, tester: Tester) -> Rate:
        """Go back, in growing steps, to a draft that fresh runs confirm. Drop the later ones."""
        step = 1
        while not (confirmed := tester.confirm(self._render(drafts[-1], found, [], "Confirming."))):
            if len(drafts) == 1:
                self._keep(drafts[0], found, [], "not reduced")
                raise TorchcrashError(
                    f"{self.source.title} no longer fails as reliably as in its first runs,"
                    f" so no cut could be confirmed. {self._out} has the whole script."
                )
            del drafts[max(1, len(drafts) - step) :]
            step *= 2
        rate, self._confirming = confirmed
        self._keep(drafts[-1], found, self._confirming, result.state(rate))
        return rate

    def _keep(
        self,
        draft: Draft,
        found: FirstRuns,
        runs: list[DraftRun],
        state: str,
        needs: Sequence[str] = (),
    ) -> str:
        text = self._render(draft, found, runs, header.remark(state, self.interpreter, needs))
        text = result.write(self._out, self.runner.secrets.hide(text, is_code=True))
        self.best, self.lines = draft, count_lines(text)
        return text

    def _render(self, draft: Draft, found: FirstRuns, runs: list[DraftRun], remark: str) -> str:
        # The failure first. Its frames are the result's own, once that has been confirmed.
        runs = sorted(runs, key=lambda run: not found.matches(run)) or [found.example]
        seen = [run.diagnosis for run in runs]
        if found.rate.is_mixed:  # then any run may pass, whatever these did
            seen.append(dataclasses.replace(seen[0], outcome="pass", chain=None))
        return header.render(
            draft, self.source, self.interpreter, seen, remark, self.is_moved, self.runner.secrets
        )


def prepare(python: str, simulate: bool, may_need_gpu: bool) -> Interpreter:
    if simulate:
        return prepare_interpreter(python, "simulate")
    # Only an import of torch tells of GPUs, and it takes as long as a run.
    answer = targets.ask(python, {}, import_torch=may_need_gpu)
    return Interpreter(python, "auto", answer.target, answer.cuda_error, 0.0)
