"""Records on disk."""

import json
from pathlib import Path

import msgspec

from pytest_torchcrash import debug, files
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import migrations
from pytest_torchcrash.record.model import FORMAT_VERSION, Record
from pytest_torchcrash.record.versioned import FileFormat

RECORD_FILE = "record.json"
OUTPUT_FILE = "output.log"
SNAPSHOT_FILE, SNAPSHOT_REQUEST = "snapshot.json", "snapshot.request"
STALL_FILE = "stall.json"
LIMIT_MIB = 256


FORMAT = FileFormat(RECORD_FILE, "record", Record, FORMAT_VERSION, LIMIT_MIB)


def save(record: Record, folder: Path, name: str = RECORD_FILE) -> None:
    FORMAT.save(record, folder, name)


def claim(folder: Path) -> Path:
    """Make a record's folder whose name is fixed, or take over the one of an earlier run.

    Afterwards its files are ours to replace. Raises if it is a folder of the user's.
    """
    if not is_ours(folder):
        raise TorchcrashError(
            f"{folder}: torchcrash did not make this folder, so it was left as it is."
            " Move it, or choose another place for the results."
        )
    files.ignore_in_git(files.results_folder(folder))
    return folder


def is_ours(folder: Path) -> bool:
    """Whether a record's folder is still to be made, or we made it."""
    if folder.is_symlink():
        return False
    if files.is_ignored(folder) or not any(folder.glob("*")):
        return True
    for file in (folder / RECORD_FILE, *folder.glob(f"run-*/{RECORD_FILE}")):
        with debug.ignoring(TorchcrashError):
            load(file)
            return True
    return False


def load(path: Path) -> Record:
    """Read a record's file, or the record in a run's folder."""
    return _checked(FORMAT.load(path), str(FORMAT.locate(path)))


def parse(text: str, origin: str) -> Record:
    """Decode a record. `origin` names the text in errors."""
    return _checked(FORMAT.parse(text, origin), origin)


def _checked(record: Record, origin: str) -> Record:
    if not record.processes and record.log is None:
        raise TorchcrashError(f"{origin}: not a torchcrash record: it lists no processes.")
    return migrations.apply(record)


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
