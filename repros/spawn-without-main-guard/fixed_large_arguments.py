# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""The guard keeps the children, which import this file, from launching again."""

import torch.multiprocessing as mp


def train(rank, data):
    print("rank", rank, "got", len(data), "bytes")


if __name__ == "__main__":
    mp.spawn(train, args=(bytes(2 << 20),), nprocs=2)
