# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# [[tool.torchcrash.expect]]
# outcome = "error"
# role = "worker"
# output = "CUDA error: initialization error"
# ///
"""A forked DataLoader worker cannot use the CUDA tensor that it inherits."""

import torch

features = torch.ones(4, 2).cuda()  # on the GPU before the workers fork
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(features), num_workers=1, multiprocessing_context="fork"
)
for (batch,) in loader:
    print(batch.cuda().shape)
