# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""A forked rank that keeps to one thread never enters OpenMP."""

import os

os.environ["OMP_WAIT_POLICY"] = "passive"  # wait asleep, whatever the machine's setting

import torch


def train(rank):
    torch.set_num_threads(1)
    torch.ones(4_000_000).exp()


if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(4_000_000).exp()  # any parallel op starts the threads
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
