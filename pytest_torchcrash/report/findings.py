"""What a diagnosis has to say beside the stacks, as labelled paragraphs for every format."""

from typing import NamedTuple

from pytest_torchcrash.diagnosis import Diagnosis
from pytest_torchcrash.report import phrases

_MAX_COLLATERAL = 6


class Finding(NamedTuple):
    """`text` may hold captured text. A `verbatim` one is a command or a path: never wrap it."""

    label: str
    text: str
    verbatim: bool = False


def of(diagnosis: Diagnosis) -> list[Finding]:
    record, failure = diagnosis.record, diagnosis.failure
    found = _cause(diagnosis) if failure else []
    if diagnosis.collateral:
        told = [phrases.aftermath(item, record) for item in diagnosis.collateral]
        more = len(told) - _MAX_COLLATERAL
        shown = told[:_MAX_COLLATERAL] + [f"{more} more"] * (more > 0)
        found.append(Finding("Then", "; ".join(shown)))
    if record.environment.simulated:
        found.append(Finding("Note", f"This ran {phrases.SIMULATED}."))
    notes = (*record.notes, *(failure.process.notes if failure else ()))
    return found + [Finding("Note", note) for note in notes]


def _cause(diagnosis: Diagnosis) -> list[Finding]:
    if not diagnosis.candidates:
        return [Finding("Cause", "Unknown: this matches no known failure mode.")]
    best, *others = diagnosis.candidates
    return [
        Finding("Cause", f"{best.mode.id} ({best.confidence}): {best.mode.about.cause}"),
        Finding("Evidence", "; ".join(best.evidence)),
        Finding("Fix", best.mode.about.fix),
        *(
            Finding("Or", f"{other.mode.id} ({other.confidence}): {'; '.join(other.evidence)}")
            for other in others
        ),
    ]
