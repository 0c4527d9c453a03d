"""What the guard of a run tells the command that started it."""

import json
from pathlib import Path

import msgspec

from pytest_torchcrash.errors import TorchcrashError, reason

_FILE = "findings.json"


class GuardFindings(msgspec.Struct):
    """`refused` says what the job was denied.

    The run was ended if it had a file `in_use` when it first wrote to it. `names` has the path
    that the job knew for each real one that differs.
    """

    refused: list[str] = []
    in_use: str | None = None
    names: dict[str, str] = {}


def save(findings: GuardFindings, store: str) -> None:
    # The standard encoder, because paths need not be UTF-8.
    text = json.dumps(msgspec.to_builtins(findings))
    try:
        Path(store, _FILE).write_text(text)
    except OSError as error:
        raise TorchcrashError(
            f"{Path(store).parent} cannot take what the job writes: {reason(error)}."
            " Set TMPDIR to a folder with more room."
        ) from None


def load(store: str) -> GuardFindings:
    return msgspec.convert(json.loads(Path(store, _FILE).read_text()), GuardFindings)
