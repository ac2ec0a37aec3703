"""The clocks of a thread, on built readings."""

import pytest

from hangwatch_agent.linux.procfs import Schedule
from hangwatch_agent.linux.readings import ThreadReading
from hangwatch_agent.stacks.source import Frame
from hangwatch_agent.tracking.processes.thread import ThreadTracker

HERE, THERE = ((Frame("train.py", line, "train"),) for line in (1, 2))


def reading(run_s=0.0, queued_s=0.0, turns=1, io_bytes=1):
    return ThreadReading(Schedule(run_s, queued_s, turns), io_bytes)


@pytest.fixture
def thread():
    thread = ThreadTracker(1, at=100)
    thread.observe(reading(), 100)
    return thread


@pytest.mark.parametrize(
    ("later", "ran", "busy", "moved_data"),
    [
        pytest.param(reading(), False, False, False, id="asleep"),
        pytest.param(reading(0.01, turns=9), True, False, False, id="polling"),
        pytest.param(reading(0.5, turns=9), True, True, False, id="working"),
        pytest.param(reading(0.05, 0.9, turns=9), True, True, False, id="starved"),
        pytest.param(reading(0.01, turns=9, io_bytes=200), True, False, False, id="logging"),
        pytest.param(reading(0.01, turns=9, io_bytes=1 << 20), True, False, True, id="writing"),
    ],
)
def test_what_counts_as_work(thread, later, ran, busy, moved_data):
    thread.observe(later, 101)
    assert (thread.ran_at == 101, thread.busy_at == 101) == (ran, busy)
    assert (thread.io_at == 101) == moved_data


def test_sparse_readings_do_not_thin_out_a_burst_of_work(thread):
    thread.observe(reading(0.5, turns=2), 120)
    assert thread.busy_at == 120


def test_work_from_before_a_thread_was_followed_is_not_dated_to_now(thread):
    thread.observe(reading(0.5, turns=2), 120, is_continuous=False)
    assert thread.busy_at == 0


def test_a_stack_stays_current_only_while_the_thread_does_not_run(thread):
    thread.take(HERE, 103)
    thread.observe(reading(), 104)
    assert (thread.frozen_since, thread.confirmed_at) == (100, 104)
    thread.observe(reading(0.001, turns=2), 105)
    thread.observe(reading(0.001, turns=2), 106)
    assert thread.confirmed_at == 104


def test_coming_back_to_a_place_is_polling_unless_there_was_work_between(thread):
    for at, stack in enumerate([HERE, THERE, HERE], 101):
        thread.take(stack, at)
    assert (thread.place_since, thread.frozen_since) == (101, 103)
    thread.forget_places()
    thread.take(THERE, 104)
    assert thread.place_since == 104


def test_a_suspension_neither_counts_as_standing_still_nor_freshens_the_stack(thread):
    thread.take(HERE, 101)
    thread.observe(reading(), 105)
    thread.discount(600, until=705)
    assert (thread.confirmed_at, thread.busy_at) == (105, 0)
    thread.take(HERE, 706)
    assert (thread.place_since, thread.frozen_since) == (700, 700)
