"""The system calls that name a file or an address, and the seccomp filter that stops them."""

import enum
import errno
import platform
import struct
from typing import NamedTuple


class Action(enum.Enum):
    LOOK = enum.auto()  # uses a path, and changes nothing
    EXECUTE = enum.auto()
    STAT = enum.auto()
    READ_LINK = enum.auto()
    OPEN = enum.auto()
    CREATE = enum.auto()
    TRUNCATE = enum.auto()
    SET_ATTRIBUTE = enum.auto()  # the mode, owner, times, extended attributes or flags
    REMOVE = enum.auto()
    RENAME = enum.auto()
    LINK = enum.auto()
    LIST = enum.auto()
    GET_FOLDER = enum.auto()
    BIND = enum.auto()
    CONNECT = enum.auto()
    SEND_TO = enum.auto()
    SEND_MESSAGE = enum.auto()
    REFUSE = enum.auto()


class GuardedCall(NamedTuple):
    """`arguments` names the first few, as in the manual. `implied` are flags that it has none for.

    `fd` and `path` name one file, and `fd2` and `path2` another.
    """

    name: str
    x86_64: int
    aarch64: int | None
    action: Action
    arguments: str = ""
    implied: int = 0


AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_CREAT = 0o1101  # O_WRONLY | O_CREAT | O_TRUNC

