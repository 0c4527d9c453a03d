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
_SCOPE_SIGNAL = 1 << 1
_FOLDERS_OF_FILES = ("shm", "mqueue", "hugepages")


def rulesets(folders: Iterable[str], is_altered: bool) -> list[int]:
    """One that allows changes in `folders` and writes to devices, if this kernel has Landlock.

    Code that `is_altered` may also signal only its own processes.
    """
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
    scopes = _SCOPE_SIGNAL if is_altered and version >= 6 else 0
    attributes = struct.pack("3Q", changes, 0, scopes)  # an older kernel accepts the zeros
    ruleset = system_call(_CREATE_RULESET, attributes, len(attributes), 0)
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
