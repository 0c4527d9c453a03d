"""The records in a report's zip. Nothing is extracted, and no size that it declares is trusted."""

import io
import zipfile
import zlib
from typing import BinaryIO

from pytest_torchcrash import files
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Record

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
LIMIT_MIB = 64
MAX_MEMBERS = 10_000

_MEMBER = b"PK\x01\x02"
_ENCRYPTED = 1  # a bit of a member's flags
# zipfile bounds what it unpacks at a time only for these.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OverflowError)


def records(head: bytes, stream: BinaryIO, name: str) -> list[Record]:
    """Those of the zip that begins with `head` and goes on in `stream`."""
    data = head + stream.read(LIMIT_MIB << 20)
    if len(data) > LIMIT_MIB << 20:
        raise TorchcrashError(f"{name}: larger than the limit of {LIMIT_MIB} MiB for a zip.")
    if data.count(_MEMBER) > MAX_MEMBERS:  # before zipfile makes an object of each
        raise TorchcrashError(f"{name}: the zip has more than {MAX_MEMBERS:,} members.")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return [_record(archive, member, name) for member in _members(archive, name)]
    except _DAMAGE as error:
        raise TorchcrashError(f"{name}: the zip is damaged or cut short ({error}).") from None


def _members(archive: zipfile.ZipFile, name: str) -> list[zipfile.ZipInfo]:
    members = [
        member
        for member in archive.infolist()
        if member.filename.replace("\\", "/").rpartition("/")[2] == store.RECORD_FILE
    ]
    if not members:
        raise TorchcrashError(
            f"{name}: the zip holds no {store.RECORD_FILE}. For a log, give the log itself."
        )
    if sum(member.file_size for member in members) > store.LIMIT_MIB << 20:
        raise TorchcrashError(
            f"{name}: its records unpack to more than the limit of {store.LIMIT_MIB} MiB."
        )
    return members


def _record(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Record:
    origin = f"{name}: {member.filename[-200:]}"
    if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
        raise TorchcrashError(f"{origin}: it is encrypted, or not compressed with deflate.")
    with archive.open(member) as file:
        return store.parse(files.decode(file.read(member.file_size)), origin)
