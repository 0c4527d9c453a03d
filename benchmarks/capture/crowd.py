"""As many idle processes as the argument says, each with torch loaded."""

import os
import sys

import torch

torch.ones(8).sum()
for _ in range(int(sys.argv[1]) - 1):
    if not os.fork():
        break
else:
    print("ready", flush=True)
sys.stdin.read()
os._exit(0)
