"""The simulated CUDA runtime: built with the system's C compiler, cached, and preloaded."""

import glob
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import platformdirs

from pytest_torchcrash import files
from pytest_torchcrash.errors import TorchcrashError

DEVICE_NAME = "simulated GPU"

_SOURCE = Path(__file__).with_name("runtime.c")
_LIBRARY = "libcuda.so.1"
_FLAGS = ("-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{_LIBRARY}")


def compiler() -> list[str] | None:
    """The command of `$CC`, or else of the first C compiler on the path."""
    chosen = shlex.split(os.environ.get("CC", ""))
    candidates = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def variables(gpus: int = 1) -> dict[str, str]:
    """What to add to a command's environment so that it runs on the simulated runtime."""
    added = {
        "LD_PRELOAD": f"{build()} {os.environ.get('LD_PRELOAD', '')}".strip(),
        "TORCHCRASH_SIMULATED_GPUS": str(gpus),
    }
    if has_real_devices():
        # Hides them from libraries that go past us. Torch would count them through NVML, and asks
        # the runtime instead when the list names a MIG instance.
        added["CUDA_VISIBLE_DEVICES"] = "MIG-simulated"
    return added


def has_real_devices() -> bool:
    """Whether this machine or container has NVIDIA device files, usable or not."""
    return bool(glob.glob("/dev/nvidia[0-9]*"))


def build() -> Path:
    """The library's path, after compiling it if the cache does not have it."""
    recipe = _SOURCE.read_bytes() + repr((_FLAGS, platform.machine(), platform.libc_ver())).encode()
    cache = platformdirs.user_cache_path("pytest-torchcrash")
    library = cache / f"simulated-cuda-{hashlib.sha256(recipe).hexdigest()[:12]}" / _LIBRARY
    if set(str(library)) & {" ", ":"}:
        raise TorchcrashError(
            f"{cache}: LD_PRELOAD cannot name a path with a space or a colon."
            " Set XDG_CACHE_HOME to another folder."
        )
    if not library.exists():
        _compile(library)
    return library


def _compile(library: Path) -> None:
    if not (command := compiler()):
        sought = os.environ.get("CC") or "cc, gcc or clang"
        raise TorchcrashError(
            f"Simulating CUDA needs a C compiler, and {sought} was not found."
            " Install one or set CC."
        )
    # Built aside and renamed, so that runs in parallel never load half a library.
    with tempfile.TemporaryDirectory(dir=files.writable_folder(library.parent)) as aside:
        draft = Path(aside, _LIBRARY)
        done = subprocess.run(
            [*command, *_FLAGS, "-o", str(draft), str(_SOURCE)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode or not draft.exists():
            raise TorchcrashError(
                f"{command[0]} could not build the simulated CUDA runtime.\n{done.stderr}".strip()
            )
        draft.replace(library)
