# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# [[tool.torchcrash.expect]]
# outcome = "error"
# role = "rank"
# output = "finished its bootstrapping phase"
# ///
"""Each process that mp.spawn starts imports this file, and so calls mp.spawn again."""

import torch.multiprocessing as mp


def train(rank):
    print("rank", rank, "trained")


mp.spawn(train, nprocs=2)  # also runs on import
