# /// script
# dependencies = []
# [tool.torchcrash]
# ///
"""The lock is one that its holder may take again."""

import threading

guard = threading.RLock()
fused = {}


def kernels():
    with guard:
        return {"gemm64": 64}


def with_epilogue(name):
    with guard:
        if name not in fused:
            fused[name] = kernels()[name]
        return fused[name]


print(with_epilogue("gemm64"))
