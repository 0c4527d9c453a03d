"""A second barrier: Landlock denies every write that the guard did not lead into its folders."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator

from pytest_torchcrash import debug
from pytest_torchcrash.injected.confinement import system_call

_CREATE_RULESET, _ADD_RULE = 444, 445
_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = 0x1FF0  # from LANDLOCK_ACCESS_FS_REMOVE_DIR to MAKE_SYM
_FOLDERS_OF_FILES = ("shm", "mqueue", "hugepages")


def rulesets(folders: Iterable[str]) -> list[int]:
    """One that allows changes in `folders` and writes to devices, if this kernel has Landlock."""
    try:
        version = system_call(_CREATE_RULESET, None, 0, _VERSION)
    except OSError as error:
        debug.ignored(error)
        return []
    changes = _WRITE_FILE | _MAKE_AND_REMOVE
    if version >= 2:
        changes |= _REFER
    if version >= 3:
        changes |= _TRUNCATE
    ruleset = system_call(_CREATE_RULESET, struct.pack("Q", changes), 8, 0)
    for folder in folders:
        with debug.ignoring(FileNotFoundError):  # it was for another run, which has ended
            _allow(ruleset, folder, changes)
    for path in ("/proc", *_devices()):
        _allow(ruleset, path, changes & (_WRITE_FILE | _TRUNCATE))
    return [ruleset]


def _devices() -> Iterator[str]:
    for entry in os.scandir("/dev"):
        with debug.ignoring(FileNotFoundError):
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISCHR(mode) or (stat.S_ISDIR(mode) and entry.name not in _FOLDERS_OF_FILES):
                yield entry.path


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        system_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
