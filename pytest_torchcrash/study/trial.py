"""One run of one script, in a fresh interpreter and a scratch directory."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

from pytest_torchcrash import files, simcuda
from pytest_torchcrash.capture import isolated
from pytest_torchcrash.capture.job import Job, Limits
from pytest_torchcrash.catalog.scripts import Script
from pytest_torchcrash.errors import TorchcrashError, reason
from pytest_torchcrash.record.model import Environment, Record
from pytest_torchcrash.record.store import OUTPUT_FILE, RECORD_FILE
from pytest_torchcrash.study.bench import Bench

DEFAULT_TIMEOUT = 120.0
IDLE_SECONDS = 4.0
RUN_PREFIX = "run-"
REPORT_FILE = "report.md"
_START_UPS = 4  # a script, its launcher and its ranks each import torch, and often Lightning


def run(
    script: Script,
    bench: Bench,
    folder: Path,
    deadline: float | None = None,
    may_hang: bool = False,
) -> Record:
    """Run `script`, and leave its record in `folder`, in place of an earlier one."""
    settings = script.settings
    simulated = bench.simulates and settings.gpus > 0
    expects_hang = may_hang or "hang" in settings.expectation(bench.target).outcomes
    limits = Limits(
        timeout=(settings.timeout or DEFAULT_TIMEOUT) + _START_UPS * bench.start_up,
        fair=True,
        # Only here: a healthy script may well wait quietly for longer than this.
        idle=IDLE_SECONDS if expects_hang else None,
        deadline=deadline,
    )
    _clear(files.writable_folder(folder))
    with tempfile.TemporaryDirectory(prefix="torchcrash-", ignore_cleanup_errors=True) as scratch:
        variables = {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1"}
        if "SLURM_NTASKS" in os.environ:
            # Else Lightning takes the script for one of the job's tasks, and starts no ranks.
            variables["SLURM_JOB_NAME"] = "interactive"
        job = Job(
            command=(bench.python, *_launcher(settings.nproc), str(script.path.absolute())),
            folder=str(folder.absolute()),
            directory=scratch,
            variables=variables | (simcuda.variables(settings.gpus) if simulated else {}),
            limits=limits,
            environment=Environment(simulated=simulated, target=bench.target),
        )
        return isolated.run(job)


def clear(folder: Path) -> None:
    """Remove a script's earlier records, so that none passes for one of this run."""
    for run_folder in folder.glob(f"{RUN_PREFIX}[0-9]*/"):
        _clear(run_folder)
        with contextlib.suppress(OSError):  # it holds something that is not ours
            run_folder.rmdir()
    if folder.is_dir():
        _clear(folder)


def _clear(folder: Path) -> None:
    for name in (RECORD_FILE, OUTPUT_FILE, REPORT_FILE):
        try:
            (folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise TorchcrashError(f"{folder / name}: cannot replace it: {reason(error)}.") from None


def _launcher(nproc: int | None) -> tuple[str, ...]:
    if nproc is None:
        return ()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # With underscores, which every torch since 1.13 takes.
    options = (f"--nproc_per_node={nproc}", "--master_addr=127.0.0.1", f"--master_port={port}")
    return ("-m", "torch.distributed.run", *options)
