# /// script
# dependencies = ["torch>=2.13"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""Every rank validates."""

import os
import tempfile

import torch
import torch.distributed as dist

# Kept alive: gloo needs the GIL to free a tensor, which can deadlock with the end of the group.
METRICS, GRADIENTS = torch.zeros(64), torch.zeros(2)


def validate():
    dist.all_reduce(METRICS)


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for step in range(4):
        if step == 2:
            validate()
        dist.all_reduce(GRADIENTS)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