_CALLS = (
    GuardedCall("openat", 257, 56, Action.OPEN, "fd path flags"),
    GuardedCall("open", 2, None, Action.OPEN, "path flags"),
    GuardedCall("creat", 85, None, Action.OPEN, "path", _CREAT),
    GuardedCall("newfstatat", 262, 79, Action.STAT, "fd path buffer flags"),
    GuardedCall("stat", 4, None, Action.STAT, "path buffer"),
    GuardedCall("lstat", 6, None, Action.STAT, "path buffer", AT_SYMLINK_NOFOLLOW),
    GuardedCall("statx", 332, 291, Action.LOOK, "fd path flags"),
    GuardedCall("statfs", 137, 43, Action.LOOK, "path"),
    GuardedCall("access", 21, None, Action.LOOK, "path"),
    GuardedCall("faccessat", 269, 48, Action.LOOK, "fd path"),
    GuardedCall("faccessat2", 439, 439, Action.LOOK, "fd path mode flags"),
    GuardedCall("chdir", 80, 49, Action.LOOK, "path"),
    GuardedCall("execve", 59, 221, Action.EXECUTE, "path"),
    GuardedCall("execveat", 322, 281, Action.EXECUTE, "fd path argv envp flags"),
    GuardedCall("getxattr", 191, 8, Action.LOOK, "path"),
    GuardedCall("lgetxattr", 192, 9, Action.LOOK, "path", AT_SYMLINK_NOFOLLOW),
    GuardedCall("listxattr", 194, 11, Action.LOOK, "path"),
    GuardedCall("llistxattr", 195, 12, Action.LOOK, "path", AT_SYMLINK_NOFOLLOW),
    GuardedCall("inotify_add_watch", 254, 27, Action.LOOK, "watcher path"),
    GuardedCall("readlink", 89, None, Action.READ_LINK, "path buffer size"),
    GuardedCall("readlinkat", 267, 78, Action.READ_LINK, "fd path buffer size"),
    GuardedCall("getdents64", 217, 61, Action.LIST, "fd buffer size"),
    GuardedCall("getcwd", 79, 17, Action.GET_FOLDER, "buffer size"),
    GuardedCall("mkdir", 83, None, Action.CREATE, "path"),
    GuardedCall("mkdirat", 258, 34, Action.CREATE, "fd path"),
    GuardedCall("mknod", 133, None, Action.CREATE, "path"),
    GuardedCall("mknodat", 259, 33, Action.CREATE, "fd path"),
    GuardedCall("symlink", 88, None, Action.CREATE, "target path"),
    GuardedCall("symlinkat", 266, 36, Action.CREATE, "target fd path"),
    GuardedCall("truncate", 76, 45, Action.TRUNCATE, "path length"),
    GuardedCall("unlink", 87, None, Action.REMOVE, "path"),
    GuardedCall("rmdir", 84, None, Action.REMOVE, "path", AT_REMOVEDIR),
    GuardedCall("unlinkat", 263, 35, Action.REMOVE, "fd path flags"),
    GuardedCall("rename", 82, None, Action.RENAME, "path path2"),
    GuardedCall("renameat", 264, 38, Action.RENAME, "fd path fd2 path2"),
    GuardedCall("renameat2", 316, 276, Action.RENAME, "fd path fd2 path2 flags"),
    GuardedCall("link", 86, None, Action.LINK, "path path2"),
    GuardedCall("linkat", 265, 37, Action.LINK, "fd path fd2 path2 flags"),
    GuardedCall("chmod", 90, None, Action.SET_ATTRIBUTE, "path"),
    GuardedCall("fchmod", 91, 52, Action.SET_ATTRIBUTE, "fd"),
    GuardedCall("fchmodat", 268, 53, Action.SET_ATTRIBUTE, "fd path"),
    GuardedCall("fchmodat2", 452, 452, Action.SET_ATTRIBUTE, "fd path mode flags"),
    GuardedCall("chown", 92, None, Action.SET_ATTRIBUTE, "path"),
    GuardedCall("lchown", 94, None, Action.SET_ATTRIBUTE, "path", AT_SYMLINK_NOFOLLOW),
    GuardedCall("fchown", 93, 55, Action.SET_ATTRIBUTE, "fd"),
    GuardedCall("fchownat", 260, 54, Action.SET_ATTRIBUTE, "fd path user group flags"),
    GuardedCall("utime", 132, None, Action.SET_ATTRIBUTE, "path"),
    GuardedCall("utimes", 235, None, Action.SET_ATTRIBUTE, "path"),
    GuardedCall("futimesat", 261, None, Action.SET_ATTRIBUTE, "fd path"),
    GuardedCall("utimensat", 280, 88, Action.SET_ATTRIBUTE, "fd path times flags"),
    GuardedCall("setxattr", 188, 5, Action.SET_ATTRIBUTE, "path"),
    GuardedCall("lsetxattr", 189, 6, Action.SET_ATTRIBUTE, "path", AT_SYMLINK_NOFOLLOW),
    GuardedCall("fsetxattr", 190, 7, Action.SET_ATTRIBUTE, "fd"),
    GuardedCall("removexattr", 197, 14, Action.SET_ATTRIBUTE, "path"),
    GuardedCall("lremovexattr", 198, 15, Action.SET_ATTRIBUTE, "path", AT_SYMLINK_NOFOLLOW),
    GuardedCall("fremovexattr", 199, 16, Action.SET_ATTRIBUTE, "fd"),
    GuardedCall("ioctl", 16, 29, Action.SET_ATTRIBUTE, "fd"),
    GuardedCall("bind", 49, 200, Action.BIND, "socket address size"),
    GuardedCall("connect", 42, 203, Action.CONNECT, "socket address size"),
    GuardedCall("sendto", 44, 206, Action.SEND_TO, "socket data length how address size"),
    GuardedCall("sendmsg", 46, 211, Action.SEND_MESSAGE, "socket message"),
    GuardedCall("sendmmsg", 307, 269, Action.SEND_MESSAGE, "socket message count"),
    # After these a path would mean something else to the job than to us, or it would need none.
    GuardedCall("mount", 165, 40, Action.REFUSE),
    GuardedCall("umount2", 166, 39, Action.REFUSE),
    GuardedCall("open_tree", 428, 428, Action.REFUSE),
    GuardedCall("move_mount", 429, 429, Action.REFUSE),
    GuardedCall("fsopen", 430, 430, Action.REFUSE),
    GuardedCall("fspick", 433, 433, Action.REFUSE),
    GuardedCall("mount_setattr", 442, 442, Action.REFUSE),
    GuardedCall("chroot", 161, 51, Action.REFUSE),
    GuardedCall("pivot_root", 155, 41, Action.REFUSE),
    GuardedCall("setns", 308, 268, Action.REFUSE),
    GuardedCall("open_by_handle_at", 304, 265, Action.REFUSE),
    GuardedCall("swapon", 167, 224, Action.REFUSE),
    GuardedCall("acct", 163, 89, Action.REFUSE),
)
# These fail as on an older kernel, for which libraries have another way.
_IO_URING_SETUP, _OPENAT2, _FIRST_UNKNOWN = 425, 437, 463
# What changes a file through a descriptor that is open only for reading: FS_IOC_SETFLAGS,
# FS_IOC_FSSETXATTR, FS_IOC_SETVERSION, FS_IOC_ENABLE_VERITY, FS_IOC_SET_ENCRYPTION_POLICY, and
# btrfs's SNAP_CREATE_V2, SUBVOL_CREATE, SUBVOL_CREATE_V2, SNAP_DESTROY and SNAP_DESTROY_V2.
_CHANGING_IOCTLS = (
    *(0x40086602, 0x401C5820, 0x40087602, 0x40806685, 0x800C6613),
    *(0x50009417, 0x5000940E, 0x50009418, 0x5000940F, 0x5000943F),
)
AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_INSTRUCTION = struct.Struct("HBBI")
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _TRACE, _NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x00050000 | errno.ENOSYS


