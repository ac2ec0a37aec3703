"""A seeded sample of what `python -m benchmarks.generated_jobs` runs in full."""

from support.generated_jobs import score


def test_no_healthy_job_raises_an_alarm_and_no_certain_verdict_is_wrong():
    counts, wrong = score(range(150))
    assert counts["quiet"] > 20 and counts[True, "certain", True] > 40
    assert not {"false alarm", (True, "certain", False), (False, "certain", False)} & wrong.keys()
    assert sum(len(seeds) for outcome, seeds in wrong.items() if outcome[0] is True) <= 2


def test_a_call_that_was_only_predicted_badly_is_no_certain_departure():
    assert (True, "certain", False) not in score([103308])[1]


def test_a_rank_without_a_record_outside_the_stuck_group_leaves_a_skip_certain():
    assert score([200241])[0][False, "certain", True] == 1
