# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""Stacking the pieces makes a wide graph, which is freed without recursion."""

import resource

import torch

_, hard = resource.getrlimit(resource.RLIMIT_STACK)
resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, hard))  # the usual default

weight = torch.ones(2, 2, requires_grad=True)
out = torch.stack([weight[0][1] for _ in range(150_000)])  # one node with many inputs

del out
