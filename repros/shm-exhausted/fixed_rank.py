# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = ["mount-namespace", "distributed"]
# nproc = 1
# ///
"""/dev/shm has room for the whole buffer, as with `docker run --shm-size`."""

import mmap
import os
import sys
import tempfile

if "SMALL_SHM" not in os.environ:  # start again with a /dev/shm of our own, as in a container
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && SMALL_SHM=1 exec "$@"'
    os.execvp("unshare", ["unshare", "-Urm", "sh", "-c", mount, "sh", sys.executable, __file__])

import torch

with tempfile.TemporaryFile(dir="/dev/shm") as file:
    file.truncate(16 << 20)  # succeeds, for no page is taken yet
    cache = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    cache.fill_(1)
