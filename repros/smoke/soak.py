# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = ["every-gpu"]
# timeout = 86400
# ///
"""The same exact arithmetic on each core and each GPU in turn. SOAK_SECONDS sets the total time."""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import time

import torch


def work(kind, index, seconds):
    torch.set_num_threads(1)
    if kind == "core":
        os.sched_setaffinity(0, [index])
    device = "cpu" if kind == "core" else f"cuda:{index}"
    signs = torch.ones(1, 1)
    while len(signs) < 256:  # a Hadamard matrix: applied twice, it multiplies by its size
        signs = torch.kron(signs, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    signs, end = signs.to(device), time.monotonic() + seconds
    torch.manual_seed(0)
    while True:
        values = torch.randint(-4, 5, (256, 256)).float().to(device)
        if not (signs @ (signs @ values)).equal(256 * values):
            sys.exit(3)
        if time.monotonic() > end:
            return


def count_gpus():
    return torch.cuda.device_count()


fork = multiprocessing.get_context("fork")
with concurrent.futures.ProcessPoolExecutor(1, fork) as pool:
    gpus = pool.submit(count_gpus).result()  # this process keeps clear of CUDA, so that it may fork
units = [("core", n) for n in sorted(os.sched_getaffinity(0))] + [("GPU", n) for n in range(gpus)]
turn = float(os.environ.get("SOAK_SECONDS", 1)) / len(units)
endings = {0: "agrees", 3: "disagrees", None: "hangs"}
endings.update({-number: f"crashes with {number.name}" for number in signal.Signals})
suspects = []
for kind, index in units:
    child = fork.Process(target=work, args=(kind, index, turn), daemon=True)
    child.start()
    child.join(turn + 300)
    print(kind, index, endings.get(child.exitcode, "raises an error"), flush=True)
    if child.exitcode != 0:
        suspects.append(f"{kind} {index}")
sys.exit(f"Suspect: {', '.join(suspects)}" if suspects else 0)
