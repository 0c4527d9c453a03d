# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""Every rank makes the group, also the one that is not in it."""

import os
import tempfile

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    dist.new_group([0, 1])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=3, start_method="fork")
