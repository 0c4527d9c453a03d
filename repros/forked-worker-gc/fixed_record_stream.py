# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# ///
"""Objects that were frozen before the fork are never collected in the worker."""

import gc

import torch


class Sample:
    def __reduce__(self):  # runs in the worker's thread that pickles batches
        gc.collect()  # stands in for an automatic collection
        return Sample, ()


gc.disable()  # only to make the timing certain
cycle = [torch.ones(8).cuda()]
cycle[0].record_stream(torch.cuda.Stream())  # as gloo's all_reduce does: freeing now calls CUDA
cycle.append(cycle)
del cycle
gc.freeze()

loader = torch.utils.data.DataLoader(
    [Sample()], batch_size=None, num_workers=1, multiprocessing_context="fork"
)
list(loader)
