"""`torchcrash run --repeat`"""

import contextlib
import signal
from pathlib import Path
from typing import NoReturn

from pytest_torchcrash import files
from pytest_torchcrash.capture.job import CannotStart, Job
from pytest_torchcrash.cli import ending, running
from pytest_torchcrash.cli.running import Saved
from pytest_torchcrash.cli.speech import say
from pytest_torchcrash.diagnosis import Diagnosis, diagnose
from pytest_torchcrash.report import tally, terminal
from pytest_torchcrash.study import trial
from pytest_torchcrash.study.repeats import Tally
from pytest_torchcrash.study.results import Result


def repeat(job: Job, folder: Path, times: int) -> NoReturn:
    """Ends as the first run that failed, or else as the last."""
    counts = Tally()
    shown: tuple[Saved, Diagnosis] | None = None
    failed: dict[Path, bool] = {}
    request = None
    try:
        for number in range(1, times + 1):
            saved = running.run(job, files.writable_folder(folder / f"{trial.RUN_PREFIX}{number}"))
            if request := saved.run.request:
                break  # a run that was told to end is no sample
            diagnosis = diagnose(saved.run.record)
            if counts.add(diagnosis):
                say("\n" + terminal.render(diagnosis, saved.folder) + "\n")
            say(f"torchcrash: run {number} of {times}: {diagnosis.outcome}")
            if saved.folder:
                failed[saved.folder] = diagnosis.outcome != "pass"
            shown = shown if shown and shown[1].outcome != "pass" else (saved, diagnosis)
    except KeyboardInterrupt:
        request = signal.SIGINT
    except CannotStart:
        with contextlib.suppress(OSError):
            folder.rmdir()
        raise
    if shown:
        result = counts.onto(Result("", "", "passed").with_diagnosis(shown[1]))
        say("\n".join(["", *tally.lines(result), f"Records are in {folder}"]))
        if not request:
            with contextlib.suppress(KeyboardInterrupt):
                running.enrich(shown[0], failed, job)
            ending.as_in(shown[0].run.record)
    ending.by_signal(request or signal.SIGINT)
