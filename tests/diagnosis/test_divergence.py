"""Where histories of collectives part, and which ranks hold the others up."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_torchcrash.diagnosis.ranks import departures, divergence, laggards
from pytest_torchcrash.knowledge.collectives import GroupSetup, RecorderEntry, gather
from pytest_torchcrash.record.collectives import read_members, write_members
from pytest_torchcrash.record.stack import PythonFrame


def history(lines, name="all_reduce", unfinished=0, group="0", members=range(3)):
    entries = [
        RecorderEntry(
            group,
            number,
            f"nccl:{name}",
            4,
            (PythonFrame("train.py", line, "step"),),
            number <= len(lines) - unfinished,
            False,
        )
        for number, line in enumerate(lines, 1)
    ]
    return gather(entries, {group: GroupSetup("", list(members))})


@given(st.integers(2, 6), st.integers(3, 30), st.data())
def test_a_skipped_call_is_found_however_long_the_job_went_on(calls_in_a_step, steps, data):
    common = list(range(calls_in_a_step)) * steps
    at = data.draw(st.integers(0, len(common) - 2))
    odd = common[:at] + common[at + 1 :]
    found = divergence.first({0: history(common), 1: history(odd), 2: history(common)}, True)
    assert (found.number, [each.ranks for each in found.branches]) == (at + 1, [(1,), (0, 2)])


def test_one_collective_from_a_line_for_each_role_is_no_divergence():
    by_rank = {0: history([1, 5, 1, 5], "broadcast"), 1: history([1, 7, 1, 7], "broadcast")}
    assert divergence.first(by_rank, True) is None


def test_lines_alone_show_nothing_in_a_job_that_is_in_step():
    assert divergence.first({0: history([1, 2, 1]), 1: history([2, 1, 2])}, False) is None


def test_a_rank_that_never_called_or_left_no_word_holds_the_others_up():
    def found(by_rank):
        return [(each.rank, each.lag, each.behind.number) for each in laggards.find(by_rank)]

    waiting = history([1, 1, 1], unfinished=1)
    assert found({0: waiting, 1: history([1, 1]), 2: waiting}) == [(1, "not called", 3)]
    assert found({0: waiting, 1: waiting}) == [(2, "no word", 3)]
    assert found({0: waiting, 1: waiting, 2: waiting}) == []


@given(st.sets(st.integers(0, 200)))
def test_a_groups_members_read_as_they_were_written(ranks):
    assert read_members(write_members(sorted(ranks))) == ranks


def parted_at_the_end(*last_calls, before=(1, 1)):
    by_rank = {}
    for rank, (name, line) in enumerate(last_calls):
        calls = [*(("all_reduce", each) for each in before), (name, line)]
        entries = [
            RecorderEntry("0", at, name, 4, (PythonFrame("train.py", line, "step"),), True, False)
            for at, (name, line) in enumerate(calls, 1)
        ]
        by_rank[rank] = gather(entries, {})
    return divergence.first(by_rank, True), by_rank


def ranks_of(branches):
    return [rank for each in branches for rank in each.ranks]


def test_the_rank_that_calls_from_a_new_place_has_left_the_common_path():
    found = departures.newcomers(*parted_at_the_end(("all_reduce", 1), ("broadcast", 5)))
    assert ranks_of(found) == [1]


def test_of_two_new_calls_the_one_that_a_rank_at_a_barrier_has_passed_is_out_of_step():
    parted, by_rank = parted_at_the_end(("broadcast", 5), ("barrier", 6))
    assert departures.newcomers(parted, by_rank) == []
    assert ranks_of(departures.passed_by(parted)) == [0]


def test_nothing_chooses_between_two_new_calls():
    new = parted_at_the_end(("broadcast", 5), ("all_gather", 7))
    barrier_first = parted_at_the_end(("barrier", 5), ("all_gather", 7))
    for parted, by_rank in (new, barrier_first):
        assert departures.newcomers(parted, by_rank) == departures.passed_by(parted) == []
        assert departures.minority(parted) == []
