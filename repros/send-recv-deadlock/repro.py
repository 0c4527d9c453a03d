# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# expect = [{ outcome = "hang", role = "rank", frame = "send" }]
# ///
"""Both ranks send their border first, and neither gets as far as receiving."""

import os
import tempfile

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    border, halo = torch.ones(8), torch.empty(8)
    dist.send(border, 1 - rank)  # returns only once the other rank has called recv
    dist.recv(halo, 1 - rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
