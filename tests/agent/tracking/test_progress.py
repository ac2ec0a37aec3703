"""When standing counts, or readings that show no work, put a rank's progress in doubt."""

import pytest

from hangwatch_agent.probe.facts import Counts, Pause
from hangwatch_agent.tracking.ranks.progress import Progress


class Rank:
    """A rank whose counts move and pause as told."""

    def __init__(self):
        self.progress, self.now, self.changes = Progress(100.0, self.is_silent), 100.0, 0

    def is_silent(self, now):
        return now > self.now + 4

    def pause(self, *lengths_s):
        for length_s in lengths_s:
            self.now, self.changes = self.now + length_s, self.changes + 1
            self.stand(0, [Pause(self.now, length_s)])
        return self

    def train(self, seconds):
        return self.pause(*[0.25] * (4 * seconds))

    def stand(self, seconds, pauses=()):
        counts = Counts(self.changes, self.changes, self.changes, self.now, self.now + seconds)
        self.progress.take_counts(counts, list(pauses))
        return self.progress.counts_stand


def test_counts_that_never_moved_say_nothing():
    rank = Rank()
    assert not rank.stand(60) and not rank.progress.counts_advance(rank.now + 60)


def test_a_job_of_quick_steps_is_in_doubt_at_once_whatever_its_start_was_like():
    rank = Rank().pause(2, 1, 3, 1).train(4)
    assert (rank.stand(0.2), rank.stand(0.36), rank.progress.usual_pause_s) == (False, True, 0)


def test_a_pause_is_usual_only_once_it_has_repeated():
    rank = Rank().train(5).pause(4).train(20).pause(90).train(20)
    assert rank.progress.usual_pause_s == 0
    assert rank.pause(4).train(20).progress.usual_pause_s == 4
    assert (rank.stand(5), rank.stand(7)) == (False, True)
    assert rank.train(300).progress.usual_pause_s == 0


def test_long_steps_are_learned_and_still_looked_into():
    rank = Rank().pause(200, 200, 200)
    assert (rank.progress.usual_pause_s, rank.stand(9), rank.stand(11)) == (200, False, True)


def test_a_silent_probe_shows_no_progress():
    rank = Rank().train(5)
    assert rank.progress.counts_advance(rank.now + 1) and not rank.progress.counts_advance(
        rank.now + 5
    )


def test_time_under_sigstop_is_no_standstill():
    rank = Rank().train(5)
    rank.progress.discount(60, rank.now + 60)
    assert not rank.stand(60.1)


def read_each_second(seconds):
    """W is for work, . for sleep, and p for polling."""
    progress = Progress(0, lambda now: False)
    for now, kind in enumerate(seconds, 1):
        progress.take_reading(now, works=kind == "W", is_quiet=kind == ".")
    return progress, len(seconds)


@pytest.mark.parametrize(
    ("seconds", "is_in_unusual_pause"),
    [
        pytest.param("WWW", False, id="working"),
        pytest.param("WWW.", True, id="a pause begins"),
        pytest.param("Wppp", True, id="polling"),
        pytest.param("W...W...", True, id="one long step is no rhythm"),
        pytest.param("W..." * 4, False, id="long steps"),
        pytest.param("W..." * 4 + "..", True, id="a pause among long steps"),
        pytest.param("W..." * 3 + "W" * 8 + ".", True, id="a slow start is forgotten"),
    ],
)
def test_without_counts_the_readings_tell_which_pauses_are_usual(seconds, is_in_unusual_pause):
    progress, now = read_each_second(seconds)
    assert progress.is_in_unusual_pause(now) == is_in_unusual_pause


def test_a_suspension_is_no_part_of_a_pause():
    progress, now = read_each_second("WW...")
    progress.discount(600, until=now + 600)
    assert progress.idle_s(now + 600) == 3


def test_sparse_readings_that_miss_the_pauses_do_not_unlearn_long_steps():
    progress, now = read_each_second("W..." * 4)
    for later in (1, 5, 9, 13):
        progress.take_reading(now + later, works=True, is_quiet=False)
    progress.take_reading(now + 16, works=False, is_quiet=True)
    assert not progress.is_in_unusual_pause(now + 16)


def test_pauses_before_the_first_call_are_not_usual_for_the_counts():
    rank = Rank()
    rank.progress, _ = read_each_second("W..." * 4)
    assert rank.pause(0.2).stand(0.4)


def test_pauses_that_were_reported_as_faults_never_become_usual():
    rank = Rank().train(5)
    for _ in range(3):
        rank.progress.note_fault(rank.now + 35)
        rank.pause(40).train(5)
    assert rank.progress.usual_pause_s == 0
    assert rank.pause(40, 40, 40).progress.usual_pause_s == 40
