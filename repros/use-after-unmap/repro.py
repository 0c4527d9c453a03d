# /// script
# dependencies = ["numpy"]
# [tool.torchcrash]
# expect = [{ outcome = "crash", signal = "SIGSEGV", role = "main" }]
# ///
"""An array outlives the mapping that holds its data."""

import mmap
import tempfile

import numpy as np


def load(file):
    with mmap.mmap(file.fileno(), 0) as view:
        return np.ndarray(1 << 20, np.float32, buffer=view)  # a view, and `with` closes its memory


with tempfile.TemporaryFile() as file:
    file.truncate(4 << 20)
    rewards = load(file)
print(rewards.sum())
