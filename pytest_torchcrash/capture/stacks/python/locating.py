"""Finding the interpreter in a process, and which version it is."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from pytest_torchcrash import debug
from pytest_torchcrash.capture.stacks.image import ProcessImage
from pytest_torchcrash.capture.stacks.native.cursor import FormatError
from pytest_torchcrash.capture.stacks.native.loaded import LoadedElf
from pytest_torchcrash.capture.stacks.python import dicts, layout
from pytest_torchcrash.capture.stacks.python.layout import Layout
from pytest_torchcrash.capture.stacks.python.objects import Objects

# Before 3.11 no variable has the version. Each of these functions was new in its release.
_NEW_FUNCTIONS = {10: "Py_NewRef", 9: "PyFrame_GetBack", 8: "PyCode_NewWithPosOnlyArgs"}
_NEAR = 512  # bytes
_FREE_THREADED_FLAG = 16  # in _Py_DebugOffsets, with which _PyRuntime begins from 3.13 on


class Runtime(NamedTuple):
    address: int
    layout: Layout


def find(image: ProcessImage) -> Runtime | None:
    """It is in the program itself, or in libpython. None if the process runs no Python."""
    files = [each for each in image.regions if each.offset == 0 and each.path.startswith("/")]
    libraries = [each for each in files if "python" in os.path.basename(each.path)]
    libraries.sort(key=lambda each: "/libpython" not in each.path)  # extensions have "cpython"
    for region in dict.fromkeys(files[:1] + libraries):
        with debug.ignoring(FormatError):
            if runtime := _runtime_in(LoadedElf(image, region), image):
                return runtime
    # An upgrade may have moved libpython to any name, as NFS does with a deleted file.
    for region in image.regions:
        if "x" in region.permissions and region.path.startswith("/"):
            with debug.ignoring(OSError):
                loaded = LoadedElf.containing(image, region)
                if loaded and (runtime := _runtime_in(loaded, image)):
                    return runtime
    return None


def _runtime_in(loaded: LoadedElf, image: ProcessImage) -> Runtime | None:
    image.pause()
    if not (address := loaded.exported("_PyRuntime")):
        return None
    minor = _minor_version(loaded, image)
    free_threaded = minor >= 13 and bool(image.memory.word(address + _FREE_THREADED_FLAG))
    published = image.memory.read(address, layout.PUBLISHED_SIZE) if minor >= 13 else b""
    known = layout.of(minor, free_threaded, published)
    with debug.ignoring(OSError, ValueError):
        known = _with_sys(Objects(image.memory, known), address)
    return Runtime(address, known)


def _with_sys(objects: Objects, runtime: int) -> Layout:
    """An interpreter publishes where its modules are, and has the names of `sys` just before."""
    known, word = objects.layout, objects.memory.word
    interpreter = word(runtime + known.runtime_interpreters)
    if not (interpreter and known.interpreter_modules):
        return known
    modules = word(interpreter + known.interpreter_modules)
    if not (module := dicts.item(objects, modules, "sys")):
        return known
    names = word(module + known.object_size)
    for offset in range(known.interpreter_modules, known.interpreter_modules - _NEAR, -8):
        if word(interpreter + offset) == names:
            return replace(known, interpreter_sys=offset)
    return known


def doubts(objects: Objects, interpreter: int, states: Iterable[int]) -> list[str]:
    """Check the offsets that no interpreter publishes, against what must be there."""
    lost = []
    if not _has_sys(objects, interpreter):
        lost.append("the script's variables, a notebook's cells and its rank")
    if not all(_has_exceptions(objects, state) for state in states):
        lost.append("the exceptions in flight")
    build = f"This build of Python 3.{objects.layout.minor} is not laid out as we expect"
    return [f"{build}, so {each} could not be read." for each in lost]


def _has_sys(objects: Objects, interpreter: int) -> bool:
    with debug.ignoring(OSError, ValueError):
        names = objects.memory.word(interpreter + objects.layout.interpreter_sys)
        return bool(dicts.item(objects, names, "modules"))
    return False


def _has_exceptions(objects: Objects, state: int) -> bool:
    """A thread's list of them ends inside its own state."""
    with debug.ignoring(OSError):
        first = objects.memory.word(state + objects.layout.thread_exc_info)
        items = objects.follow(first, objects.layout.exc_info_previous).addresses
        return bool(items) and state < items[-1] < state + _NEAR
    return False


def _minor_version(loaded: LoadedElf, image: ProcessImage) -> int:
    if version := loaded.exported("Py_Version"):
        return image.memory.word(version) >> 16 & 0xFF
    return next((minor for minor, name in _NEW_FUNCTIONS.items() if loaded.exported(name)), 7)
