"""How often the ranks of a node without the probe are sampled."""

from itertools import pairwise

import pytest

from hangwatch_agent.tracking.jobs.series_plan import SeriesTurns


def series(ranks, waiting_at, seconds):
    """When each began, and of which rank."""
    turns, begun = SeriesTurns(), []
    for now in range(seconds):
        if turns.is_due(now):
            for rank in turns.begin(ranks, now):
                begun.append((now, rank))
                turns.take(waiting_at(now), now)
    return begun


@pytest.mark.parametrize("ranks", [2, 4, 8, 16])
def test_each_rank_has_a_turn_before_the_series_become_rare(ranks):
    begun = series(ranks, lambda now: 0.2, 1000)
    assert {rank for _, rank in begun[:ranks]} == set(range(ranks))
    assert begun[ranks - 1][0] <= 13 * ranks
    assert 17 < begun[-1][0] - begun[-2][0] < 300 / ranks


@pytest.mark.parametrize(("ranks", "at_once"), [(4, 4), (8, 8), (16, 8)])
def test_far_more_waiting_brings_the_ranks_one_turn_at_once(ranks, at_once):
    begun = series(ranks, lambda now: 0.2 if now < 600 else 0.35, 700)
    first = min(at for at, _ in begun if at >= 600)
    assert len({rank for at, rank in begun if at == first + 1}) == at_once
    assert len(begun) - len({at for at, _ in begun}) == at_once - 1


@pytest.mark.parametrize("waiting", [0.05, 0.27])
def test_another_surprise_brings_each_rank_a_turn_soon(waiting):
    begun = series(4, lambda now: 0.2 if now < 600 else waiting, 660)
    assert {rank for at, rank in begun if at >= 600} == {0, 1, 2, 3}
    assert len({at for at, _ in begun}) == len(begun)


def test_ranks_that_hardly_wait_need_no_first_turn_each():
    (first, _), (second, _), (third, _), *_ = series(8, lambda now: 0.02, 100)
    assert (second - first, third - second) == (13, 34)


def test_shares_that_vary_keep_the_series_frequent():
    begun = series(2, lambda now: 0.2 + now % 3 / 8, 1000)
    assert max(later - at for (at, _), (later, _) in pairwise(begun)) == 4
    assert len(begun) < 1000 / 4 + 5
