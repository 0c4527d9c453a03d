"""Whose fault a failure is, and whether running the job again could help."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchcrash.diagnosis.chain import Chain
from pytest_torchcrash.diagnosis.modes import matching
from pytest_torchcrash.diagnosis.modes.matching import Candidate
from pytest_torchcrash.graph.trails import End
from pytest_torchcrash.knowledge import frames, hints
from pytest_torchcrash.record.model import Record

# An OSError, a RuntimeError or a ValueError may as well come from a disk, a driver or the data.
_MISTAKES = {"AttributeError", "IndexError", "KeyError", "NameError", "SyntaxError", "TypeError"}
_MISTAKES |= {"UnboundLocalError", "ZeroDivisionError"}


class Responsibility(NamedTuple):
    """The values are those of a mode.toml. None is not known."""

    fault: str | None = None
    retry: str | None = None


def of(chain: Chain | None, candidates: Sequence[Candidate], record: Record) -> Responsibility:
    if candidates:
        best = matching.chosen(candidates)
        rules = [each.rule for each in ([best] if best else candidates)]
        return Responsibility(_agreed({r.fault for r in rules}), _agreed({r.retry for r in rules}))
    if chain is None:
        return Responsibility()
    if chain.trail.end is End.DEADLOCK:
        return Responsibility("code", "yes")  # it may depend on timing
    if hint := hints.of(chain.failure.words):
        return Responsibility(hint.fault, hint.retry)
    error = chain.failure.error
    innermost = error.stack.frames[:1] if error and error.type in _MISTAKES else ()
    if any(frames.is_users(frame, record) for frame in innermost):
        return Responsibility("code", "no")
    return Responsibility()


def _agreed(values: set[str | None]) -> str | None:
    return next(iter(values)) if len(values) == 1 else None
