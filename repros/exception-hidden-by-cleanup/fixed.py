# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""The exception is mended, and the barrier is only on the way that succeeds."""

import os
import tempfile

import torch
import torch.distributed as dist

CLASSES = {"cat": 0, "dog": 1}


def train(name):
    dist.all_reduce(torch.tensor(CLASSES[name.lower()]))


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    train(["cat", "Dog"][rank])
    dist.monitored_barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
