# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# needs = ["kernels"]
# [[tool.torchcrash.expect]]
# outcome = "pass"
# unconfirmed = true
# ///
"""New data is copied into the input that the graph captured."""

import torch

batch = torch.ones(16 << 20, device="cuda")  # large enough for an allocation of its own
batch * 2  # loads the kernel before the capture
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = batch * 2

batch.copy_(torch.zeros_like(batch))
torch.cuda.empty_cache()
graph.replay()
torch.cuda.synchronize()
