# /// script
# dependencies = ["numpy", "torch"]
# [tool.torchcrash]
# expect = [{ outcome = "crash", signal = "SIGSEGV", role = "worker", frame = "__getitem__" }]
# ///
"""An in-place operation writes to a tensor that shares a read-only array's memory."""

import tempfile

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self, file):
        self.pixels = np.memmap(file, np.float32, mode="r", shape=(2, 32, 32))

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.pixels[index])  # only warns that it is not writable
        return image.div_(255)


with tempfile.TemporaryFile() as file:
    file.truncate(2 * 32 * 32 * 4)
    for batch in DataLoader(Images(file), num_workers=1, multiprocessing_context="fork"):
        print(batch.shape)
