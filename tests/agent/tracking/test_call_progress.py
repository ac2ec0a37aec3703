"""When standing counts put a rank's progress in doubt."""

from hangwatch_agent.probe.facts import Counts, Pause
from hangwatch_agent.tracking.ranks.call_progress import CallProgress


class Rank:
    """A rank whose counts move and pause as told."""

    def __init__(self):
        self.progress, self.now, self.changes = CallProgress(), 100.0, 0

    def pause(self, *lengths_s):
        for length_s in lengths_s:
            self.now, self.changes = self.now + length_s, self.changes + 1
            self.stand(0, [Pause(self.now, length_s)])
        return self

    def train(self, seconds):
        return self.pause(*[0.25] * (4 * seconds))

    def stand(self, seconds, pauses=()):
        counts = Counts(self.changes, self.changes, self.changes, self.now, self.now + seconds)
        self.progress.update(counts, list(pauses))
        return self.progress.stands


def test_counts_that_never_moved_say_nothing():
    rank = Rank()
    assert not rank.stand(60) and not rank.progress.advances(rank.now + 60)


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
    assert rank.progress.advances(rank.now + 1) and not rank.progress.advances(rank.now + 5)


def test_time_under_sigstop_is_no_standstill():
    rank = Rank().train(5)
    rank.progress.discount(60, rank.now + 60)
    assert not rank.stand(60.1)
