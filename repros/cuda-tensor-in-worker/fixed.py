# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# ///
"""The dataset stays on the CPU, and the training process moves each batch."""

import torch

features = torch.ones(4, 2)
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(features), num_workers=1, multiprocessing_context="fork"
)
for (batch,) in loader:
    print(batch.cuda().shape)
