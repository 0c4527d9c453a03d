# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# needs = ["kernels"]
# [[tool.torchcrash.expect]]
# outcome = ["error", "crash"]
# role = "main"
# output = "an illegal memory access was encountered"
# unconfirmed = true
# ///
"""A CUDA graph goes on reading the address of an input that has been freed."""

import torch

batch = torch.ones(16 << 20, device="cuda")  # large enough for an allocation of its own
batch * 2  # loads the kernel before the capture
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = batch * 2

batch = torch.zeros_like(batch)  # frees the tensor whose address the graph holds
torch.cuda.empty_cache()  # until this, the graph would only read stale values
graph.replay()
torch.cuda.synchronize()
