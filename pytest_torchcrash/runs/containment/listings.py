"""Answering getdents64(2) for a folder that the job has changed."""

import errno
import os
import stat
import struct
from collections import deque

from pytest_torchcrash.capture.linux import procfs
from pytest_torchcrash.runs.containment.stopped_call import StoppedCall
from pytest_torchcrash.runs.containment.view import FileView, failure

_HEAD = struct.Struct("=QqHB")  # of a linux_dirent64: the inode, offset, size and type
_TYPE_SHIFT = 12  # from S_IFDIR to DT_DIR


class Listings:
    """The kernel still makes each call, so its position tells when a listing starts anew."""

    def __init__(self, view: FileView) -> None:
        self._view = view
        self._unread: dict[tuple[str, int, str], deque[bytes]] = {}

    def answer(self, call: StoppedCall) -> None:
        descriptor = call.integer("fd")
        folder = procfs.descriptor(call.tid, descriptor)
        if not self._view.has_changed(folder):
            return
        key = (procfs.status(call.tid).get("Tgid", ""), descriptor, folder)
        if procfs.descriptor_state(call.tid, descriptor).split()[:2] == ["pos:", "0"]:
            self._unread[key] = self._records(folder)
        if key in self._unread:  # or else the listing began before the change
            call.on_success = lambda _: _deliver(call, self._unread[key])

    def _records(self, folder: str) -> deque[bytes]:
        itself = (os.stat(folder).st_ino, stat.S_IFDIR)
        entries = {".": itself, "..": itself, **self._view.listing(folder)}
        records: deque[bytes] = deque()
        for name, (inode, kind) in entries.items():
            text = os.fsencode(name)
            size = (_HEAD.size + len(text) + 8) & ~7
            head = _HEAD.pack(inode, len(records) + 1, size, kind >> _TYPE_SHIFT)
            records.append((head + text).ljust(size, b"\0"))
        return records


def _deliver(call: StoppedCall, records: deque[bytes]) -> int:
    data, room = bytearray(), call.integer("size")
    while records and len(data) + len(records[0]) <= room:
        data += records.popleft()
    if records and not data:
        raise failure(errno.EINVAL)
    call.write(call.pointer("buffer"), bytes(data))
    return len(data)
