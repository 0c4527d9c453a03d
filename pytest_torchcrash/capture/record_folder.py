"""Saving a record where the disk may be full, or the folder gone."""

import os
from pathlib import Path

from msgspec.structs import replace

from pytest_torchcrash import debug, files
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Record

_SHORT_OUTPUT = 1 << 14  # characters
_SHORTENED = "The record has only the end of the output, since the disk was full."


def save(record: Record, folder: Path, name: str = store.RECORD_FILE) -> None:
    """For a failure, the record is worth more than its output and than the log."""
    _make(folder)
    try:
        store.save(record, folder, name)
    except TorchcrashError:
        if not (record.stop or any(each.death or each.exit_code for each in record.processes)):
            raise
        if len(record.output) > _SHORT_OUTPUT:
            notes = (*record.notes, _SHORTENED)
            record = replace(record, output=record.output[-_SHORT_OUTPUT:], notes=notes)
        with debug.ignoring(TorchcrashError):
            return store.save(record, folder, name)
        with debug.ignoring(OSError):
            (folder / store.OUTPUT_FILE).unlink()
        store.save(record, folder, name)


def restore(folder: Path) -> None:
    """Make a run's folder again, if somebody has tidied it up."""
    with debug.ignoring(TorchcrashError):  # the write that follows fails too
        _make(folder)


def _make(folder: Path) -> None:
    if not os.path.isdir(folder):
        files.results_folder(folder.parent)
        files.results_folder(folder)


def spare(name: str) -> Path:
    """A new folder among the temporary files."""
    import tempfile  # slow to import, and most runs never come here

    try:
        return files.fresh_folder(Path(tempfile.mkdtemp(prefix="torchcrash-results-")), name)
    except OSError as error:
        raise TorchcrashError(f"There is no folder for temporary files: {error}.") from None
