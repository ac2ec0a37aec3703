"""Which part of a job's wall time each second counts towards."""

import json
from dataclasses import replace

import pytest

from hangwatch_coordinator.model.findings import Finding
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind, State
from support.evidence import NOW, exited, own, rank, stack
from support.evidence import job as job_of
from support.scripted_jobs import (
    BACKWARD,
    BARRIER,
    C10D_BARRIER,
    EPOCHS,
    EVALUATE,
    FORWARD,
    IMPORT,
    ITEM,
    LOAD,
    MODEL,
    NOW_AND_THEN,
    REDUCE,
    SAVE,
    STEP,
    UNKNOWN,
    WRITE,
    ScriptedJob,
    in_loop,
    steps,
)

START = [(8, IMPORT)]


def assert_parts(job, **expected):
    """Each part must be right to 3% of the wall time, and those not named count as 0."""
    spent = job.time_spent()
    parts, whole_s = spent["time_s"], spent["duration_s"]
    assert sum(parts.values()) == pytest.approx(whole_s)
    assert parts == pytest.approx(dict.fromkeys(parts, 0) | expected, abs=0.03 * whole_s)
    return spent


def test_the_parts_of_a_plain_job_are_found_with_their_lines():
    epoch = [*steps(30, 0.1, (0.05, LOAD)), (6, EVALUATE), (5, SAVE)]
    job = ScriptedJob().play(START, epoch * 4)
    spent = assert_parts(job, startup=8, training=80, data=40, evaluation=24, checkpoint=20)
    first_lines = {each["part"]: each["line"] for each in reversed(spent["lines"])}
    assert first_lines == {
        "startup": 3,
        "training": 23,
        "data": 21,
        "evaluation": 61,
        "checkpoint": 32,
    }
    assert spent["steps"] == 800
    assert spent["steps_per_second"] == pytest.approx(1 / 0.15, rel=0.05)


@pytest.mark.parametrize(
    ("pause", "part"),
    [
        ((SAVE, BARRIER), "checkpoint"),
        ((BARRIER, SAVE), "checkpoint"),
        ((EVALUATE, BACKWARD), "evaluation"),
        ((UNKNOWN, BARRIER), "other"),
        ((BARRIER, UNKNOWN), "peers"),
        ((BACKWARD, UNKNOWN), "peers"),
        ((UNKNOWN,), "other"),
    ],
)
def test_ranks_that_wait_for_a_pause_count_towards_it(pause, part):
    job = ScriptedJob().play(START, [*steps(15), (10, *pause)] * 3, steps(5))
    assert_parts(job, startup=8, training=50, **{part: 30})


def called(function, text="pack()", **facts):
    return in_loop(35, "errand()", own(80, text, function=function, **facts), under=NOW_AND_THEN)


@pytest.mark.parametrize(
    ("where", "part"),
    [
        (called("errand", function_saves=True), "checkpoint"),
        (called("errand", function_evaluates=True), "evaluation"),
        (called("errand", function_saves=True, function_evaluates=True), "other"),
        (called("validate"), "evaluation"),
        (in_loop(36, "model(x)", MODEL, under=NOW_AND_THEN), "other"),
        (in_loop(40, "upload()", loops=[EPOCHS]), "other"),
        (
            in_loop(42, "model(x)", under=[(41, "with torch.no_grad():")], loops=[EPOCHS]),
            "evaluation",
        ),
        (stack(C10D_BARRIER, own(50, "dist.barrier()", function="main")), "peers"),
    ],
)
def test_a_pause_is_named_only_as_far_as_its_code_shows(where, part):
    job = ScriptedJob().play(START, steps(20), [(20, where)], steps(20))
    assert_parts(job, startup=8, training=40, **{part: 20})


TEACHER = own(81, "self.teacher(x)", "with torch.no_grad():", function="targets")


@pytest.mark.parametrize(
    ("where", "part"),
    [
        (in_loop(27, "targets(batch)", MODEL, TEACHER), "training"),
        (in_loop(28, "targets(batch)", MODEL, TEACHER, under=[(27, "if distills:")]), "training"),
        (in_loop(28, "model(x)", MODEL, under=[(27, "if mixed_precision:")]), "training"),
        (in_loop(27, "batch = next(batches)"), "data"),
        (
            in_loop(
                21, "for batch in loader:", own(9, "decode()", function="rows"), loops=[EPOCHS]
            ),
            "data",
        ),
        (REDUCE, "peers"),
        (WRITE, "other"),
    ],
)
@pytest.mark.parametrize("step_s", [0.1, 4])
def test_what_every_step_does_is_no_pause(where, part, step_s):
    job = ScriptedJob().play(START, steps(200, 0.6 * step_s, (0.4 * step_s, where)))
    expected = {"training": 120} | {part: 200 if part == "training" else 80}
    assert_parts(job, startup=8, **expected)


