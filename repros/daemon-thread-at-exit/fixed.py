# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""The thread is stopped and joined before Python exits."""

import threading

import torch

started = threading.Event()
stop = threading.Event()


def evaluate():
    weight = torch.ones(800, 800)
    while not stop.is_set():
        torch.mm(weight, weight)  # lets go of the GIL, and takes it back in a C++ destructor
        started.set()


torch.set_num_threads(1)
thread = threading.Thread(target=evaluate, daemon=True)
thread.start()
started.wait()
print("training is done", flush=True)
stop.set()
thread.join()
