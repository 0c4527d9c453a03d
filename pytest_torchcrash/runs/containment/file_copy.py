"""Copying a file of any size as cheaply as its file system allows, and never filling the disk."""

import errno
import fcntl
import os
import shutil

from pytest_torchcrash import debug

_FICLONE = 0x40049409
_BLOCK_BYTES = 512
_SHARE_OF_FREE = 0.5


def make(source: str, path: str, keep_content: bool) -> None:
    """With the owner, mode, times and holes of `source`. Raises OSError."""
    status = os.stat(source)
    with open(path, "xb", buffering=0) as new:
        if keep_content:
            with open(source, "rb", buffering=0) as old:
                _copy_content(old.fileno(), new.fileno(), status, os.path.dirname(path))
    with debug.ignoring(OSError):  # only root can give a file away
        os.chown(path, status.st_uid, status.st_gid)
    shutil.copystat(source, path)


def _copy_content(old: int, new: int, status: os.stat_result, folder: str) -> None:
    with debug.ignoring(OSError):
        fcntl.ioctl(new, _FICLONE, old)
        return
    if status.st_blocks * _BLOCK_BYTES > _SHARE_OF_FREE * shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, "the folder for temporary files has no room for it")
    end = 0
    while (start := _next_data(old, end)) is not None:
        end = os.lseek(old, start, os.SEEK_HOLE)
        os.lseek(new, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(new, old, start, end - start)):
            start += sent
    os.ftruncate(new, status.st_size)


def _next_data(file: int, position: int) -> int | None:
    try:
        return os.lseek(file, position, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None
