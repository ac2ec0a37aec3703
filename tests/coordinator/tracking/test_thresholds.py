"""A pause that ends well raises the threshold that it ran against, for a while, and no other."""

import pytest

from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.model.records import CallCounts
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.tracking.thresholds import LearnedThresholds
from support.evidence import BACKWARD, GUARDED, ITEM, LOADER, NOW, PLAIN, SLEEP, job, rank

TRAINED = {"healthy_samples": 9}


def working(**fields):
    return rank(PLAIN, 0, main={"busy": True}, **TRAINED, **fields)


def sleeping(still_s):
    return rank(BACKWARD, still_s, **TRAINED), rank(SLEEP, still_s)


def show(thresholds, *ranks, now=NOW):
    thresholds.learn(diagnose(job(*ranks), thresholds.current, now))
    return thresholds.current


def after(*pauses, **fields):
    thresholds = LearnedThresholds(Thresholds())
    for ranks in pauses:
        show(thresholds, *ranks)
        show(thresholds, working(**fields), working(**fields))
    return thresholds


@pytest.mark.parametrize(
    ("pauses_s", "expected_s"),
    [
        ([10], 30),
        ([28], 42),
        ([28, 25], 42),
        ([28, 40], 60),
        ([28, 40, 58, 86, 128, 190, 280], 300),
    ],
)
def test_it_rises_within_bounds(pauses_s, expected_s):
    assert after(*map(sleeping, pauses_s)).current == Thresholds(stall_after_s=expected_s)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ((working(), rank(LOADER, 400)), {"busy_after_s": 600}),
        ((rank(BACKWARD, 3.5, **TRAINED), rank(GUARDED, 3.5)), {"confirm_after_s": 5.25}),
        (
            (
                rank(ITEM, 28, on="spinning", visits=3, **TRAINED),
                rank(PLAIN, 28, on="spinning", **TRAINED),
            ),
            {"stall_after_s": 42},
        ),
    ],
    ids=["blocked beside work", "a deadlock that was not yet due", "a deadlock without proof"],
)
def test_it_raises_the_one_that_applied(ranks, expected):
    assert after(ranks).current == Thresholds(**expected)


def test_a_reported_fault_teaches_nothing_even_by_its_beginning_or_end():
    thresholds = LearnedThresholds(Thresholds())
    show(thresholds, *sleeping(29))
    show(thresholds, *sleeping(200))
    show(thresholds, rank(BACKWARD, 400, **TRAINED), working())
    assert show(thresholds, working(), working()) == Thresholds()


def test_a_pause_is_forgotten_after_some_hours():
    thresholds = after(sleeping(28))
    assert show(thresholds, working(), working(), now=NOW + 3600).stall_after_s == 42
    assert show(thresholds, working(), working(), now=NOW + 4 * 3600) == Thresholds()


@pytest.mark.parametrize(
    ("fields", "expected_s"),
    [
        ({}, 690),
        ({"on": "computing"}, 540),
        ({"on": "computing", "call_counts": CallCounts(NOW, NOW, timeout_s=7200)}, 690),
        ({"call_counts": CallCounts(NOW, NOW, timeout_s=60)}, 480),
    ],
    ids=["gloo's default", "NCCL's default", "a long timeout", "never below the option"],
)
def test_a_learned_threshold_stays_below_the_groups_timeout(fields, expected_s):
    evaluation = working(), rank(BACKWARD, 460)
    assert after(evaluation, **fields).current.busy_after_s == expected_s
