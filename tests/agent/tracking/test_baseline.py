"""Where a rank is usually found."""

from hangwatch_agent.stacks.source import Frame
from hangwatch_agent.tracking.ranks.baseline import StackBaseline

STEP, HANG = ((Frame("train.py", line, "train"),) for line in (1, 2))


def test_a_sample_counts_only_once_the_rank_has_worked_well_after_it():
    baseline = StackBaseline()
    baseline.add_sample(STEP, 100)
    baseline.add_sample(HANG, 110)
    baseline.confirm_healthy(111)
    assert (baseline.samples, baseline.visits(STEP), baseline.visits(HANG)) == (1, 1, 0)


def test_a_long_pause_does_not_become_the_usual_place():
    baseline = StackBaseline()
    for at in range(100):
        baseline.add_sample(HANG, at)
    baseline.confirm_healthy(200)
    assert baseline.visits(HANG) == 3


def test_it_stops_asking_for_samples_and_keeps_the_commonest_places():
    baseline = StackBaseline()
    assert baseline.wants_samples
    for line in range(1000):
        baseline.add_sample(STEP, line)
        baseline.add_sample((Frame("other.py", line, "f"),), line)
        baseline.confirm_healthy(line + 10)
    assert (baseline.wants_samples, baseline.visits(STEP)) == (False, 1000)
