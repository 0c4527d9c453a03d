"""A script as a test item."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest
from msgspec.structs import replace

from pytest_torchcrash.catalog import modes, scripts
from pytest_torchcrash.diagnosis import Diagnosis, diagnose
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.plugin.options import Options, shown
from pytest_torchcrash.report import suite, terminal, text
from pytest_torchcrash.study import bench, trial, verdict
from pytest_torchcrash.study.bench import Bench
from pytest_torchcrash.study.results import Result

_PROPERTY = "torchcrash_"


@dataclass(frozen=True)
class Setting:
    """What every item of a run shares."""

    options: Options
    benches: dict[str, Bench]


SETTING = pytest.StashKey[Setting]()


class Mismatch(Exception):
    """A failure whose message is all there is to say."""


class ScriptItem(pytest.Item):
    """`selection` is the arguments with which pytest runs this script alone."""

    def __init__(self, *, script: Path, label: str, selection: list[str], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.add_marker("torchcrash")
        self._script, self._label, self._selection = script, label, selection
        self._script_id = str(self.nodeid).rpartition("::")[0]
        bundled = selection[0] == "-k"
        if not bundled and not script.is_relative_to(self.config.rootpath):
            self._script_id = (
                script.as_posix()
            )  # outside the project, where pytest's ids are ambiguous
        self.deadline: float | None = None
        self.result: Result | None = None

    def runtest(self) -> None:
        # pytest-rerunfailures runs the same item again.
        self.user_properties[:] = [
            pair for pair in self.user_properties if not pair[0].startswith(_PROPERTY)
        ]
        self.result = Result(self._script_id, self._label, "failed")
        try:
            self._check(self.config.stash[SETTING], self.result)
        except TorchcrashError as error:
            self._fail(self.result, str(error).removeprefix(f"{self._script}: "), str(error))

    def _check(self, setting: Setting, result: Result) -> None:
        options, target = setting.options, setting.benches[self._label]
        script, mode = scripts.load(self._script), modes.of_script(self._script)
        if obstacle := bench.obstacle(script, target):
            if obstacle.fails:
                self._fail(result, obstacle.reason, f"{self._script_id} {obstacle.reason}.")
            self.result = replace(result, status="skipped", reason=obstacle.reason)
            pytest.skip(obstacle.reason)
        folder = self._folder(options)
        record = trial.run(script, target, options.out / folder, self.deadline)
        diagnosis = diagnose(record, modes.with_own(mode))
        result = replace(result.with_diagnosis(diagnosis), record=folder.as_posix())
        self._publish(diagnosis, options.out / folder)
        judged = verdict.judge(script.settings.expectation(target.target), diagnosis, mode)
        if judged.as_expected:
            self.result = replace(result, status="passed")
            return
        here = self.config.invocation_params.dir
        rerun = options.rerun(self._label, self._selection, here)
        account = suite.mismatch(self._script_id, judged, shown(options.out / folder, here), rerun)
        if not judged.excused:
            self._fail(result, judged.change, account)
        self.result = replace(result, status="unconfirmed", reason=judged.change)
        self.add_report_section("call", "torchcrash", account)
        pytest.xfail(f"{judged.change}, but no GPU has confirmed the expectation")

    def _fail(self, result: Result, reason: str, account: str) -> NoReturn:
        self.result = replace(result, reason=reason)
        raise Mismatch(text.inert(account)) from None

    def _folder(self, options: Options) -> Path:
        """Where the record goes, beneath the output folder."""
        folder = Path(self._script_id).with_suffix("")
        if folder.is_absolute() or ".." in folder.parts:
            digest = hashlib.sha256(os.fsencode(self._script)).hexdigest()[:8]
            folder = Path(f"{self._script.stem}-{digest}")
        return self._label / folder if len(options.pythons) > 1 else folder

    def _publish(self, diagnosis: Diagnosis, folder: Path) -> None:
        """For JUnit XML. Strings only: xdist cannot send anything else."""
        failure, record = diagnosis.failure, diagnosis.record
        properties = {
            "outcome": diagnosis.outcome,
            "signal": failure and failure.signal,
            "role": failure and failure.role,
            "mode": diagnosis.mode and diagnosis.mode.id,
            "signature": diagnosis.signature,
            "backtrace": failure and "\n".join(terminal.backtrace(failure, record)),
            "cuda": record.environment.simulated and "simulated",
            "record": folder,
        }
        self.user_properties += [
            (_PROPERTY + name, text.inert(str(value)))
            for name, value in properties.items()
            if value
        ]

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, Mismatch):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self._script, 0, self._script_id + self.name.removeprefix(self._script.stem)
