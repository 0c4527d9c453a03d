# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# expect = [{ outcome = "hang", role = "rank", frame = "new_group" }]
# ///
"""Only the first rank makes a group that it shares with the second."""

import os
import tempfile

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    if rank == 0:
        dist.new_group([0, 1])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=3, start_method="fork")
