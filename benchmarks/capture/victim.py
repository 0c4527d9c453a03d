"""Prints the time and crashes: in a torch kernel, or 130,000 frames deep in a given library.

With WAIT set, it waits at the fault for a debugger to attach.
"""

import ctypes
import os
import resource
import signal
import sys
import time

import torch

resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
torch.ones(8).sum()
if os.environ.get("WAIT"):
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGSEGV, libc.pause)
unmapped = torch.frombuffer((ctypes.c_char * 64).from_address(4096), dtype=torch.float32)
crash = ctypes.CDLL(sys.argv[1]).descend if sys.argv[1:] else unmapped.sum
print("CRASHING", time.monotonic(), file=sys.stderr, flush=True)
crash()
