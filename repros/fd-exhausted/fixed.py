# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""A copy is kept, so each batch gives its file back."""

import resource

import torch
from torch.utils.data import DataLoader

_, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))  # usually 1024, which only takes longer

labels = []
for batch in DataLoader(range(80), num_workers=1, multiprocessing_context="fork"):
    labels.append(batch.clone())

print(torch.cat(labels).shape)
