# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# expect = [{ outcome = "error", role = "main", output = "Too many open files|items of ancdata" }]
# ///
"""Each tensor that is kept from a worker keeps a file open, until no more can be opened."""

import resource

import torch
from torch.utils.data import DataLoader

_, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))  # usually 1024, which only takes longer

labels = []
for batch in DataLoader(range(80), num_workers=1, multiprocessing_context="fork"):
    labels.append(batch)  # its storage is a file in /dev/shm

print(torch.cat(labels).shape)
