"""Which side of a divergence has left the path that the ranks had in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_torchcrash.diagnosis.ranks.divergence import Branch, Divergence
from pytest_torchcrash.graph.failure import Failure
from pytest_torchcrash.record.collectives import Call, Collectives
from pytest_torchcrash.record.stack import PythonFrame, Stack, fold


@dataclass(frozen=True, eq=False)
class Departure(Failure):
    """A rank's call that the others did not make, and that ended the job in whichever rank.

    `ended_by` is the signal of the rank that noticed, if that one did not raise.
    """

    call: Call = field(kw_only=True)
    ended_by: str | None = None

    @property
    def signal(self) -> str | None:
        return self.ended_by

    @property
    def thread(self) -> None:
        return None

    @property
    def python(self) -> Stack[PythonFrame]:
        return fold(self.call.stack)


def minority(parted: Divergence) -> list[Branch]:
    """All but the largest side, if that has most ranks."""
    *others, largest = parted.branches
    if len(largest.ranks) > sum(len(each.ranks) for each in others):
        return others
    return []


def newcomers(parted: Divergence, by_rank: Mapping[int, Collectives]) -> list[Branch]:
    """The sides that call from a new place, while another repeats a call that it has made."""
    new = [each for each in parted.branches if _is_new(each, parted, by_rank[each.ranks[0]])]
    return new if len(new) < len(parted.branches) else []


def passed_by(parted: Divergence) -> list[Branch]:
    """The sides at a line that another has passed without a call, on its way to a barrier."""
    for barrier in parted.branches:
        others = [each for each in parted.branches if each is not barrier]
        if barrier.call.name == "barrier" and all(_is_before(e.call, barrier.call) for e in others):
            return others
    return []


def _is_new(branch: Branch, parted: Divergence, collectives: Collectives) -> bool:
    group = next(each for each in collectives.groups if each.name == parted.group)
    before = group.history[: parted.number - (group.last or 0) - 1]
    earlier = (collectives.calls[at] for at in set(before))
    return all((each.name, each.stack) != (branch.call.name, branch.call.stack) for each in earlier)


def _is_before(call: Call, other: Call) -> bool:
    """In the outermost function that both are in, at different lines."""
    for ours in reversed(call.stack):
        for theirs in other.stack:
            is_same_function = (ours.file, ours.function) == (theirs.file, theirs.function)
            if is_same_function and ours.line != theirs.line:
                return (ours.line or 0) < (theirs.line or 0)
    return False
