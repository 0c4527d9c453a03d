# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# needs = ["every-gpu"]
# ///
"""Pinned batches from a DataLoader's workers reach each GPU, and come back the same."""

import torch

if __name__ == "__main__":
    samples = torch.arange(64.0)
    loader = torch.utils.data.DataLoader(
        samples, batch_size=8, num_workers=2, pin_memory=True, persistent_workers=True
    )
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        print(device, flush=True)
        batches = [batch.to(device, non_blocking=True).cpu() for batch in loader]
        assert torch.cat(batches).equal(samples)
