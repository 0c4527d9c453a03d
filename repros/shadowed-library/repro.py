# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = ["compiler"]
# [[tool.torchcrash.expect]]
# outcome = "error"
# role = "main"
# output = "\\.so: undefined symbol"  # which one comes first depends on the build
# ///
"""A package loads its own, older libc10.so, and torch gets that one in place of its own."""

import ctypes
import subprocess
import tempfile

OLDER = "namespace c10 { int version() { return 1; } }"  # it lacks what was added since

with tempfile.TemporaryDirectory() as package:
    build = ["c++", "-shared", "-fPIC", "-Wl,-soname,libc10.so", "-xc++", "-"]
    subprocess.run([*build, "-o", f"{package}/libc10.so"], input=OLDER, text=True, check=True)
    ctypes.CDLL(f"{package}/libc10.so")  # the loader keeps one library of each name

import torch  # noqa: E402

assert torch.ones(3).sum() == 3
