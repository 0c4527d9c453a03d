import sys

import pytest

from pytest_torchcrash import simcuda
from pytest_torchcrash.errors import TorchcrashError

from support import call, needs_compiler


@needs_compiler
def test_real_torch_copies_to_it_and_loses_it_in_a_fork(cuda_build):
    source = """if True:
        import os, torch
        tensor = torch.arange(3).to("cuda:1")
        print(torch.cuda.device_count(), torch.cuda.get_device_name(), tensor.tolist(), flush=True)
        if not os.fork():
            tensor.cpu()
        os.wait()
    """
    done = call(sys.executable, "-c", source, variables=simcuda.variables(gpus=2))
    assert done.stdout == "2 simulated GPU [0, 1, 2]\n"
    assert "initialization error" in done.stderr


@needs_compiler
def test_it_is_built_once_and_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as without:
        without.setenv("CC", "no-such-cc")
        with pytest.raises(TorchcrashError, match="needs a C compiler, and no-such-cc was not"):
            simcuda.build()
    library = simcuda.build()
    monkeypatch.setenv("CC", "no-such-cc")
    assert simcuda.build() == library
    assert library.read_bytes().startswith(b"\x7fELF")
