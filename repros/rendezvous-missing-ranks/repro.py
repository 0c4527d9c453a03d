# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# expect = [{ outcome = "hang", role = "rank", frame = "init_process_group" }]
# ///
"""Two processes wait for a world of four."""

import os
import tempfile

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
