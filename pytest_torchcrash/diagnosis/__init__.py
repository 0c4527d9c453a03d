"""A record becomes a diagnosis. It is computed at each reading, and never stored in the record."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_torchcrash.catalog import modes as catalogue
from pytest_torchcrash.catalog.modes import Mode
from pytest_torchcrash.diagnosis import collateral, facts, hearsay, matching, signature
from pytest_torchcrash.diagnosis.collateral import Collateral
from pytest_torchcrash.diagnosis.failure import Failure, first
from pytest_torchcrash.diagnosis.matching import Candidate
from pytest_torchcrash.record.model import Outcome, Record


@dataclass(frozen=True)
class Diagnosis:
    record: Record
    outcome: Outcome
    failure: Failure | None = None
    collateral: tuple[Collateral, ...] = ()
    signature: str | None = None
    candidates: tuple[Candidate, ...] = ()

    @property
    def mode(self) -> Mode | None:
        return self.candidates[0].mode if self.candidates else None


def diagnose(record: Record, modes: Iterable[Mode] | None = None) -> Diagnosis:
    """Diagnose `record` against `modes`, by default the bundled ones."""
    outcome, failure = hearsay.first(record) if record.log else first(record)
    if failure is None:
        return Diagnosis(record, outcome)
    known = catalogue.bundled() if modes is None else modes
    return Diagnosis(
        record,
        outcome,
        failure,
        collateral.after(failure, record),
        signature.of(failure),
        matching.candidates(facts.gather(outcome, failure, record), known),
    )
