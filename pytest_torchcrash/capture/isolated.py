"""Running the supervisor in a process of its own.

Tracing from inside pytest would steal the exit statuses of its other children.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

from pytest_torchcrash.capture.job import Job, require_posix
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Record

_CANCEL_SECONDS = 10


def run(job: Job) -> Record:
    """Supervise `job`, and return the record that was saved in its folder."""
    require_posix()
    with subprocess.Popen(
        [sys.executable, "-m", __name__, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd=job.folder,  # so that -m finds none of the project's modules
        start_new_session=True,
    ) as supervisor:
        try:
            # The standard encoder, because arguments need not be UTF-8.
            complaint = supervisor.communicate(json.dumps(msgspec.to_builtins(job)).encode())[1]
        except BaseException:
            supervisor.terminate()
            try:
                supervisor.wait(_CANCEL_SECONDS)
            finally:
                supervisor.kill()
            raise
    if supervisor.returncode:
        words = complaint.decode(errors="replace").strip()
        raise TorchcrashError(words or f"The supervisor ended with status {supervisor.returncode}.")
    return store.load(Path(job.folder))


def _serve(parent: int) -> None:
    from pytest_torchcrash.capture import ptrace, supervisor

    ptrace.signal_when_parent_dies(signal.SIGTERM)
    if os.getppid() != parent:
        return
    job = msgspec.convert(json.load(sys.stdin), Job)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        run = supervisor.supervise(job)
        store.save(run.record, Path(job.folder))
        if (record := run.with_gpus(run.record)) != run.record:
            store.save(record, Path(job.folder))
    except TorchcrashError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
