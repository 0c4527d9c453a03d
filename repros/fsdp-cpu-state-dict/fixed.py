# /// script
# dependencies = ["torch>=2.6"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""A model that is on the CPU already needs no offloading."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed import fsdp


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    cpu = torch.device("cpu")
    model = fsdp.FullyShardedDataParallel(
        torch.nn.Linear(64, 64), device_id=cpu, use_orig_params=True
    )
    config = fsdp.FullStateDictConfig(offload_to_cpu=False, rank0_only=True)
    with model.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, config):
        model.state_dict()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=2, start_method="fork")
