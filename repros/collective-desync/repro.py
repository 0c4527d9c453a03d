# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# [[tool.torchcrash.expect]]
# outcome = "hang"
# role = "rank"
# frame = "c10d::"
# ///
"""One rank has a batch more, and waits in backward while the other waits in a barrier."""

import os
import tempfile

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    batches = torch.ones(5, 8, 4)[rank::2]  # three for rank 0, two for rank 1
    for batch in batches:
        model(batch).sum().backward()  # each backward is an all_reduce
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
