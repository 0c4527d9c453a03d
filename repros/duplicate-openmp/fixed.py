# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# ///
"""The package's OpenMP runtime is a link to torch's, so the process loads only one."""

import ctypes
import os
import re
import tempfile
from pathlib import Path

import torch


def work(package):
    torch.set_num_threads(2)
    torch.ones(1_000_000).exp()  # starts torch's runtime
    runtime = re.search(r"/.*/lib[gi]?omp\d?[-.].*", Path("/proc/self/maps").read_text())[0]
    os.symlink(runtime, f"{package}/libomp.so")
    ctypes.CDLL(f"{package}/libomp.so").omp_get_max_threads()


if __name__ == "__main__":
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    with tempfile.TemporaryDirectory() as package:
        child = torch.multiprocessing.get_context("fork").Process(target=work, args=(package,))
        child.start()  # only so that someone is left to remove the runtime's file
        child.join()
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{child.pid}_{os.getuid()}").unlink(missing_ok=True)
    assert child.exitcode == 0
