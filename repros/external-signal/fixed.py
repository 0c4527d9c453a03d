# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""The workers leave the scheduler's warning to the main process, which writes the checkpoint."""

import multiprocessing
import os
import signal
import subprocess

from torch.utils.data import DataLoader

warnings = []
signal.signal(signal.SIGTERM, lambda number, frame: warnings.append(number))


def pre_empt():
    """Another process plays the scheduler."""
    job = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    subprocess.run(["sh", "-c", 'kill -TERM "$@"', "scheduler", *map(str, job)], check=True)


loader = DataLoader(range(20), batch_size=None, num_workers=1, multiprocessing_context="fork")
loader.worker_init_fn = lambda worker: signal.signal(signal.SIGTERM, signal.SIG_IGN)
for step in loader:
    if step == 2:
        pre_empt()

if warnings:
    print("the epoch is finished, and the checkpoint is written")
