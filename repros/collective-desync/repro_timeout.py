# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# [[tool.torchcrash.expect]]
# outcome = "error"
# role = "rank"
# output = "Timed out waiting 5000ms"
# ///
"""Only rank 0 reduces the loss that it logs, and gloo gives up waiting for the other."""

import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    metrics = dist.new_group(timeout=timedelta(seconds=5))  # the default is 30 minutes
    loss = torch.ones(1)
    if rank == 0:
        dist.all_reduce(loss, group=metrics)  # rank 1 never calls this
        print(loss)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
