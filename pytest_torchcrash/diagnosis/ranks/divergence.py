"""The first collective on which ranks differ. They often part long before they hang."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pytest_torchcrash.knowledge import collectives as known
from pytest_torchcrash.knowledge.frames import PythonKind
from pytest_torchcrash.record.collectives import Call, Collectives

_MAX_SHIFT, _WINDOW = 64, 16
_MAX_COMPARED = 8  # different histories
_ONE_SIZE_IN_GLOO = ("all_gather", "reduce_scatter")


class Branch(NamedTuple):
    ranks: tuple[int, ...]
    call: Call


class Divergence(NamedTuple):
    """`branches` has the largest last. `is_oldest` means that nothing before `number` was kept."""

    group: str
    description: str
    number: int
    branches: tuple[Branch, ...]
    is_oldest: bool


class _Key(NamedTuple):
    """A collective's name, size and call site."""

    name: str
    size: int | None
    site: tuple[tuple[str, int | None], ...]


class _History(NamedTuple):
    start: int
    keys: tuple[_Key, ...]


def first(
    by_rank: Mapping[int, Collectives], is_out_of_step: bool, sizes_clashed: bool = False
) -> Divergence | None:
    """Correct code may call one collective from different lines, so lines alone show nothing.

    They count only where the ranks are known to be out of step, or differ in more later on.
    Some backends gather tensors of several sizes, and some say that the `sizes_clashed`.
    """
    sized = known.ONE_SIZE + (_ONE_SIZE_IN_GLOO if sizes_clashed else ())
    alike: dict[tuple[int, str], list[int]] = defaultdict(list)
    for rank, collectives in by_rank.items():
        for group in collectives.groups:
            if group.history:
                alike[id(collectives), group.name].append(rank)
    histories: dict[str, dict[_History, list[int]]] = defaultdict(lambda: defaultdict(list))
    for (_, name), ranks in alike.items():
        histories[name][_history(by_rank[ranks[0]], name, sized)] += ranks
    for name, sides in histories.items():
        largest, *others = sorted(sides, key=lambda each: -len(sides[each]))[:_MAX_COMPARED]
        numbers = (_first_difference(largest, each, is_out_of_step) for each in others)
        if (
            number := min((each for each in numbers if each is not None), default=None)
        ) is not None:
            return _at(number, name, sides, by_rank)
    return None


def _history(collectives: Collectives, name: str, sized: Sequence[str]) -> _History:
    group = next(each for each in collectives.groups if each.name == name)
    keys = {at: _key(call, sized) for at, call in enumerate(collectives.calls)}
    if group.last is None or not keys.keys() >= set(group.history):
        return _History(0, ())  # the record has been edited
    return _History(
        group.last - len(group.history) + 1, tuple(map(keys.__getitem__, group.history))
    )


def _key(call: Call, sized: Sequence[str]) -> _Key:
    own = [frame for frame in call.stack if not PythonKind.LIBRARY.matches(frame)]
    site = tuple((frame.file.rpartition("/")[2], frame.line) for frame in own)
    return _Key(call.name, call.size if call.name in sized else None, site)


def _first_difference(one: _History, other: _History, is_out_of_step: bool) -> int | None:
    start = max(one.start, other.start)
    ours, theirs = one.keys[start - one.start :], other.keys[start - other.start :]
    pairs = list(zip(ours, theirs, strict=False))
    mismatch = next((at for at, (a, b) in enumerate(pairs) if a[:2] != b[:2]), None)
    if mismatch is None and not is_out_of_step:
        return None
    shared = set(ours) & set(theirs)
    agreed: set[_Key] = set()
    for at, (a, b) in enumerate(pairs[:mismatch]):
        if a == b:
            agreed.add(a)
            continue
        # A barrier or a broadcast is often called from a line for each role.
        has_roles = a.name in (*known.ROOTED, "barrier") and not {a, b} <= agreed
        if not has_roles and _is_shifted(ours[at:], theirs[at:], shared):
            return start + at
    return None if mismatch is None else start + mismatch


def _is_shifted(ours: Sequence[_Key], theirs: Sequence[_Key], shared: set[_Key]) -> bool:
    """Whether one side makes the same calls as the other from here on, only a few places later."""
    return any(
        ahead[0] == behind[shift] and _agree(ahead[:_WINDOW], behind[shift:], shared)
        for ahead, behind in ((ours, theirs), (theirs, ours))
        for shift in range(1, min(_MAX_SHIFT, len(behind)))
    )


def _agree(ours: Iterable[_Key], theirs: Iterable[_Key], shared: set[_Key]) -> bool:
    """A line that only one of them ever calls from is its role's own."""
    pairs = zip(ours, theirs, strict=False)
    return all(a == b or (a[:2] == b[:2] and not {a, b} <= shared) for a, b in pairs)


def _at(
    number: int, name: str, sides: Mapping[_History, list[int]], by_rank: Mapping[int, Collectives]
) -> Divergence:
    ranks: dict[_Key, list[int]] = defaultdict(list)
    for history, members in sides.items():
        if 0 <= number - history.start < len(history.keys):
            ranks[history.keys[number - history.start]] += members
    branches, description = [], ""
    for members in sorted(ranks.values(), key=lambda each: (len(each), min(each))):
        collectives = by_rank[members[0]]
        group = next(each for each in collectives.groups if each.name == name)
        call = collectives.calls[group.history[number - (group.last or 0) - 1]]
        branches.append(Branch(tuple(sorted(members)), call))
        description = group.description
    is_oldest = number == max(each.start for each in sides) > 1
    return Divergence(name, description, number, tuple(branches), is_oldest)
