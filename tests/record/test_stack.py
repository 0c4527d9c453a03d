from hypothesis import given
from hypothesis import strategies as st

from pytest_torchcrash.record.stack import MAX_BOTTOM, MAX_TOP, fold


def unfolded(stack):
    return list(stack.top + stack.cycle * stack.repeats + stack.bottom)


def test_a_recursion_folds_into_top_cycle_and_bottom():
    stack = fold(["leaf", *"abc" * 30_000, "trigger", "main"])
    assert (stack.top, stack.cycle, stack.repeats) == (("leaf",), ("a", "b", "c"), 30_000)
    assert (stack.bottom, stack.depth, stack.omitted) == (("trigger", "main"), 90_003, 0)


def test_the_cycle_is_the_same_wherever_the_stack_ran_out():
    cycles = {fold([*("abcd" * 500)[cut:], "main"]).cycle for cut in range(4)}
    assert cycles == {tuple("abcd")}


def test_a_short_repetition_is_left_alone():
    assert fold(list("aaabab")).top == tuple("aaabab")


@given(
    top=st.lists(st.integers(100, 200), max_size=40),
    cycle=st.lists(st.integers(0, 9), min_size=1, max_size=40),
    repeats=st.integers(0, 400),
    bottom=st.lists(st.integers(100, 200), max_size=100),
)
def test_folding_a_regular_recursion_loses_nothing(top, cycle, repeats, bottom):
    frames = top + cycle * repeats + bottom
    stack = fold(frames)
    assert unfolded(stack) == frames
    if repeats >= 200:
        assert len(stack.frames) <= len(top) + 2 * len(cycle) + len(bottom)


@given(st.randoms(use_true_random=True))
def test_a_recursion_without_a_period_keeps_its_frames_and_its_bottom(random):
    stack = fold([random.choice("abc") for _ in range(3000)] + ["trigger"])
    assert (sorted(stack.cycle), stack.regular) == (["a", "b", "c"], False)
    assert (stack.bottom, stack.depth) == (("trigger",), 3001)


def test_a_deep_stack_with_no_recursion_keeps_both_ends():
    stack = fold(range(5000))
    assert (stack.top[0], stack.bottom[-1]) == (0, 4999)
    assert stack.omitted == 5000 - MAX_TOP - MAX_BOTTOM
