# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# expect = [{ outcome = "hang", role = "rank", frame = "train" }]
# ///
"""One rank raises, and its barrier in a finally waits for the other for ever."""

import os
import tempfile

import torch
import torch.distributed as dist

CLASSES = {"cat": 0, "dog": 1}


def train(name):
    dist.all_reduce(torch.tensor(CLASSES[name]))


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    try:
        train(["cat", "Dog"][rank])
    finally:
        dist.monitored_barrier()  # rank 1 gets here with its KeyError still in flight
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
