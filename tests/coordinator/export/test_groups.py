"""The steps and readings that a report gives for its stack groups."""

from dataclasses import replace

import pytest

from hangwatch_coordinator.export.groups import group_documents
from hangwatch_coordinator.model.evidence import Exit
from hangwatch_coordinator.model.records import CallCounts
from hangwatch_coordinator.render.tree import facts, thread_title
from support.evidence import BACKWARD, GUARDED, ITEM, NOW, SLEEP, gpu, job, judge, rank, thread


def groups_of(*ranks):
    diagnosis = judge(job(*ranks))
    return group_documents(diagnosis, diagnosis.fault)


def training(step, read_ago_s, **fields):
    made = rank(ITEM, 0, step=step, call_counts=CallCounts(NOW, NOW - 1, 0.0, 0), **fields)
    made.process.counters[0].changed_at = NOW - read_ago_s
    return made


def test_ranks_in_lockstep_at_a_death_have_the_newest_step_with_its_age():
    dead = training(128, 50, exit=Exit(7, NOW - 1, -11))
    assert [facts(group) for group in groups_of(dead, training(306, 12))] == [
        "process ended, step 306 (11 s old)",
        "working, step 306 (12 s old)",
    ]


def test_the_ranks_of_a_hang_keep_their_own_steps_which_do_not_age():
    waiting = (rank(BACKWARD, 40, step=7) for _ in range(2))
    groups = groups_of(*waiting, rank(GUARDED, 40, step=8))
    assert [facts(group) for group in groups] == ["waiting, step 8", "waiting, step 7"]


def computed(ago_s):
    reading = gpu("computing", 60)
    reading.active_at = NOW - ago_s
    return (reading,)


@pytest.mark.parametrize(
    ("activity", "still_s", "read_ago_s", "is_shown"),
    [
        ("waiting", 3, 3.5, False),
        ("waiting", 3, 2.5, False),
        ("waiting", 3, 0.5, True),
        ("working", 0, 3.5, True),
        ("working", 0, 28, False),
    ],
    ids=["before a wait", "a mean into a wait", "in a wait", "current", "old"],
)
def test_a_group_shows_only_current_readings_of_gpus(activity, still_s, read_ago_s, is_shown):
    diagnosis = judge(job(rank(ITEM, 0, gpus=computed(read_ago_s))))
    assessment = diagnosis.assessments[0]._replace(activity=activity, since=NOW - still_s)
    (group,) = group_documents(replace(diagnosis, assessments=[assessment]), None)
    assert ("320 W" in facts(group)) is is_shown


def test_a_group_has_the_ages_of_its_oldest_readings():
    ranks = [rank(ITEM, 0, step=7, main={"busy": True}) for _ in range(2)]
    ranks[1].process.main_thread.confirmed_at = NOW - 20
    ranks[1].process.counters[0].changed_at = NOW - 12
    assert [facts(group) for group in groups_of(*ranks)] == [
        "working, step 7 (12 s old), stack 20 s old"
    ]


def test_the_stack_of_another_thread_has_its_own_age():
    helper = thread(SLEEP, 40, id=2, name="logger", confirmed_at=NOW - 25)
    (group,) = groups_of(rank(ITEM, 0, main={"busy": True}, threads=[helper]))
    assert (group["stack_age_s"], group["others"][0]["stack_age_s"]) == (0, 25)
    assert thread_title(group["others"][0]).endswith(", stack 25 s old")
