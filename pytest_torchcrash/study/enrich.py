"""Adding to a saved record what is too slow to gather while the job runs."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from pytest_torchcrash import simcuda
from pytest_torchcrash.capture import target as targets
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store
from pytest_torchcrash.record.model import Target


def add_target(
    python: str, variables: Mapping[str, str], folders: Iterable[Path], import_torch: bool
) -> Target | None:
    """Ask the interpreter once, and put its answer into the record in each folder."""
    try:
        target = targets.ask(python, variables, import_torch).target
    except TorchcrashError as error:
        _amend(folders, [f"Versions are missing: {error}"])
        return None
    real = tuple(name for name in target.gpus if name != simcuda.DEVICE_NAME)
    _amend(folders, [], target=replace(target, gpus=real))
    return target


class Collector:
    """Runs collect_env in one interpreter at most once, for any number of records."""

    def __init__(self, python: str) -> None:
        self._python = python

    @functools.cached_property
    def _answer(self) -> tuple[str | None, list[str]]:
        try:
            return targets.collect_env(self._python, {}), []
        except TorchcrashError as error:
            return None, [str(error)]

    def add_to(self, folders: Iterable[Path]) -> None:
        for folder in folders:
            if store.load(folder).environment.collect_env is None:
                _amend([folder], self._answer[1], collect_env=self._answer[0])


def add_collect_env(python: str, folders: Iterable[Path]) -> None:
    Collector(python).add_to(folders)


def _amend(folders: Iterable[Path], notes: list[str], **facts: object) -> None:
    for folder in folders:
        record = store.load(folder)
        environment = replace(record.environment, **facts)
        store.save(replace(record, environment=environment, notes=(*record.notes, *notes)), folder)
