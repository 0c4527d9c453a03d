# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# ///
"""The dataset stays on the CPU, and the training process moves each batch."""

import torch

if __name__ == "__main__":
    features = torch.ones(4, 2)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(features),
        batch_size=None,
        num_workers=1,
        multiprocessing_context="spawn",
    )
    for (sample,) in loader:
        print(sample.cuda().shape)
