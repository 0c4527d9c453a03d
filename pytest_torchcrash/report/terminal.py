"""A diagnosis as plain text: who died, of what, where, why, and what to do."""

from pathlib import Path

from pytest_torchcrash.diagnosis import Diagnosis
from pytest_torchcrash.diagnosis.failure import Failure
from pytest_torchcrash.record.model import Record
from pytest_torchcrash.report import phrases, stacks, text
from pytest_torchcrash.report.text import labelled

_MAX_COLLATERAL = 6


def render(diagnosis: Diagnosis, location: Path | None = None) -> str:
    """`location` is where the record lies."""
    record, failure = diagnosis.record, diagnosis.failure
    mark = " (simulated CUDA)" if record.environment.simulated else ""
    lines = [f"{diagnosis.outcome.upper()}{mark}  {text.one_line(phrases.headline(diagnosis))}", ""]
    if failure:
        if shown := backtrace(failure, record):
            lines += [*(f"  {line}" for line in shown), ""]
        lines += _cause(diagnosis)
    if diagnosis.collateral:
        told = [phrases.aftermath(item, record) for item in diagnosis.collateral]
        more = len(told) - _MAX_COLLATERAL
        lines += labelled("Then", "; ".join(told[:_MAX_COLLATERAL] + [f"{more} more"] * (more > 0)))
    if mark:
        lines += labelled("Note", f"This ran {phrases.SIMULATED}.")
    for note in (*record.notes, *(failure.process.notes if failure else ())):
        lines += labelled("Note", note)
    if location:
        lines += labelled("Record", str(location), wrap=False)
    return "\n".join(lines).rstrip()


def backtrace(failure: Failure, record: Record) -> list[str]:
    """The user's Python frames, then the native ones, each innermost first."""
    python = stacks.python_rows(failure.python, record, bool(failure.process.forked))
    if python and failure.thread and not failure.thread.python.frames:
        python.append(("… that was the main thread. The one that failed runs no Python:", ""))
    return stacks.lines(python) + stacks.lines(stacks.native_rows(failure.native))


def _cause(diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.candidates:
        return labelled("Cause", "Unknown: this matches no known failure mode.")
    best, *others = diagnosis.candidates
    lines = [
        *labelled("Cause", f"{best.mode.id} ({best.confidence}): {best.mode.about.cause}"),
        *labelled("Evidence", "; ".join(best.evidence)),
        *labelled("Fix", best.mode.about.fix),
    ]
    for other in others:
        lines += labelled(
            "Or", f"{other.mode.id} ({other.confidence}): {'; '.join(other.evidence)}"
        )
    return lines
