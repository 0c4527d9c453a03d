# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""A barrier stands between the save and the load."""

import io
import os
import tempfile
import time

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    path, saved = f"{folder}/model.pt", io.BytesIO()
    if rank == 0:
        torch.save(torch.ones(200), saved)
        with open(path, "wb", buffering=0) as file:
            file.write(saved.getvalue()[:1000])
            time.sleep(3)  # a slow shared disk
            file.write(saved.getvalue()[1000:])
    dist.barrier()
    print(torch.load(path).shape)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
