# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# [[tool.torchcrash.expect]]
# outcome = "crash"
# signal = "SIGABRT"
# role = "rank"
# output = "gloo::EnforceNotMet"
# ///
"""A rank aborts when its peer sends a larger tensor than it has room for."""

import os
import tempfile

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    labels = torch.tensor([[0, 1, 1], [0, 4, 9]][rank])
    counts = torch.bincount(labels)  # as long as this rank's largest label: 2 here, 10 there
    dist.all_reduce(counts)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
