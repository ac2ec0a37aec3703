"""A heartbeat that waited in a queue says nothing about the agent's clock."""

import pytest

from hangwatch_coordinator.ingest.agent_clock import AgentClock


def moved_s(delays_s, interval_s=14):
    """How far the mapping of the agent's time 100 moves, over heartbeats that come so late."""
    clock = AgentClock()
    before = clock.read(100, 500)[100]
    for number, delay_s in enumerate(delays_s, 1):
        times = clock.read(100 + number * interval_s, 500 + number * interval_s + delay_s)
    return times[100] - before


def test_a_few_rare_heartbeats_that_are_equally_late_do_not_move_the_clock():
    assert moved_s([6, 7, 6]) < 0.1


def test_slight_delays_do_not_count_towards_a_lag():
    assert moved_s([3, 1.5, 1.5, 1.5, 3]) < 0.1


def test_a_lag_that_stays_moves_the_clock():
    assert moved_s([6] * 4) == pytest.approx(6)
