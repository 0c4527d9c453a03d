# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# expect = [{ outcome = "hang", role = "rank", output = "Timed out waiting 2000ms" }]
# ///
"""Rank 0 prepares the data for longer than the other may wait."""

import os
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    patience = timedelta(seconds=2)  # NCCL's default is 10 minutes
    group = dist.new_group(timeout=patience)
    if rank == 0:
        time.sleep(5)  # tokenizes the corpus
    dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
