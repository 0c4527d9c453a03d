# /// script
# dependencies = []
# [tool.torchcrash]
# expect = [{ outcome = "hang", role = "main", frame = "kernels" }]
# ///
"""On a cache miss, a function that holds the lock calls another that takes it."""

import threading

guard = threading.Lock()
fused = {}


def kernels():
    with guard:  # `with_epilogue` holds it
        return {"gemm64": 64}


def with_epilogue(name):
    with guard:
        if name not in fused:
            fused[name] = kernels()[name]
        return fused[name]


print(with_epilogue("gemm64"))
