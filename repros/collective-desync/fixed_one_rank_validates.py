# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""Every rank validates."""

import os
import tempfile

import torch
import torch.distributed as dist


def validate():
    dist.all_reduce(torch.zeros(64))


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for step in range(4):
        if step == 2:
            validate()
        dist.all_reduce(torch.zeros(2))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
