import importlib.util
import signal
from pathlib import Path

import pytest

# pytest loads this file for `--torchcrash` too, which needs only the extra `suite`.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.load_profile("seeded")

# In the background or under nohup these are ignored, and the programs that we signal would inherit
# that. A handler is not inherited.
for _number, _handler in (
    (signal.SIGINT, signal.default_int_handler),
    (signal.SIGHUP, lambda *_: None),
):
    if signal.getsignal(_number) is signal.SIG_IGN:
        signal.signal(_number, _handler)


@pytest.fixture(scope="session")
def cuda_build():
    (folder,) = importlib.util.find_spec("torch").submodule_search_locations
    if not Path(folder, "lib", "libtorch_cuda.so").exists():
        pytest.skip("needs a CUDA build of torch")
