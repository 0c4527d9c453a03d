"""`torchcrash run`"""

import contextlib
import math
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

import click

from pytest_torchcrash import files, simcuda
from pytest_torchcrash.capture import isolated, target
from pytest_torchcrash.capture.job import CannotStart, Job, Limits
from pytest_torchcrash.cli.speech import fail, say
from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Environment, Record
from pytest_torchcrash.report import phrases, terminal
from pytest_torchcrash.study import bench, enrich

_HANG, _OUR_FAULT = 124, 125


def _seconds(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter("give a positive number of seconds.")
    return value


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--out",
    type=click.Path(path_type=Path, readable=False),
    default="torchcrash-results",
    show_default=True,
    metavar="DIR",
    help="Each run gets a folder of its own in here.",
)
@click.option(
    "--timeout",
    type=float,
    callback=_seconds,
    metavar="S",
    help="After S seconds, take every stack and end the whole tree.",
)
@click.option(
    "--cuda",
    type=click.Choice(["simulate"]),
    help="Run on a simulated CUDA runtime, whose kernels compute nothing.",
)
@click.argument("command", metavar="-- CMD...", nargs=-1, required=True, type=click.UNPROCESSED)
def run(out: Path, timeout: float | None, cuda: str | None, command: tuple[str, ...]) -> None:
    """Run a command, and record how each of its processes ends.

    Ends as the command did, or with 124 for a hang, 125 for a fault of torchcrash's own, and 126
    or 127 if the command cannot start.
    """
    try:
        isolated.require_linux()
        variables = _simulation(command) if cuda else {}
        folder = files.fresh_folder(out, f"{_name(command)}-{os.getpid()}")
    except TorchcrashError as error:
        fail(error, _OUR_FAULT)
    from pytest_torchcrash.capture.supervisor import supervise  # imports only on Linux

    job = Job(
        command,
        str(folder.absolute()),
        attached=True,
        variables=variables,
        limits=Limits(timeout=timeout),
        environment=Environment(simulated=bool(cuda)),
    )
    try:
        record, python = supervise(job)
    except CannotStart as error:
        shutil.rmtree(folder, ignore_errors=True)
        fail(error, error.status)
    except OSError as error:
        fail(error, _OUR_FAULT)
    with contextlib.suppress(KeyboardInterrupt):
        _conclude(record, python, folder, variables)
    _end_as(record)


def _simulation(command: tuple[str, ...]) -> dict[str, str]:
    variables = simcuda.variables()
    # For a launcher or a shell script, which interpreter will run is not known beforehand.
    if os.path.basename(command[0]).startswith("python") and (python := shutil.which(command[0])):
        answer = target.ask(os.path.abspath(python), {}, import_torch=False)
        bench.require_cuda_build(answer.target)
    say(f"torchcrash: running {phrases.SIMULATED}. Its kernels compute nothing.")
    return variables


def _name(command: tuple[str, ...]) -> str:
    script = next((word for word in command if word.endswith(".py")), command[0])
    return re.sub(r"[^A-Za-z0-9_-]+", "_", Path(script).stem)[:64].strip("_-") or "run"


def _conclude(record: Record, python: str | None, folder: Path, variables: dict[str, str]) -> None:
    """Save and diagnose first. What is slow comes after, and may be interrupted."""
    diagnosis = diagnose(record)
    interrupted = diagnosis.failure is not None and diagnosis.failure.signal == "SIGINT"
    failed = diagnosis.outcome != "pass" and not interrupted
    saved = _save(record, folder)
    if failed:
        say("\n" + terminal.render(diagnosis, folder if saved else None))
    if not python or not saved:
        return
    record = enrich.with_target(record, python, variables, import_torch=False)
    if _save(record, folder) and failed and record.environment.target.torch:
        if sys.stderr and sys.stderr.isatty():
            say("\nAdding versions and collect_env to the record. Ctrl-C skips this.")
        _save(enrich.with_target(record, python, variables, import_torch=True), folder)
        try:
            enrich.add_collect_env(python, [folder])
        except TorchcrashError as error:
            say(f"torchcrash: {error}")


def _save(record: Record, folder: Path) -> bool:
    try:
        store.save(record, folder)
    except TorchcrashError as error:
        say(f"torchcrash: {error}")
        return False
    return True


def _end_as(record: Record) -> NoReturn:
    import resource

    from pytest_torchcrash.capture import ptrace

    root = record.processes[0]
    if record.stop:
        sys.exit(_HANG)
    if root.death is None:
        sys.exit(root.exit_code)
    # Exiting 130 is not dying of SIGINT: a shell's loop would go on.
    number = ptrace.signal_number(root.death.name)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):  # SIGKILL, and those that libc keeps
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    sys.exit(128 + number)
