"""Whose fault a failure is, and whether running the job again could help."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchcrash.diagnosis.chain import Chain
from pytest_torchcrash.diagnosis.modes import matching
from pytest_torchcrash.diagnosis.modes.matching import Candidate
from pytest_torchcrash.graph.failure import is_users_mistake
from pytest_torchcrash.graph.trails import End
from pytest_torchcrash.knowledge import hints
from pytest_torchcrash.record.model import Record


class Responsibility(NamedTuple):
    """The values are those of a mode.toml. None is not known."""

    fault: str | None = None
    retry: str | None = None


def of(chain: Chain | None, candidates: Sequence[Candidate], record: Record) -> Responsibility:
    found = _by_the_failure(chain, candidates, record)
    if chain and chain.basis == "possible" and found.fault == "code":
        return Responsibility()
    return found


def _by_the_failure(
    chain: Chain | None, candidates: Sequence[Candidate], record: Record
) -> Responsibility:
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
    if error and is_users_mistake(error, record):
        return Responsibility("code", "no")
    return Responsibility()


def _agreed(values: set[str | None]) -> str | None:
    return next(iter(values)) if len(values) == 1 else None
