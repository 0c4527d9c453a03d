# /// script
# dependencies = ["torch>=2.1"]
# [tool.torchcrash]
# expect = [{ outcome = "crash", signal = "SIGBUS", role = "main" }]
# ///
"""Saving over a checkpoint that was loaded with mmap=True takes the data from under its tensors."""

import tempfile

import torch

with tempfile.TemporaryFile() as file:
    path = f"/proc/self/fd/{file.fileno()}"  # like "last.pt", but gone however the script ends
    torch.save({"weight": torch.ones(100_000), "step": 0}, path)

    checkpoint = torch.load(path, mmap=True, weights_only=True)
    checkpoint["step"] += 1
    torch.save(checkpoint, path)  # empties the file, and then reads the weight from it
