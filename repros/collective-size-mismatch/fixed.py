# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""Every rank reduces a tensor of the same size."""

import os
import tempfile

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    labels = torch.tensor([[0, 1, 1], [0, 4, 9]][rank])
    counts = torch.bincount(labels, minlength=10)
    dist.all_reduce(counts)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
