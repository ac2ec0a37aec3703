"""Ranks as people read them."""

from hypothesis import given
from hypothesis import strategies as st

from hangwatch_coordinator.explain.wording import ranges


def test_ranges_are_cut_short_only_if_a_run_is_left_out():
    assert ranges([7, 0, 1, 2, 4, 6], 3) == "0-2,4,6-7"
    assert ranges([7, 0, 1, 2, 4, 6], 2) == "0-2,4,…"
    assert ranges([]) == ""


@given(st.lists(st.integers(0, 40), min_size=1))
def test_ranges_name_exactly_the_numbers_in_the_fewest_runs(numbers):
    runs = [list(map(int, run.split("-"))) for run in ranges(numbers, 40).split(",")]
    assert [n for run in runs for n in range(run[0], run[-1] + 1)] == sorted(set(numbers))
    assert not any(run[-1] + 1 in numbers for run in runs)
