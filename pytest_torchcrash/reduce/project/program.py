"""Reducing the program that a command starts: as one script if it can be joined into one."""

import math
from collections.abc import Callable
from pathlib import Path

import libcst as cst
from msgspec.structs import replace

from pytest_torchcrash import debug
from pytest_torchcrash.catalog.expectations import Settings
from pytest_torchcrash.diagnosis import fingerprint
from pytest_torchcrash.environments.interpreter import Interpreter
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.reduce import original, screening
from pytest_torchcrash.reduce.altered_files import Files
from pytest_torchcrash.reduce.draft import Draft, count_lines
from pytest_torchcrash.reduce.first_runs import FirstRuns
from pytest_torchcrash.reduce.project import configs, entry, joining, modules, needs
from pytest_torchcrash.reduce.project.command import ProjectCommand
from pytest_torchcrash.reduce.project.joining import SourceModule
from pytest_torchcrash.reduce.project.running import ProjectRunner
from pytest_torchcrash.reduce.reduction import Reduction
from pytest_torchcrash.reduce.result import ReducedScript
from pytest_torchcrash.reduce.runner import DraftRun, TimeLimit
from pytest_torchcrash.runs import script_run

_SLACK = 3
_TRIALS = 2


class ProgramReduction:
    """`reduction` is the one that has written `out`, once there is one."""

    def __init__(
        self, command: ProjectCommand, first: DraftRun, out: Path, interpreter: Interpreter
    ) -> None:
        program = entry.find(first)
        if program is None:
            raise TorchcrashError(
                f"{command.title}: it ran no Python file that could be reduced. Name a script or a"
                " module, without -c, -E, -I or -S, and set PYTHONPATH only on the command line."
            )
        self._command, self._first, self._program = command, first, program
        self._out, self._interpreter = out, interpreter
        self._secrets = command.secrets(first)
        settings = configs.read(command.root, first.notes.read).values()
        self._numbers = configs.numbers(settings) & configs.numbers(
            map(self._secrets.hide, settings)
        )
        usual = math.ceil(_SLACK * (first.diagnosis.record.duration or 0))
        self._settings = Settings(
            gpus=int(command.simulate),
            nproc=program.ranks or None,
            timeout=command.timeout or (usual if usual > script_run.DEFAULT_TIMEOUT else None),
        )
        self._sources = dict(first.notes.modules)
        if entry.is_own(program):
            self._sources = {joining.MAIN: program.file} | self._sources
        self.reduction: Reduction | None = None

    def run(self, tell: Callable[[str], None]) -> ReducedScript:
        files = self._command.files
        lines = sum(count_lines(self._text(file, files)) for file in set(self._sources.values()))
        tell("Joining its modules")
        if not (runner := self._joined(files)):
            runner = self._with_reduced_modules(tell)
            if joined := self._joined(runner.files):
                joined.count, runner = joined.count + runner.count, joined
        reduction, found = self._examine(runner)

        def on_progress() -> None:
            tell(f"{reduction.lines} lines after {runner.count} runs")

        rate = reduction.shrink(found, on_progress)
        tell("Trying it in an empty folder")
        text, wanted, beside = needs.isolate(runner, found, reduction.best.text)
        reduction.best = Draft(cst.parse_module(text))
        runner.stop_watching()
        return reduction.finish(found, rate, wanted, beside)._replace(lines_before=lines)

    def _examine(self, runner: ProjectRunner) -> tuple[Reduction, FirstRuns]:
        reduction = Reduction(runner.source, self._out, self._interpreter, runner)
        own = {name.partition(".")[0] for name in self._sources}
        drafts = [runner.source.draft, *self._drafts(runner.files).values()]
        reduction.libraries = screening.libraries(drafts, own)
        self.reduction = reduction
        return reduction, reduction.examine()

    def _joined(self, files: Files) -> ProjectRunner | None:
        """A runner for the joined script, if that fails the same way without the modules."""
        if joining.MAIN not in self._sources:
            return None
        with debug.ignoring(SyntaxError, ValueError, RecursionError, TorchcrashError):
            parts = {name: self._module(name, file, files) for name, file in self._sources.items()}
            text = joining.join(parts, entry.set_up(self._program, self._first.notes))
            original.parse(text, self._out, self._interpreter.python)
            runner = self._runner(text, {**files, **dict.fromkeys(self._sources.values())})
            if (run := self._trial(runner)) and not run.notes.modules:
                return runner
        return None

    def _with_reduced_modules(self, tell: Callable[[str], None]) -> ProjectRunner:
        if self._out.name == self._program.file:
            raise TorchcrashError(
                f"{self._out}: it must start {self._out.name}. Give another name."
            )
        runner = self._runner(entry.launcher(self._program, self._first.notes), self._command.files)
        if not self._trial(runner):
            raise TorchcrashError(
                f"{self._command.title} fails another way, or not at all, when only"
                f" {self._program.module or self._program.file} is run again. It may fail rarely,"
                " or need its launcher or an earlier step of the command."
            )
        reduction, found = self._examine(runner)
        with screening.with_fork_server(
            runner, runner.source, self._interpreter, found, reduction.libraries
        ):
            modules.shrink(runner, found, self._drafts(runner.files), tell)
        return runner

    def _runner(self, text: str, files: Files) -> ProjectRunner:
        source = original.made_up(text, self._out.name, self._settings)
        command = self._command
        runner = ProjectRunner(source, self._interpreter, command.containment, command.root, files)
        runner.secrets, runner.numbers = self._secrets, self._numbers
        return runner

    def _trial(self, runner: ProjectRunner) -> DraftRun | None:
        """The first of a few runs that fails as the command did."""
        is_hang = self._first.diagnosis.outcome == "hang"
        limit = TimeLimit(self._settings.timeout or script_run.DEFAULT_TIMEOUT, is_hang)
        expected = fingerprint.of(self._first.diagnosis).without_numbers()
        failure = self._first.diagnosis.failure
        if failure and failure.role == "child" and failure.process.pid == self._program.pid:
            expected = replace(expected, role="main")  # it was a shell's child
        for _ in range(_TRIALS):
            (run,) = runner.run([runner.source.draft.text], limit)
            if fingerprint.of(run.diagnosis).without_numbers() == expected:
                return run
        return None

    def _drafts(self, files: Files) -> dict[str, Draft]:
        """A module that is too long, or that we cannot parse, stays as it is."""
        found = {}
        for file in dict.fromkeys(self._sources.values()):
            with debug.ignoring(TorchcrashError, RecursionError):
                if text := self._text(file, files):
                    found[file] = original.parse(text, Path(file), self._interpreter.python)
        return found

    def _module(self, name: str, file: str, files: Files) -> SourceModule:
        if name == joining.MAIN:
            name = self._program.module or ""
        package = name if Path(file).name == "__init__.py" else name.rpartition(".")[0]
        return SourceModule(entry.path_from(self._program, file), package, self._text(file, files))

    def _text(self, file: str, files: Files) -> str:
        content = files.get(file, self._command.root / file)
        if isinstance(content, Path):
            with debug.ignoring(TorchcrashError):  # the job made it as it ran
                return original.read(content)
        return content if isinstance(content, str) else ""
