"""The ranks' last collectives in one process group, to be read side by side."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from pytest_torchcrash.diagnosis.ranks.divergence import Divergence
from pytest_torchcrash.record.collectives import Call, Collectives, Group

_SHOWN, _AFTER_PARTING = 8, 4
_MAX_COLUMNS = 6


class RankHistory(NamedTuple):
    """Ranks with one history. `calls` has one for each number, and `waiting` is a number."""

    ranks: tuple[int, ...]
    calls: tuple[Call | None, ...]
    waiting: int | None


class Histories(NamedTuple):
    """`columns` has the fewest ranks first. `others` are the ranks that found no room."""

    group: str
    numbers: tuple[int, ...]
    columns: tuple[RankHistory, ...]
    others: tuple[int, ...]


def of(by_rank: Mapping[int, Collectives], parted: Divergence | None) -> Histories | None:
    """In the group where they parted, or else in one where a rank waits, or else in the first."""
    waited_in = (each.group for one in by_rank.values() for each in one.pending)
    every = (each.name for one in by_rank.values() for each in one.groups)
    name = parted.group if parted else next(waited_in, next(every, ""))
    groups = {
        rank: each for rank, one in by_rank.items() for each in one.groups if each.name == name
    }
    last = max((each.last or 0 for each in groups.values()), default=0)
    if len(groups) < 2 or not last:
        return None
    end = min(last, parted.number + _AFTER_PARTING) if parted else last
    numbers = tuple(range(max(1, end - _SHOWN + 1), end + 1))
    alike = defaultdict(list)
    for rank, group in sorted(groups.items()):
        own = by_rank[rank]
        waiting = next((each.number for each in own.pending if each.group == name), None)
        alike[tuple(_call(own, group, number) for number in numbers), waiting].append(rank)
    columns = sorted(
        (RankHistory(tuple(ranks), *key) for key, ranks in alike.items()),
        key=lambda each: len(each.ranks),
    )
    if len(columns) <= _MAX_COLUMNS:
        return Histories(name, numbers, tuple(columns), ())
    others = (rank for each in columns[_MAX_COLUMNS - 1 : -1] for rank in each.ranks)
    return Histories(name, numbers, (*columns[: _MAX_COLUMNS - 1], columns[-1]), tuple(others))


def _call(own: Collectives, group: Group, number: int) -> Call | None:
    back = (group.last or 0) - number
    if 0 <= back < len(group.history) and (at := group.history[-1 - back]) < len(own.calls):
        return own.calls[at]
    pending = (
        each.call for each in own.pending if (each.group, each.number) == (group.name, number)
    )
    return next(pending, None)
