# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "distributed"
# expect = [{ outcome = "error", output = "Expected to have finished reduction" }]
# ///
"""A head that the loss leaves out never gets the gradient that DDP waits for."""

import os

import torch
import torch.distributed as dist


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.spare = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)

    def forward(self, batch):
        return self.main(batch)  # self.spare takes no part


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
net = Net()
model = torch.nn.parallel.DistributedDataParallel(net)
for _ in range(2):
    model(torch.ones(8, 4)).sum().backward()
dist.barrier()
dist.destroy_process_group()
