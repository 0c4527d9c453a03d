# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# [[tool.torchcrash.expect]]
# when = { python = "<=3.13.7" }
# outcome = "hang"
# role = "rank"
# output = "finished its bootstrapping phase"
# [[tool.torchcrash.expect]]  # python/cpython#118981 made it a broken pipe during 3.13 and 3.14
# outcome = ["error", "hang"]
# role = "rank"
# output = "finished its bootstrapping phase"
# ///
"""With no main guard and large arguments, the parent blocks writing them to a dead child."""

import torch.multiprocessing as mp


def train(rank, data):
    print("rank", rank, "got", len(data), "bytes")


mp.spawn(train, args=(bytes(2 << 20),), nprocs=2)  # more than a pipe holds
