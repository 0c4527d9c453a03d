# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# expect = [{ outcome = "crash", signal = "SIGTERM", role = "worker" }]
# ///
"""A scheduler warns every process of a job, and a worker dies before the checkpoint is written."""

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
for step in loader:  # torch has replaced the handler in the worker with one that dies
    if step == 2:
        pre_empt()

if warnings:
    print("the epoch is finished, and the checkpoint is written")
