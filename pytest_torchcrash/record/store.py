"""Records on disk."""

import json
from pathlib import Path

import msgspec

from pytest_torchcrash import files
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record.model import FORMAT_VERSION, Record

RECORD_FILE = "record.json"
OUTPUT_FILE = "output.log"
SNAPSHOT_FILE, SNAPSHOT_REQUEST = "snapshot.json", "snapshot.request"
LIMIT_MIB = 256


class _Versioned(msgspec.Struct):
    version: int
    processes: msgspec.Raw = msgspec.Raw()
    log: msgspec.Raw = msgspec.Raw()


def save(record: Record, folder: Path, name: str = RECORD_FILE) -> None:
    encoded = msgspec.json.format(msgspec.json.encode(record), indent=1)
    files.write_atomically(folder / name, encoded + b"\n")


def load(path: Path) -> Record:
    """Read a record's file, or the record in a run's folder."""
    if path.is_dir():
        path /= RECORD_FILE
    return parse(files.read_text(path, LIMIT_MIB), str(path))


def parse(text: str, origin: str) -> Record:
    """Decode a record. `origin` names the text in errors."""
    if not text.strip():
        raise TorchcrashError(f"{origin}: the file is empty.")
    try:
        head = msgspec.json.decode(text, type=_Versioned)
        if head.version > FORMAT_VERSION:
            raise TorchcrashError(
                f"{origin}: the record has format version {head.version}, and this release reads"
                f" up to {FORMAT_VERSION}. Upgrade pytest-torchcrash."
            )
        if head.version < 1 or not (head.processes or head.log):
            raise TorchcrashError(f"{origin}: not a torchcrash record: it lists no processes.")
        return msgspec.json.decode(text, type=Record)
    except msgspec.ValidationError as error:
        raise TorchcrashError(f"{origin}: not a valid torchcrash record: {error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        state = "truncated" if "truncated" in str(error) else f"not valid JSON ({error})"
        raise TorchcrashError(f"{origin}: the record is {state}.") from None


def find(path: Path) -> list[Path]:
    """The record files that `path` stands for: itself, or all those beneath a folder."""
    if not path.is_dir():
        return [path]
    found = sorted(path.rglob(RECORD_FILE))
    if not found:
        raise TorchcrashError(f"{path}: no {RECORD_FILE} in this folder or beneath it.")
    return found


def schema() -> str:
    """The text of docs/record.schema.json."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | msgspec.json.schema(Record), indent=1) + "\n"
