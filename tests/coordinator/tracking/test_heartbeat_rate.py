"""The coordinator asks for fewer heartbeats when they cost more than it can spare."""

import pytest

from hangwatch_coordinator.tracking.heartbeat_rate import HeartbeatRate


def after(*costs_ms):
    rate = HeartbeatRate()
    for cost_ms in costs_ms:
        for _ in range(4000):
            rate.measure(cost_ms / 1000)
    return rate


@pytest.mark.parametrize(("cost_ms", "interval_s"), [(0.3, 14), (0.6, 21), (0.8, 28), (50, 41)])
def test_dear_heartbeats_come_less_often(cost_ms, interval_s):
    assert after(cost_ms).interval_s(8192) == interval_s


def test_a_few_agents_report_each_second_whatever_that_costs():
    assert after(50).interval_s(199) == 1


def test_a_cost_at_the_limit_does_not_make_the_interval_swing():
    assert after(0.43, 0.4).interval_s(8192) == after(0.43).interval_s(8192) == 21
    assert after(0.43, 0.28).interval_s(8192) == 14


def test_a_few_dear_heartbeats_do_not_change_it():
    rate = HeartbeatRate()
    for _ in range(100):
        rate.measure(0.01)
    assert rate.interval_s(8192) == 14
