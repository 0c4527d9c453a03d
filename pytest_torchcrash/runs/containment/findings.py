"""What the guard of a run tells the command that started it."""

import json
from pathlib import Path

import msgspec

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
    Path(store, _FILE).write_text(json.dumps(msgspec.to_builtins(findings)))


def load(store: str) -> GuardFindings:
    return msgspec.convert(json.loads(Path(store, _FILE).read_text()), GuardFindings)
