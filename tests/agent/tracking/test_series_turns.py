"""How often the ranks of a node without the probe are sampled."""

import pytest

from hangwatch_agent.tracking.jobs.series_plan import SeriesTurns


def series(ranks, waiting_at, seconds):
    """When each began, and of which rank."""
    turns, begun = SeriesTurns(), []
    for now in range(seconds):
        if turns.is_due(now):
            begun.append((now, turns.begin(ranks, now)))
            turns.take(waiting_at(now), now)
    return begun


@pytest.mark.parametrize("ranks", [2, 4, 8, 16])
def test_each_rank_has_a_turn_before_the_series_become_rare(ranks):
    begun = series(ranks, lambda now: 0.2, 1000)
    assert {rank for _, rank in begun[:ranks]} == set(range(ranks))
    assert begun[ranks - 1][0] <= 13 * ranks
    assert 17 < begun[-1][0] - begun[-2][0] < 300 / ranks


def test_more_waiting_brings_all_ranks_a_turn_at_once():
    begun = series(4, lambda now: 0.2 if now < 600 else 0.35, 660)
    assert {rank for at, rank in begun if at >= 600} == {0, 1, 2, 3}


def test_ranks_that_hardly_wait_need_no_first_turn_each():
    (first, _), (second, _), (third, _), *_ = series(8, lambda now: 0.02, 100)
    assert (second - first, third - second) == (13, 34)


def test_shares_that_vary_keep_the_series_frequent():
    begun = series(2, lambda now: 0.2 + now % 3 / 8, 1000)
    assert len(begun) == 1000 / 4
