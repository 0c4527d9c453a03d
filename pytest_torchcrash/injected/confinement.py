"""How a process gives up its rights, for itself and for all that it starts. Each raises OSError."""

from __future__ import annotations

import ctypes
import os
import struct
from typing import Any

_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4  # or some kernels slow the job down, with defences against Spectre
_INSTRUCTION_BYTES = 8
_LANDLOCK_RESTRICT_SELF = 446

_libc = ctypes.CDLL(None, use_errno=True)


def system_call(number: int, *arguments: Any) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _libc.syscall(ctypes.c_long(number), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def install_filter(program: bytes) -> None:
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(code))
    system_call(_SECCOMP[os.uname().machine], _SET_MODE_FILTER, _FLAG_SPEC_ALLOW, header)


def enforce(ruleset: int) -> None:
    """Landlock's. Call it once the filter is installed."""
    system_call(_LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
