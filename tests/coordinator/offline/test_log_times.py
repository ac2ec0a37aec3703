"""The order of events in logs, whose times mostly lack the year."""

import pytest

from hangwatch_coordinator.offline.logs.times import seconds_between, time_in
from support.analyzing import analyzed, timed_out, verdict, watchdog


@pytest.mark.parametrize(
    ("first", "second", "gap_s"),
    [
        ("E1231 23:59:57", "E101 00:00:02", 5),
        ("E0101 00:00:02", "W1231 23:59:57", -5),
        ("2025-12-31 23:59:57", "E0101 00:00:02", 5),
        ("E1231 23:59:57", "2031-01-01T00:00:02", 5),
        ("E0228 23:59:57", "E0301 00:00:02", 5),
        ("E0228 23:59:57", "E0229 00:00:02", 5),
        ("2028-02-28 23:59:57", "E0301 00:00:02", 5 + 86_400),
        ("2025-06-01 12:00:00", "2026-06-01 12:00:00", 365 * 86_400),
        ("E1341 00:00:00", "E0101 00:00:00", None),
    ],
)
def test_a_time_without_a_year_is_of_the_year_nearest_to_the_other(first, second, gap_s):
    assert seconds_between(time_in(first), time_in(second)) == gap_s


@pytest.mark.parametrize("is_one_file", [True, False])
def test_an_error_on_new_years_eve_comes_before_the_timeouts_of_january(tmp_path, is_one_file):
    error = "Process group watchdog thread terminated with exception: CUDA error: illegal access"
    before = watchdog(2, error, at="23:59:57").replace("E1206", "E1231")
    after = "".join(timed_out(rank, at="00:09:57") for rank in (0, 1)).replace("E1206", "E101")
    files = {"job.out": before + after} if is_one_file else {"a.out": after, "b.out": before}
    assert verdict(analyzed(tmp_path, files)) == ("death", "exit", [(2, None)])
