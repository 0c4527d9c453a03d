# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""The guard keeps the children, which import this file, from launching again."""

import torch.multiprocessing as mp


def train(rank):
    print("rank", rank, "trained")


if __name__ == "__main__":
    mp.spawn(train, nprocs=2)
