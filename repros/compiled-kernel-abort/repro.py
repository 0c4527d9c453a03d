# /// script
# dependencies = ["torch>=2.4", "setuptools"]
# [tool.torchcrash]
# needs = ["compiler"]
# [[tool.torchcrash.expect]]
# outcome = "crash"
# signal = "SIGABRT"
# role = "main"
# output = "terminate called"
# ///
"""An index out of range, which raises IndexError in eager mode, aborts a compiled kernel."""

import os

# Only to compile sooner: no pool of compilers, and no trial of each vector instruction set.
os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", ATEN_CPU_CAPABILITY="default")

import torch
from torch._inductor import config

config.cpp.vec_isa_ok = False
torch.set_num_threads(2)  # with one thread there is no OpenMP region, and the error is raised
PADDING = 100
table = torch.ones(100, 64)  # no row for PADDING
tokens = torch.zeros(4096, dtype=torch.long)
tokens[-1] = PADDING


@torch.compile
def embed(tokens):
    return table[tokens] * 2


embed(tokens)  # the bounds check throws, and no exception may leave an OpenMP region
