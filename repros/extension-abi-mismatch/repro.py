# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# needs = ["compiler"]
# [[tool.torchcrash.expect]]
# outcome = "error"
# role = "main"
# output = "undefined symbol: _ZN3c10"
# ///
"""An extension that was built for a torch with the other C++ ABI does not load."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SOURCE = """
#include <c10/util/Exception.h>
void check_rank(int dims) { TORCH_CHECK(dims == 2, "expected a matrix, not ", dims, " dims"); }
"""

home = Path(torch.__file__).parent
abi = not torch.compiled_with_cxx11_abi()  # as for a wheel from the other side of torch 2.7
flags = ["-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={abi:d}", f"-L{home}/lib"]
flags += [f"-I{home}/include", f"-I{sys.prefix}/include"]  # a wheel's headers, and conda's
with tempfile.TemporaryDirectory() as folder:
    build = ["c++", "-shared", "-fPIC", *flags, "-xc++", "-", "-lc10", "-o", f"{folder}/ops.so"]
    subprocess.run(build, input=SOURCE, text=True, check=True)
    torch.ops.load_library(f"{folder}/ops.so")
