# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""A DataLoader with workers delivers every sample, in order, for two epochs."""

import torch

if __name__ == "__main__":
    samples = torch.arange(64.0)
    loader = torch.utils.data.DataLoader(samples, batch_size=8, num_workers=2)
    for _ in range(2):
        assert torch.cat(list(loader)).equal(samples)
