# /// script
# dependencies = ["torch>=2.1"]
# [tool.torchcrash]
# ///
"""The checkpoint is read into memory, so its file may be written again."""

import tempfile

import torch

with tempfile.TemporaryFile() as file:
    path = f"/proc/self/fd/{file.fileno()}"  # like "last.pt", but gone however the script ends
    torch.save({"weight": torch.ones(100_000), "step": 0}, path)

    checkpoint = torch.load(path, weights_only=True)
    checkpoint["step"] += 1
    torch.save(checkpoint, path)
