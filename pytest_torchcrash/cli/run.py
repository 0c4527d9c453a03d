"""`torchcrash run`"""

import math
import os
import shutil
from pathlib import Path

import click

from pytest_torchcrash.capture.job import CannotStart, Job, Limits, require_posix
from pytest_torchcrash.cli.speech import fail, say
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record.model import Environment
from pytest_torchcrash.study.rates import MAX_RUNS

_OUR_FAULT = 125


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
    "--stall",
    type=float,
    callback=_seconds,
    metavar="S",
    help="Do the same after S seconds with no output and no change in any Python stack.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, MAX_RUNS),
    metavar="N",
    help="Run it N times, and say how often it fails and in which ways.",
)
@click.option(
    "--cuda",
    type=click.Choice(["simulate"]),
    help="Run on a simulated CUDA runtime, whose kernels compute nothing.",
)
@click.option("--no-ptrace", is_flag=True, help="Do not trace. This loses the native stacks.")
@click.argument("command", metavar="-- CMD...", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    out: Path,
    timeout: float | None,
    stall: float | None,
    repeat: int | None,
    cuda: str | None,
    no_ptrace: bool,
    command: tuple[str, ...],
) -> None:
    """Run a command, and record how each of its processes ends.

    Ends as the command did, or with 124 for a hang, 125 for a fault of torchcrash's own, and 126
    or 127 if the command cannot start.
    """
    try:
        require_posix()
        from pytest_torchcrash.cli import running

        running.check_own_modes()
        variables = _simulation(command) if cuda else {}
        folder = running.new_folder(out, command)
        job = Job(
            command,
            str(folder),
            attached=True,
            variables=variables,
            limits=Limits(timeout=timeout, stall=stall),
            environment=Environment(simulated=bool(cuda)),
            ptrace=not no_ptrace,
        )
        if repeat:
            from pytest_torchcrash.cli import repeating

            repeating.repeat(job, folder, repeat)
        running.once(job, folder)
    except CannotStart as error:
        fail(error, error.status)
    except (TorchcrashError, OSError) as error:
        fail(error, _OUR_FAULT)


def _simulation(command: tuple[str, ...]) -> dict[str, str]:
    from pytest_torchcrash import simcuda
    from pytest_torchcrash.capture import target
    from pytest_torchcrash.report import phrases
    from pytest_torchcrash.study import bench

    variables = simcuda.variables()
    # For a launcher or a shell script, which interpreter will run is not known beforehand.
    if os.path.basename(command[0]).startswith("python") and (python := shutil.which(command[0])):
        answer = target.ask(os.path.abspath(python), {}, import_torch=False)
        bench.require_cuda_build(answer.target)
    say(f"torchcrash: running {phrases.SIMULATED}. Its kernels compute nothing.")
    return variables
