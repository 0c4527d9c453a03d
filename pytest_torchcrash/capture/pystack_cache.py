"""Keeping large mappings out of pystack's cache.

To read one word, pystack copies the whole mapping around it into a cache of 50 MB. With torch
loaded, Python's objects lie in mappings that do not fit in there together, so they evict each other
at every name, and one stack holds the job up for seconds. There is no setting for it. But where
such a copy fails, pystack reads only what it needs from then on. So we make it fail.
"""

import ctypes
import errno
import mmap
import os
import struct

from pytest_torchcrash.capture import procfs

_PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}.get(os.uname().machine)
_LARGEST_CACHED = 1 << 20

_libc = ctypes.CDLL(None)
_Syscall = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 7, use_errno=True)
_syscall = _Syscall(("syscall", _libc))
_Iovec = ctypes.c_size_t * 2


def _is_large_mapping(start: int, length: int) -> bool:
    """The contents of an object follow its header, so they do not fill whole pages."""
    return length > _LARGEST_CACHED and start % mmap.PAGESIZE == length % mmap.PAGESIZE == 0


def _filter(number: int, *arguments: int) -> int:
    if number == _PROCESS_VM_READV and _is_large_mapping(*_Iovec.from_address(arguments[3])):
        ctypes.set_errno(errno.EFAULT)
        return -1
    return int(_syscall(number, *arguments))


_filtered = _Syscall(_filter)


def restrict(library: str) -> None:
    """Send the library's calls of syscall(2) through the filter, by its offset table.

    A build that has no such entry, or keeps it from us, is only slower.
    """
    real, ours = (
        struct.pack("P", ctypes.cast(function, ctypes.c_void_p).value)
        for function in (_syscall, _filtered)
    )
    library = os.path.realpath(library)
    for start, end, permissions, _, path in procfs.regions(os.getpid()):
        if path != library or not permissions.startswith(("r--", "rw-")):
            continue
        if (offset := ctypes.string_at(start, end - start).find(real)) < 0:
            continue
        span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if _libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
            ctypes.memmove(start + offset, ours, len(ours))
            if "w" not in permissions:
                _libc.mprotect(*span, mmap.PROT_READ)
