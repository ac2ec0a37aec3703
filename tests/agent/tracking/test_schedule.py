"""When stacks are taken."""

import pytest

from hangwatch_agent.tracking.ranks.schedule import DumpSchedule, detour_interval_s


def test_a_rank_that_works_outside_its_collectives_is_sampled_less_and_less():
    assert [detour_interval_s(1000, 1000 - ago) for ago in (1, 3, 40, 600)] == [None, 2, 4, 60]
    assert detour_interval_s(1000, 0) is None


def scheduled(seconds):
    """After one reading a second: W for work, . for sleep, p for polling."""
    schedule = DumpSchedule(0)
    for now, kind in enumerate(seconds, 1):
        schedule.observe(now, lively=kind == "W", quiet=kind == ".")
    return schedule, len(seconds)


@pytest.mark.parametrize(
    ("seconds", "interval_s"),
    [
        pytest.param("WWW", None, id="working"),
        pytest.param("WWW.", 1, id="a pause begins"),
        pytest.param("W" + "." * 20, 2, id="it lasts"),
        pytest.param("W" + "." * 100, 5, id="it has lasted"),
        pytest.param("Wppp", 2, id="polling"),
        pytest.param("W...W...", 1, id="one long step is no rhythm"),
        pytest.param("W..." * 4, None, id="long steps"),
        pytest.param("W..." * 4 + "..", 1, id="a pause among long steps"),
        pytest.param("W..." * 3 + "W" * 8 + ".", 1, id="a slow start is forgotten"),
    ],
)
def test_the_interval_between_dumps(seconds, interval_s):
    schedule, now = scheduled(seconds)
    assert schedule.interval_s(now, moving=False) == interval_s


def test_a_suspension_is_no_part_of_a_pause():
    schedule, now = scheduled("WW...")
    schedule.discount(600, until=now + 600)
    assert schedule.calm_s(now + 600) == 3


def test_sparse_readings_that_miss_the_pauses_do_not_unlearn_long_steps():
    schedule, now = scheduled("W..." * 4)
    for later in (1, 5, 9, 13):
        schedule.observe(now + later, lively=True, quiet=False)
    schedule.observe(now + 16, lively=False, quiet=True)
    assert not schedule.in_doubt(now + 16)
