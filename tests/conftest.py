import importlib.util
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cuda_build():
    (folder,) = importlib.util.find_spec("torch").submodule_search_locations
    if not Path(folder, "lib", "libtorch_cuda.so").exists():
        pytest.skip("needs a CUDA build of torch")
