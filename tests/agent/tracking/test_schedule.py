"""Which row of the schedule applies to a real rank, and what the rows promise."""

import pytest

from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.schedule import SCHEDULE, Every, State
from hangwatch_proto import pacing
from support.nodes import ASLEEP

POLLS = "import time; print('ready')\nwhile True: time.sleep(0.05)"
COUNTS_SLOWLY = """
    import time
    def wait():
        for step in range(1 << 30):
            time.sleep(0.05)
    print("ready"); wait()
"""
WITH_A_POLLING_WORKER = """
    import os, select, signal, time
    if os.fork():
        print("ready"); signal.pause()
    while not select.select([0], [], [], 0.05)[0]:
        pass
    time.sleep(1000)
"""


def test_an_interval_grows_with_the_state_between_its_bounds():
    assert [Every(2, 60, 0.1).after(lasted_s) for lasted_s in (3, 40, 1000)] == [2, 4, 60]
    assert Every(3).after(1000) == 3


@pytest.mark.parametrize("state", State)
def test_no_row_lets_the_coordinator_lose_sight_of_a_rank(state):
    row, day_s = SCHEDULE[state], 86_400
    assert row.round.after(day_s) <= 3 and row.reading.after(day_s) < 9
    if state in (State.PAUSED, State.LOOPING, State.HUNG, State.SERVING):
        assert row.dump.after(day_s) + row.round.after(day_s) < pacing.STACK_FRESH_S


@pytest.mark.parametrize(
    ("source", "state"),
    [(ASLEEP, State.ASLEEP), (POLLS, State.HUNG), (COUNTS_SLOWLY, State.LOOPING)],
    ids=["asleep", "polls", "counts"],
)
def test_a_rank_that_shows_no_work_gets_the_row_for_what_it_does(watched, source, state):
    rank = watched.start(source)
    watched.until(lambda: (tracker := watched.tracker(rank)) and tracker.state is state)


def test_a_worker_that_only_wakes_is_dumped_again_once_it_waits_elsewhere(watched, monkeypatch):
    monkeypatch.setattr(schedule, "CHILD_DUMP_AFTER_S", 0)
    for state, row in SCHEDULE.items():
        monkeypatch.setitem(SCHEDULE, state, row._replace(child_dump=Every(0.3, 1000)))
    rank = watched.start(WITH_A_POLLING_WORKER)
    (worker,) = watched.until(lambda: (t := watched.tracker(rank)) and list(t.children))
    watched.until(lambda: worker.main.stack and worker.observed_at > worker.attempted_at + 1)
    print(file=rank.stdin, flush=True)
    watched.until(lambda: worker.main.stack[0].line == 6)
