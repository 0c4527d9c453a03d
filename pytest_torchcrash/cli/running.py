"""The work of `torchcrash run`. It imports only on Linux."""

import contextlib
import os
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from pytest_torchcrash import files
from pytest_torchcrash.capture.job import CannotStart, Job
from pytest_torchcrash.capture.supervisor import Run, supervise
from pytest_torchcrash.cli import ending
from pytest_torchcrash.cli.speech import say
from pytest_torchcrash.diagnosis import Diagnosis, diagnose
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Record
from pytest_torchcrash.report import progress, tally, terminal
from pytest_torchcrash.study import enrich, trial
from pytest_torchcrash.study.repeats import Tally
from pytest_torchcrash.study.results import Result


@dataclass
class _Saved:
    diagnosis: Diagnosis
    run: Run
    folder: Path | None  # None if the record could not be written

    @property
    def failed(self) -> bool:
        failure = self.diagnosis.failure
        return self.diagnosis.outcome != "pass" and not (failure and failure.signal == "SIGINT")


def new_folder(out: Path, command: tuple[str, ...]) -> Path:
    script = next((word for word in command if word.endswith(".py")), command[0])
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(script).stem)[:64].strip("_-") or "run"
    return files.fresh_folder(out, f"{name}-{os.getpid()}")


def once(job: Job, folder: Path) -> NoReturn:
    """Save and diagnose first. What is slow comes after, and may be interrupted."""
    saved = _run(job, folder, folder)
    with contextlib.suppress(KeyboardInterrupt):
        if saved.failed:
            say("\n" + terminal.render(saved.diagnosis, saved.folder))
        _enrich(saved, [], job)
    ending.as_in(saved.run.record)


def repeatedly(job: Job, folder: Path, times: int) -> NoReturn:
    """Ends as the first run that failed, or else as the last."""
    counts = Tally(len(os.sched_getaffinity(0)))
    shown: _Saved | None = None
    folders: list[tuple[Path, bool]] = []
    request = None
    try:
        for number in range(1, times + 1):
            own = files.writable_folder(folder / f"{trial.RUN_PREFIX}{number}")
            saved = _run(job, own, folder if number == 1 else own)
            if request := saved.run.request:
                break  # a run that was told to end is no sample
            if counts.add(saved.diagnosis):
                say("\n" + terminal.render(saved.diagnosis, saved.folder) + "\n")
            say(f"torchcrash: run {number} of {times}: {saved.diagnosis.outcome}")
            if saved.folder:
                folders.append((saved.folder, saved.failed))
            shown = shown if shown and shown.failed else saved
    except KeyboardInterrupt:
        request = signal.SIGINT
    if shown:
        result = counts.onto(Result("", "", "passed").with_diagnosis(shown.diagnosis))
        say("\n".join(["", *tally.lines(result), f"Records are in {folder}"]))
        if not request:
            with contextlib.suppress(KeyboardInterrupt):
                _enrich(shown, folders, job)
            ending.as_in(shown.run.record)
    ending.by_signal(request or signal.SIGINT)


def _run(job: Job, folder: Path, unused_if_it_cannot_start: Path) -> _Saved:
    try:
        run = supervise(replace(job, folder=str(folder.absolute())))
    except CannotStart:
        shutil.rmtree(unused_if_it_cannot_start, ignore_errors=True)
        raise
    saved = _save(run.record, folder)
    return _Saved(diagnose(run.record), run, folder if saved else None)


def _enrich(shown: _Saved, others: list[tuple[Path, bool]], job: Job) -> None:
    """Ask once, and add the answers to `shown` and to the others, of which some failed."""
    python = shown.run.interpreter
    if not python or not shown.folder:
        return
    failed = dict(others) | {shown.folder: shown.failed}
    try:
        target = enrich.add_target(python, job.variables, failed, import_torch=False)
        if shown.failed and target and target.torch:
            with progress.status("Adding versions and collect_env to the record. Ctrl-C skips it."):
                enrich.add_target(python, job.variables, failed, import_torch=True)
                enrich.add_collect_env(python, filter(failed.get, failed))
    except TorchcrashError as error:
        say(f"torchcrash: {error}")


def _save(record: Record, folder: Path) -> bool:
    try:
        store.save(record, folder)
    except TorchcrashError as error:
        say(f"torchcrash: {error}")
        return False
    return True
