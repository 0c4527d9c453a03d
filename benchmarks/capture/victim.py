"""Loads torch, prints the time, and crashes: at once, or 130,000 frames deep in a given library."""

import ctypes
import resource
import sys
import time

import torch

resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
torch.ones(8).sum()
crash = ctypes.CDLL(sys.argv[1]).descend if sys.argv[1:] else ctypes.CDLL(None).strlen
print("CRASHING", time.monotonic(), file=sys.stderr, flush=True)
crash(None)
