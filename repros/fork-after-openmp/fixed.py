# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""A spawned rank starts with an OpenMP runtime of its own."""

import os
import threading
import time

os.environ["OMP_STACKSIZE"] = "8M"  # the usual default

import torch


def train(rank):
    helper = threading.Thread()  # any thread that ends, such as a DataLoader's
    helper.start()
    helper.join()
    time.sleep(0.5)
    torch.ones(4_000_000).exp()


if __name__ == "__main__":
    torch.set_num_threads(32)  # as on a large machine
    torch.ones(4_000_000).exp()  # any parallel op, such as preparing data in a notebook
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="spawn")
