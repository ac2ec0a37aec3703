"""The one assessment: old evidence, signals, visible progress, and the thread that trains."""

import pytest

from hangwatch_coordinator.explain.findings import explain
from hangwatch_coordinator.model.evidence import LoopCounter
from hangwatch_coordinator.model.records import CallCounts
from hangwatch_coordinator.model.stacks import Stack
from support.evidence import (
    BACKWARD,
    BARRIER,
    GUARDED,
    ITEM,
    NOW,
    PLAIN,
    SLEEP,
    alarm,
    job,
    judge,
    library,
    own,
    rank,
    thread,
    words,
)
from support.programs_of_calls import Op, loop, stuck_job

OLD = {"confirmed_at": NOW - 20}
TWO = (0, 1)


def activities(evidence):
    return [each.activity for each in judge(evidence).assessments]


def mismatch(still_s, **options):
    programs = [loop([Op(TWO, 11), Op(TWO, 12, "barrier", 0)], 30) for _ in TWO]
    del programs[1][40]
    return stuck_job(programs, still_s, **options)


def test_an_assessment_cannot_be_changed():
    with pytest.raises(AttributeError):
        judge(job(rank(BACKWARD), rank(GUARDED))).assessments[0].activity = "working"


def test_a_rank_with_an_old_stack_and_no_work_is_unknown_and_not_busy():
    evidence = job(rank(BACKWARD, 40), rank(BACKWARD, 40), rank(GUARDED, 40, main=OLD))
    assert activities(evidence) == ["waiting", "waiting", "unknown"]
    assert alarm(evidence) == ("stall", "unknown", [2])
    assert judge(evidence).fault.confidence == "likely"
    assert "too old" in words(evidence).summary


def test_the_kernel_and_the_gpu_still_speak_for_a_rank_with_an_old_stack():
    ranks = rank(PLAIN, 40, main=OLD | {"busy": True}), rank(ITEM, 40, main=OLD, on="spinning")
    assert activities(job(*ranks)) == ["working", "unknown"]


def test_ranks_that_keep_waking_raise_nothing_by_their_old_stacks():
    waking = OLD | {"ran_at": NOW, "system_call": "sleep"}
    assert alarm(job(*(rank(SLEEP, 400, main=waking) for _ in TWO))) is None


def test_records_prove_a_deadlock_though_a_stack_is_old():
    evidence = mismatch(40, run_ahead=3)
    evidence.ranks[1].process.main_thread.confirmed_at = NOW - 20
    assert alarm(evidence) == alarm(mismatch(40, run_ahead=3))


def test_the_ranks_of_a_suspended_job_do_not_work():
    evidence = job(*(rank(PLAIN, 0, main={"state": "T"}) for _ in TWO))
    evidence.resumed_at = NOW
    assert (judge(evidence).state, activities(evidence)) == ("suspended", ["blocked", "blocked"])


@pytest.mark.parametrize(("has_open_hang", "since"), [(True, NOW - 60), (False, NOW - 5)])
def test_a_wake_up_by_a_signal_does_not_reset_a_reported_hangs_clock(has_open_hang, since):
    evidence = job(*(rank(where, 60, main={"ran_at": NOW - 5}) for where in (BACKWARD, GUARDED)))
    evidence.has_open_hang = has_open_hang
    assert judge(evidence).fault.since == since


def test_a_wake_up_is_no_progress_while_the_record_shows_the_call_unfinished():
    evidence = mismatch(60)
    for each in evidence.ranks:
        each.gpus, each.process.threads = (), (thread(BARRIER, 60, ran_at=NOW - 5),)
    assert judge(evidence).fault.since == NOW - 60


def evaluation(waited_s, *, advanced_ago_s=2, **waiters):
    batch = LoopCounter("evaluate", "batch_idx", 812, NOW - advanced_ago_s, True, True)
    evaluating = rank(PLAIN, 0, main={"busy": True}, process={"counters": (batch,)})
    return job(evaluating, *(rank(BARRIER, waited_s, **waiters) for _ in TWO))


@pytest.mark.parametrize("waited_s", [490, 1500])
def test_a_rank_that_advances_is_no_stall_however_long_others_wait(waited_s):
    diagnosis = judge(evaluation(waited_s))
    assert (diagnosis.state, diagnosis.fault.is_due) == ("waiting", False)
    assert diagnosis.near_timeout is None


@pytest.mark.parametrize(
    ("waited_s", "advanced_ago_s", "is_stall"),
    [(490, 600, True), (490, 470, True), (1000, 470, False), (1000, 490, True)],
)
def test_it_is_a_stall_once_it_has_stopped_advancing(waited_s, advanced_ago_s, is_stall):
    evidence = evaluation(waited_s, advanced_ago_s=advanced_ago_s)
    assert alarm(evidence) == (("stall", "busy", [0]) if is_stall else None)


@pytest.mark.parametrize(
    ("timeout_s", "waiters", "named"),
    [
        (1800, {}, "torch's default timeout of 1,800 s"),
        (600, {"on": "spinning"}, "torch's default timeout of 600 s"),
        (
            3600,
            {"on": "spinning", "call_counts": CallCounts(NOW, NOW - 4000, timeout_s=3600)},
            "the process group's timeout of 3,600 s",
        ),
    ],
    ids=["gloo", "nccl", "its own"],
)
def test_a_warning_comes_shortly_before_the_groups_timeout(timeout_s, waiters, named):
    assert judge(evaluation(0.89 * timeout_s, **waiters)).near_timeout is None
    evidence = evaluation(0.95 * timeout_s, **waiters)
    warning = judge(evidence).near_timeout
    assert (warning.kind, warning.blamed, alarm(evidence)) == ("timeout", [0], None)
    assert warning.seconds_left == pytest.approx(0.05 * timeout_s)
    assert explain(warning, evidence).summary.endswith(f"ranks 1-2 have waited for nearly {named}.")


def test_an_autograd_hook_acts_for_the_thread_that_called_backward():
    started = library("threading.py", "_bootstrap")
    trainer = thread(Stack([*BACKWARD.frames[:-1], started]), 40, id=2)
    hook = thread(Stack([BARRIER.frames[0], own(7, "dist.barrier()", function="hook")]), 40, id=3)
    ranks = [rank(SLEEP, 900, threads=[hook, trainer]) for _ in TWO]
    for each in judge(job(*ranks)).assessments:
        assert (each.thread, each.activity) == (trainer, "waiting")
        assert each.stack.frames == hook.stack.frames + trainer.stack.frames
