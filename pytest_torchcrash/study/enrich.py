"""Adding to a saved record what is too slow to gather while the job runs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from pytest_torchcrash.capture import target as targets
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Record


def with_target(
    record: Record, python: str, variables: Mapping[str, str], import_torch: bool
) -> Record:
    try:
        target = targets.ask(python, variables, import_torch).target
    except TorchcrashError as error:
        return replace(record, notes=(*record.notes, f"Versions are missing: {error}"))
    if record.environment.simulated:
        target = replace(target, gpus=())
    return replace(record, environment=replace(record.environment, target=target))


def add_collect_env(python: str, folders: Iterable[Path]) -> None:
    """Run collect_env once, and put its text into the record in each folder."""
    text, notes = None, []
    try:
        text = targets.collect_env(python, {})
    except TorchcrashError as error:
        notes.append(str(error))
    for folder in folders:
        record = store.load(folder)
        environment = replace(record.environment, collect_env=text)
        store.save(replace(record, environment=environment, notes=(*record.notes, *notes)), folder)
