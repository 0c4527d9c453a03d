# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# ///
"""After a collection in the parent, the worker inherits no process group to destroy."""

import gc
import os
import resource
import sys

import torch
import torch.distributed as dist

# Threads take their stacks' size from the limit at start-up. With 64 MiB, this is a SIGSEGV.
soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
if soft != 8 << 20:
    resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, hard))
    os.execv(sys.executable, [sys.executable, *sys.argv])


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        gc.collect()  # stands in for an automatic collection
        return index


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
gc.disable()  # only to make the timing certain
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
cycle = [dist.new_group()]  # as held by a DDP model that is no longer used
dist.destroy_process_group()
cycle.append(cycle)
del cycle
gc.collect()

list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
