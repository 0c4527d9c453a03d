"""results.json: what each script of a suite run did. It is small, ordered and versioned."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from pytest_torchcrash import files
from pytest_torchcrash.diagnosis import Diagnosis
from pytest_torchcrash.record.model import Outcome, Role, Target

RESULTS_FILE = "results.json"
FORMAT_VERSION = 1

Status = Literal["passed", "failed", "skipped", "unconfirmed"]


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """One script on one target.

    `status` is the test's, `outcome` the script's. `reason` goes with every status but `passed`.
    `record` is the run's folder, relative to results.json.
    """

    id: str
    target: str
    status: Status
    reason: str | None = None
    outcome: Outcome | None = None
    signal: str | None = None
    role: Role | None = None
    mode: str | None = None
    signature: str | None = None
    simulated: bool = False
    record: str | None = None

    def with_diagnosis(self, diagnosis: Diagnosis) -> "Result":
        failure = diagnosis.failure
        return msgspec.structs.replace(
            self,
            outcome=diagnosis.outcome,
            signal=failure.signal if failure else None,
            role=failure.role if failure else None,
            mode=diagnosis.mode.id if diagnosis.mode else None,
            signature=diagnosis.signature,
            simulated=diagnosis.record.environment.simulated,
        )


class Results(msgspec.Struct, frozen=True):
    """`targets` has each target under the label that its results carry."""

    version: int
    targets: dict[str, Target]
    scripts: list[Result]


def save(targets: dict[str, Target], results: Iterable[Result], folder: Path) -> None:
    ordered = sorted(results, key=lambda result: (result.id, result.target))
    encoded = msgspec.json.encode(Results(FORMAT_VERSION, targets, ordered))
    files.write_atomically(folder / RESULTS_FILE, msgspec.json.format(encoded, indent=1) + b"\n")
