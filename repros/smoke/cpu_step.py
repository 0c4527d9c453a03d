# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""A reshape, a matmul, a backward pass and an optimizer step give the exact answer."""

import torch

weight = torch.ones(64, 64, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.5)
inputs = torch.ones(256 * 64).reshape(256, 64)
loss = (inputs @ weight).sum()
loss.backward()
optimizer.step()
assert loss.item() == 256 * 64 * 64, loss
assert weight.eq(1 - 0.5 * 256).all(), weight
