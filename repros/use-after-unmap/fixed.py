# /// script
# dependencies = ["numpy"]
# [tool.torchcrash]
# ///
"""The array is copied while the mapping is open."""

import mmap
import tempfile

import numpy as np


def load(file):
    with mmap.mmap(file.fileno(), 0) as view:
        return np.ndarray(1 << 20, np.float32, buffer=view).copy()


with tempfile.TemporaryFile() as file:
    file.truncate(4 << 20)
    rewards = load(file)
print(rewards.sum())
