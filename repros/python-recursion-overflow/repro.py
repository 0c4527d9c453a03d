# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# expect = [
#   { when = { python = "<3.12" }, outcome = "crash", signal = "SIGSEGV", frame = "_save" },
#   { outcome = ["crash", "error"] },
# ]
# ///
"""Saving a long chain of objects, with the recursion limit raised, overflows the stack."""

import io
import resource
import sys

import torch

_, hard = resource.getrlimit(resource.RLIMIT_STACK)
resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, hard))  # the usual default
sys.setrecursionlimit(1_000_000)

steps = [{"value": 0, "previous": None}]
for value in range(100_000):
    steps.append({"value": value, "previous": steps[-1]})
torch.save(steps[-1], io.BytesIO())  # pickle recurses once for each step
