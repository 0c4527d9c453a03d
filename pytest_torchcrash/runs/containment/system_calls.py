"""The system calls that name a file or an address, and the seccomp filter that stops them."""

import enum
import errno
import platform
import struct
from typing import NamedTuple


class Action(enum.Enum):
    LOOK = enum.auto()  # uses a path, and changes nothing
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


class SystemCall(NamedTuple):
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
    SystemCall("openat", 257, 56, Action.OPEN, "fd path flags"),
    SystemCall("open", 2, None, Action.OPEN, "path flags"),
    SystemCall("creat", 85, None, Action.OPEN, "path", _CREAT),
    SystemCall("newfstatat", 262, 79, Action.STAT, "fd path buffer flags"),
    SystemCall("stat", 4, None, Action.STAT, "path buffer"),
    SystemCall("lstat", 6, None, Action.STAT, "path buffer", AT_SYMLINK_NOFOLLOW),
    SystemCall("statx", 332, 291, Action.LOOK, "fd path flags"),
    SystemCall("statfs", 137, 43, Action.LOOK, "path"),
    SystemCall("access", 21, None, Action.LOOK, "path"),
    SystemCall("faccessat", 269, 48, Action.LOOK, "fd path"),
    SystemCall("faccessat2", 439, 439, Action.LOOK, "fd path mode flags"),
    SystemCall("chdir", 80, 49, Action.LOOK, "path"),
    SystemCall("execve", 59, 221, Action.LOOK, "path"),
    SystemCall("execveat", 322, 281, Action.LOOK, "fd path argv envp flags"),
    SystemCall("getxattr", 191, 8, Action.LOOK, "path"),
    SystemCall("lgetxattr", 192, 9, Action.LOOK, "path", AT_SYMLINK_NOFOLLOW),
    SystemCall("listxattr", 194, 11, Action.LOOK, "path"),
    SystemCall("llistxattr", 195, 12, Action.LOOK, "path", AT_SYMLINK_NOFOLLOW),
    SystemCall("inotify_add_watch", 254, 27, Action.LOOK, "watcher path"),
    SystemCall("readlink", 89, None, Action.READ_LINK, "path buffer size"),
    SystemCall("readlinkat", 267, 78, Action.READ_LINK, "fd path buffer size"),
    SystemCall("getdents64", 217, 61, Action.LIST, "fd buffer size"),
    SystemCall("getcwd", 79, 17, Action.GET_FOLDER, "buffer size"),
    SystemCall("mkdir", 83, None, Action.CREATE, "path"),
    SystemCall("mkdirat", 258, 34, Action.CREATE, "fd path"),
    SystemCall("mknod", 133, None, Action.CREATE, "path"),
    SystemCall("mknodat", 259, 33, Action.CREATE, "fd path"),
    SystemCall("symlink", 88, None, Action.CREATE, "target path"),
    SystemCall("symlinkat", 266, 36, Action.CREATE, "target fd path"),
    SystemCall("truncate", 76, 45, Action.TRUNCATE, "path length"),
    SystemCall("unlink", 87, None, Action.REMOVE, "path"),
    SystemCall("rmdir", 84, None, Action.REMOVE, "path", AT_REMOVEDIR),
    SystemCall("unlinkat", 263, 35, Action.REMOVE, "fd path flags"),
    SystemCall("rename", 82, None, Action.RENAME, "path path2"),
    SystemCall("renameat", 264, 38, Action.RENAME, "fd path fd2 path2"),
    SystemCall("renameat2", 316, 276, Action.RENAME, "fd path fd2 path2 flags"),
    SystemCall("link", 86, None, Action.LINK, "path path2"),
    SystemCall("linkat", 265, 37, Action.LINK, "fd path fd2 path2 flags"),
    SystemCall("chmod", 90, None, Action.SET_ATTRIBUTE, "path"),
    SystemCall("fchmod", 91, 52, Action.SET_ATTRIBUTE, "fd"),
    SystemCall("fchmodat", 268, 53, Action.SET_ATTRIBUTE, "fd path"),
    SystemCall("fchmodat2", 452, 452, Action.SET_ATTRIBUTE, "fd path mode flags"),
    SystemCall("chown", 92, None, Action.SET_ATTRIBUTE, "path"),
    SystemCall("lchown", 94, None, Action.SET_ATTRIBUTE, "path", AT_SYMLINK_NOFOLLOW),
    SystemCall("fchown", 93, 55, Action.SET_ATTRIBUTE, "fd"),
    SystemCall("fchownat", 260, 54, Action.SET_ATTRIBUTE, "fd path user group flags"),
    SystemCall("utime", 132, None, Action.SET_ATTRIBUTE, "path"),
    SystemCall("utimes", 235, None, Action.SET_ATTRIBUTE, "path"),
    SystemCall("futimesat", 261, None, Action.SET_ATTRIBUTE, "fd path"),
    SystemCall("utimensat", 280, 88, Action.SET_ATTRIBUTE, "fd path times flags"),
    SystemCall("setxattr", 188, 5, Action.SET_ATTRIBUTE, "path"),
    SystemCall("lsetxattr", 189, 6, Action.SET_ATTRIBUTE, "path", AT_SYMLINK_NOFOLLOW),
    SystemCall("fsetxattr", 190, 7, Action.SET_ATTRIBUTE, "fd"),
    SystemCall("removexattr", 197, 14, Action.SET_ATTRIBUTE, "path"),
    SystemCall("lremovexattr", 198, 15, Action.SET_ATTRIBUTE, "path", AT_SYMLINK_NOFOLLOW),
    SystemCall("fremovexattr", 199, 16, Action.SET_ATTRIBUTE, "fd"),
    SystemCall("ioctl", 16, 29, Action.SET_ATTRIBUTE, "fd"),
    SystemCall("bind", 49, 200, Action.BIND, "socket address size"),
    SystemCall("connect", 42, 203, Action.CONNECT, "socket address size"),
    SystemCall("sendto", 44, 206, Action.SEND_TO, "socket data length how address size"),
    SystemCall("sendmsg", 46, 211, Action.SEND_MESSAGE, "socket message"),
    SystemCall("sendmmsg", 307, 269, Action.SEND_MESSAGE, "socket message count"),
    # After these a path would mean something else to the job than to us, or it would need none.
    SystemCall("mount", 165, 40, Action.REFUSE),
    SystemCall("umount2", 166, 39, Action.REFUSE),
    SystemCall("open_tree", 428, 428, Action.REFUSE),
    SystemCall("move_mount", 429, 429, Action.REFUSE),
    SystemCall("fsopen", 430, 430, Action.REFUSE),
    SystemCall("fspick", 433, 433, Action.REFUSE),
    SystemCall("mount_setattr", 442, 442, Action.REFUSE),
    SystemCall("chroot", 161, 51, Action.REFUSE),
    SystemCall("pivot_root", 155, 41, Action.REFUSE),
    SystemCall("setns", 308, 268, Action.REFUSE),
    SystemCall("open_by_handle_at", 304, 265, Action.REFUSE),
    SystemCall("swapon", 167, 224, Action.REFUSE),
    SystemCall("acct", 163, 89, Action.REFUSE),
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


def by_number(machine: str = platform.machine()) -> dict[int, SystemCall]:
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


def _decision(call: SystemCall) -> list[bytes]:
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
