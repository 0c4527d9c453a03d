"""The records that a path given by the user stands for."""

from pathlib import Path
from typing import NamedTuple

from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Record


class Input(NamedTuple):
    """`file` is the record's own file, where it has one. Its output may lie beside it."""

    record: Record
    file: Path | None


def load(path: Path) -> list[Input]:
    """At least one, the earliest first."""
    found = [Input(store.load(file), file) for file in store.find(path)]
    return sorted(found, key=lambda each: each.record.began or "")
