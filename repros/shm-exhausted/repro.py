# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "mount-namespace"
# expect = [
#   { when = { torch = "<2.7" }, outcome = "crash", signal = "SIGBUS", role = "worker" },
#   { when = { torch = "<2.10" }, outcome = ["crash", "hang"], signal = "SIGBUS" },
#   { outcome = "hang", role = "main", output = "unable to allocate shared memory" },
# ]
# ///
"""A worker's sample does not fit into /dev/shm, through which it must reach the main process."""

import os
import sys

if "SMALL_SHM" not in os.environ:  # start again with a /dev/shm of our own, as in a container
    mount = 'mount -t tmpfs -o size=8m tmpfs /dev/shm && SMALL_SHM=1 exec "$@"'
    os.execvp("unshare", ["unshare", "-Urm", "sh", "-c", mount, "sh", sys.executable, __file__])

import torch
from torch.utils.data import DataLoader

clips = [torch.ones(16, 3, 256, 256)]  # 12 MiB
for clip in DataLoader(clips, batch_size=None, num_workers=1, multiprocessing_context="fork"):
    print(clip.shape)
