# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""The first stage waits until its send has been received."""

import os
import tempfile
import time

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    activations = torch.ones(4, 8)
    if rank == 0:
        dist.isend(activations, dst=1).wait()
    else:
        time.sleep(2)  # loads its weights
        dist.recv(activations, src=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