def by_number(machine: str = platform.machine()) -> dict[int, GuardedCall]:
    numbered = ((getattr(call, machine), call) for call in _CALLS)
    return {number: call for number, call in numbered if number is not None}


def filter_program() -> bytes:
    """Classic BPF. A call that it stops fails with ENOSYS if nobody traces the thread."""
    program = [
        _load(_ARCH_OFFSET),
        _INSTRUCTION.pack(_IF_EQUAL, 1, 0, AUDIT_ARCH[platform.machine()]),
        _answer(_NO_SUCH_CALL),
        _load(_NUMBER_OFFSET),
        _INSTRUCTION.pack(_IF_AT_LEAST, 0, 1, _FIRST_UNKNOWN),
        _answer(_NO_SUCH_CALL),
        *_if_equal(_IO_URING_SETUP, [_answer(_NO_SUCH_CALL)]),
        *_if_equal(_OPENAT2, [_answer(_NO_SUCH_CALL)]),
    ]
    for number, call in by_number().items():
        program += _if_equal(number, _decision(call))
    return b"".join([*program, _answer(_ALLOW)])


def _decision(call: GuardedCall) -> list[bytes]:
    if call.name == "ioctl":  # a GPU's driver gets thousands a second
        program = [_load(_ARGUMENTS_OFFSET + 8)]
        for request in _CHANGING_IOCTLS:
            program += _if_equal(request, [_answer(_TRACE)])
        return [*program, _answer(_ALLOW)]
    if call.name == "newfstatat":  # `fstat` is this call, with that flag
        flags = _load(_ARGUMENTS_OFFSET + 3 * 8)
        return [flags, *_if_equal(AT_EMPTY_PATH, [_answer(_ALLOW)]), _answer(_TRACE)]
    if call.name == "sendto":  # `send` is this call, with an address of size 0
        size = _load(_ARGUMENTS_OFFSET + 5 * 8)
        return [size, *_if_equal(0, [_answer(_ALLOW)]), _answer(_TRACE)]
    return [_answer(_TRACE)]


def _if_equal(value: int, then: list[bytes]) -> list[bytes]:
    return [_INSTRUCTION.pack(_IF_EQUAL, 0, len(then), value), *then]


def _load(offset: int) -> bytes:
    return _INSTRUCTION.pack(_LOAD, 0, 0, offset)


def _answer(value: int) -> bytes:
    return _INSTRUCTION.pack(_RETURN, 0, 0, value)
