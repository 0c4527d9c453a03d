"""Runs a command on which some system calls are forbidden: restricted.py NAME,NAME COMMAND...

`namespaces` is what Docker's default profile forbids.
"""

import errno
import os
import platform
import struct
import sys

from pytest_torchcrash.injected import confinement

IS_ARM = platform.machine() == "aarch64"
UNSHARE, MOUNT, SETNS, CLONE = (97, 40, 268, 220) if IS_ARM else (272, 165, 308, 56)
CLONE3, NEW_NAMESPACES = 435, 0x7E020000
FORBIDDEN = {
    "namespaces": {
        UNSHARE: errno.EPERM,
        MOUNT: errno.EPERM,
        SETNS: errno.EPERM,
        CLONE3: errno.ENOSYS,
    },
    "landlock": dict.fromkeys((444, 445, 446), errno.ENOSYS),
    "seccomp": {277 if IS_ARM else 317: errno.EPERM},
    "ptrace": {117 if IS_ARM else 101: errno.EPERM},
}
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ERROR, ALLOW = 0x50000, 0x7FFF0000

names = sys.argv[1].split(",")
program = [(LOAD, 0, 0, 0)]
for name in names:
    for number, code in FORBIDDEN[name].items():
        program += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, ERROR | code)]
if "namespaces" in names:
    program += [(IF_EQUAL, 0, 3, CLONE), (LOAD, 0, 0, 16), (IF_ANY_BIT, 0, 1, NEW_NAMESPACES)]
    program += [(RETURN, 0, 0, ERROR | errno.EPERM)]
program += [(RETURN, 0, 0, ALLOW)]
confinement.install_filter(b"".join(struct.pack("HBBI", *each) for each in program))
os.execvp(sys.argv[2], sys.argv[2:])
