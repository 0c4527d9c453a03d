"""The arguments of `@pytest.mark.torchcrash`, as the table that a script would have."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from pytest_torchcrash.catalog import tables
from pytest_torchcrash.catalog.expectations import Expectation, Settings, When
from pytest_torchcrash.errors import TorchcrashError, suggestion

_NAME = "@pytest.mark.torchcrash"
_OWN_KEYS = ("gpus", "timeout")


def read(positional: Sequence[object], keys: Mapping[str, object], path: Path) -> Settings:
    if positional:
        raise TorchcrashError(f'{path}: {_NAME} takes keywords only, as in outcome="crash".')
    known = (*_OWN_KEYS, *Expectation.__struct_fields__)
    for key in keys.keys() - set(known):
        raise TorchcrashError(f'{path}: unknown key "{key}" in {_NAME}. {suggestion(key, known)}')
    own = {key: keys[key] for key in _OWN_KEYS if key in keys}
    row = {"outcome": "crash" if keys.keys() & {"signal", "role", "frame"} else "pass"}
    given = {key: value for key, value in keys.items() if key not in own}
    expectation = tables.convert({**row, **given}, Expectation, path, _NAME, {"when": When})
    return replace(tables.convert(own, Settings, path, _NAME, {}), expect=(expectation,))