def test_on_a_gpu_only_the_wait_that_the_late_rank_lacks_is_for_peers():
    step = [(0.05, ITEM, FORWARD), (0.01, BACKWARD), (0.09, ITEM), STEP]
    assert_parts(
        ScriptedJob(on="computing").play(START, step * 1200), startup=8, training=120, peers=60
    )


def test_on_a_gpu_a_collective_in_which_all_ranks_wait_alike_may_be_their_work():
    step = [(0.02, BACKWARD), (0.13, REDUCE), STEP]
    assert_parts(ScriptedJob(on="computing").play(START, step * 800), startup=8, training=120)


def test_a_job_that_never_shows_a_training_loop_has_no_start_up():
    assert_parts(ScriptedJob().play([(90, IMPORT)]), other=90)


def test_the_time_before_a_late_agent_is_other_even_if_it_comes_in_a_pause():
    job = ScriptedJob()
    job.is_heard = False
    job.play(START, steps(100), [(3, UNKNOWN)])
    job.is_heard = True
    spent = assert_parts(job.play([(9, UNKNOWN)], steps(60)), other=120, training=60)
    assert (spent["time_s"]["startup"], spent["steps"]) == (0, 1600)


def test_the_time_in_which_an_agent_was_away_is_other():
    job = ScriptedJob().play(START, steps(40))
    job.is_heard = False
    job.play(steps(60))
    job.is_heard = True
    assert_parts(job.play(steps(40)), startup=8, training=80, other=60)


def test_a_suspension_is_other():
    job = ScriptedJob().play(START, steps(40))
    job.change = lambda diagnosis: replace(diagnosis, state=State.SUSPENDED)
    job.play([(60, BACKWARD)]).change = lambda diagnosis: diagnosis
    spent = assert_parts(job.play(steps(40)), startup=8, training=80, other=60)
    assert spent["steps_per_second"] == pytest.approx(10, rel=0.05)


def standing_since(since_s, *, stall_after_s):
    def change(diagnosis):
        is_due = diagnosis.now > NOW + since_s + stall_after_s
        about = {"cause": Cause.IO, "confidence": Confidence.LIKELY, "culprits": ()}
        stall = Finding(kind=Kind.STALL, since=NOW + since_s, is_due=is_due, **about)
        state = State.STALLED if is_due else State.WAITING
        return replace(diagnosis, findings=(stall,), state=state)

    return change


def test_a_wait_becomes_a_hang_from_its_start_once_it_is_reported():
    job = ScriptedJob().play(START, steps(40))
    job.change = standing_since(48, stall_after_s=120)
    job.play([(150, LOAD, BACKWARD)]).change = lambda diagnosis: diagnosis
    assert_parts(job.play(steps(40)), startup=8, training=80, hung=150)


def test_a_hang_lasts_until_the_ranks_that_are_ended_in_it_have_gone():
    played = ScriptedJob().play(START, steps(10))
    played.change = standing_since(18, stall_after_s=3)
    ending = replace(job_of(exited(-15, 0), rank(BACKWARD)), has_open_hang=True)
    played.play([(12, BACKWARD)]).change = lambda diagnosis: replace(diagnosis, job=ending)
    assert_parts(played.play([(6, BACKWARD)]), startup=8, training=10, hung=18)


def test_a_long_wait_for_a_rank_that_is_not_sampled_is_no_training():
    job = ScriptedJob().play(START, steps(40))
    job.change = standing_since(48, stall_after_s=300)
    job.play([(60, BACKWARD)]).change = lambda diagnosis: diagnosis
    assert_parts(job.play(steps(40)), startup=8, training=80, peers=60)


@pytest.mark.parametrize("first_step", [0, 80, 5000])
def test_a_job_that_resumes_from_a_checkpoint_counts_only_its_own_steps(first_step):
    job = ScriptedJob(first_step=first_step).play(START, steps(60))
    assert job.time_spent()["steps"] == job.meter.figures.steps == pytest.approx(600, abs=30)


def test_a_later_coordinator_goes_on_from_the_stored_account():
    stored = json.loads(json.dumps(ScriptedJob().play(START, steps(40), [(12, SAVE)]).time_spent()))
    job = ScriptedJob()
    job.is_heard = False
    job.play(START, steps(40), [(12, SAVE)], steps(30)).meter.ledger.resume(stored)
    job.is_heard = True
    assert_parts(job.play(steps(30)), startup=8, training=70, checkpoint=12, other=30)


def test_a_long_job_has_a_bounded_timeline_without_gaps():
    spent = ScriptedJob().play(START, [*steps(60, 2), (15, SAVE)] * 4).time_spent()
    slices = spent["timeline"]
    assert 64 < len(slices) <= 128
    assert [each["start_s"] for each in slices] == [0, *(each["end_s"] for each in slices[:-1])]
    assert slices[-1]["end_s"] == spent["duration_s"]
    assert slices[5]["steps_per_second"] == pytest.approx(0.5, rel=0.05)
    assert slices[18]["time_s"] == pytest.approx({"checkpoint": 4}, abs=0.1)
