# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = "mount-namespace"
# ///
"""/dev/shm has room for the samples that are on their way, as with `docker run --shm-size`."""

import os
import sys

if "SMALL_SHM" not in os.environ:  # start again with a /dev/shm of our own, as in a container
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && SMALL_SHM=1 exec "$@"'
    os.execvp("unshare", ["unshare", "-Urm", "sh", "-c", mount, "sh", sys.executable, __file__])

import torch
from torch.utils.data import DataLoader

clips = [torch.ones(16, 3, 256, 256)]  # 12 MiB
for clip in DataLoader(clips, batch_size=None, num_workers=1, multiprocessing_context="fork"):
    print(clip.shape)
