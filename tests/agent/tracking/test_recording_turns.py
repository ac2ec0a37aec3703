"""How often the ranks of a node without the probe are recorded."""

import pytest

from hangwatch_agent.tracking.jobs.recording_turns import RecordingTurns


def recordings(ranks, waiting_at, seconds):
    """When each began, and of which rank."""
    turns, begun = RecordingTurns(), []
    for now in range(seconds):
        if turns.is_due(now):
            begun.append((now, turns.begin(ranks, now)))
            turns.take(waiting_at(now), now)
    return begun


@pytest.mark.parametrize("ranks", [2, 4, 8, 16])
def test_each_rank_has_a_turn_before_the_recordings_become_rare(ranks):
    begun = recordings(ranks, lambda now: 0.2, 1000)
    assert {rank for _, rank in begun[:ranks]} == set(range(ranks))
    assert begun[ranks - 1][0] <= 13 * ranks
    assert 17 < begun[-1][0] - begun[-2][0] < 300 / ranks


def test_more_waiting_brings_all_ranks_a_turn_at_once():
    begun = recordings(4, lambda now: 0.2 if now < 600 else 0.35, 660)
    assert {rank for at, rank in begun if at >= 600} == {0, 1, 2, 3}


def test_shares_that_vary_keep_the_recordings_frequent():
    begun = recordings(2, lambda now: 0.2 + now % 3 / 8, 1000)
    assert len(begun) == 1000 / 4
