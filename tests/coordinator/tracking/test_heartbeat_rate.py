"""The coordinator asks for fewer heartbeats when they cost more than it can spare."""

import pytest

from hangwatch_coordinator.tracking.heartbeat_rate import HeartbeatRate


def after(*costs_ms):
    rate = HeartbeatRate()
    for cost_ms in costs_ms:
        rate.measure(5000, 5 * cost_ms)
    return rate


@pytest.mark.parametrize(("cost_ms", "interval_s"), [(0.3, 14), (0.8, 21), (1.1, 28), (50, 41)])
def test_dear_heartbeats_come_less_often(cost_ms, interval_s):
    assert after(cost_ms).interval_s(8192) == interval_s


def test_a_few_agents_report_each_second_whatever_that_costs():
    assert after(50).interval_s(199) == 1


def test_a_cost_at_the_limit_does_not_make_the_interval_swing():
    assert after(0.6, 0.55).interval_s(8192) == after(0.6).interval_s(8192) == 21
    assert after(0.6, 0.4).interval_s(8192) == 14


def test_neither_a_few_dear_heartbeats_nor_other_work_change_it():
    rate = HeartbeatRate()
    rate.measure(100, 1.0)
    rate.measure(0, 60.0)
    rate.measure(5000, 1.0)
    assert rate.interval_s(8192) == 14
