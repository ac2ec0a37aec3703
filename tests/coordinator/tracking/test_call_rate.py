"""Which changes in a job's rate of calls count as a sudden fall."""

import pytest

from hangwatch_coordinator.model.records import CallCounts
from hangwatch_coordinator.tracking.pace.call_rate import CallRate


def falls_after(rates):
    """`rates` gives the number of calls in each second."""
    meter, issued = CallRate(), 0
    for second, rate in enumerate(rates):
        issued += rate
        meter.follow(CallCounts(second, second, issued=issued))
    return meter.falls()


def test_a_sudden_fall_is_known_for_as_long_as_the_job_stays_slow():
    assert falls_after([30] * 7 + [20] * 3600) == (pytest.approx(1 / 3),)


def test_a_few_steady_seconds_are_enough_to_fall_from():
    assert falls_after([1, 13, 10, 10, 10, 8] + [7, 6] * 30) == (pytest.approx(1 / 3, abs=0.06),)


def test_a_few_uneven_seconds_are_enough_to_fall_from():
    assert falls_after([1, 12, 10, 8, 12, 8, 11] + [7, 6] * 30) == (pytest.approx(1 / 3, abs=0.06),)


def test_windows_that_span_the_change_do_not_split_the_fall():
    assert falls_after([1, 20, 20, 20, 18, 16] + [13] * 30) == (pytest.approx(1 / 3, abs=0.03),)


def test_a_fall_is_forgotten_once_the_job_has_recovered():
    assert falls_after([30] * 10 + [20] * 30 + [30] * 20) == ()


def test_a_gradual_decline_is_no_fall():
    assert falls_after(range(300, 100, -1)) == ()


def test_a_burst_of_calls_at_start_up_is_no_level_to_fall_from():
    assert falls_after([0, 0, 200] + [20] * 30) == ()
