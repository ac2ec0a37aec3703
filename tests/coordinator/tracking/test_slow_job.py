"""When a job counts as slow as a whole, and the changes of pace that raise nothing."""

import re

import pytest

from hangwatch_coordinator.explain.findings import explain
from hangwatch_coordinator.model.thresholds import Thresholds
from support.evidence import GIB, PLAIN, job, library, own_at, rank
from support.scripted_jobs import (
    BARRIER,
    BATCHES,
    EPOCHS,
    EVALUATE,
    FORWARD,
    IMPORT,
    LOAD,
    MODEL,
    NOW_AND_THEN,
    REDUCE,
    SAVE,
    STEP,
    WRITE,
    ScriptedJob,
    in_loop,
    steps,
    torch_frame,
)

START = [(8, IMPORT)]
USUAL = [*steps(60, 0.1, (0.01, LOAD))]


@pytest.mark.parametrize(
    ("where", "cause", "line"),
    [(LOAD, "dataloader", 21), (WRITE, "io", 26), (REDUCE, "communication", 25)],
)
@pytest.mark.parametrize("makes_calls", [True, False])
def test_a_job_that_waits_more_is_reported_with_its_line_until_it_recovers(
    where, cause, line, makes_calls
):
    played = ScriptedJob(makes_calls=makes_calls)
    played.play(START, USUAL, steps(150, 0.1, (0.01, LOAD), (0.11, where)), USUAL)
    (opened_s, finding), (closed_s, nothing) = played.findings
    assert (finding.cause, finding.culprits, nothing) == (cause, (), None)
    assert finding.fall.stack.user_frame.line == line
    assert finding.lost == pytest.approx(0.5, abs=0.05)
    assert finding.fall.age_s == pytest.approx(68, abs=10)
    assert opened_s < 68 + 75 and 218 < closed_s < 218 + 60


def test_the_report_says_when_by_how_much_and_which_line_grew():
    played = ScriptedJob().play(START, steps(62), steps(90, 0.1, (0.1, LOAD)))
    words = explain(played.findings[0][1], job(rank(PLAIN)))
    assert re.fullmatch(
        r"The whole job has lost (49|50|51)% of its speed since about 70 s into its run, waiting "
        r"for data at train.py:21\.",
        words.summary,
    )
    assert re.match(r"It made (9\.9|10)\S* steps a second, and now (4\.9|5)", words.observed[0])


def test_a_fall_below_slow_above_is_not_reported():
    played = ScriptedJob()
    played.thresholds = Thresholds(slow_above_percent=60)
    assert played.play(START, USUAL, steps(90, 0.1, (0.12, LOAD))).findings == []


def test_a_slow_decline_is_reported_too():
    declining = (steps(10, 0.1, (0.004 * n, LOAD)) for n in range(45))
    found = [each for _, each in ScriptedJob().play(START, USUAL, *declining).findings]
    assert all(found) and found[0].lost < 0.4 < found[-1].lost


def test_steps_of_many_seconds_are_compared_over_longer():
    played = ScriptedJob().play(START, steps(900, 20), steps(1500, 20, (20, LOAD)))
    assert [each.lost for _, each in played.findings] == [pytest.approx(0.5, abs=0.08)]


def test_a_job_that_has_grown_is_compared_with_its_new_pace():
    played = ScriptedJob().play(START, USUAL, steps(90, 0.3), steps(90, 0.3, (0.3, LOAD)))
    assert [each.lost for _, each in played.findings] == [pytest.approx(0.5, abs=0.05)]


COPY_BATCH = in_loop(*BATCHES, library("accelerate/data_loader.py", "__iter__"), loops=[EPOCHS])


@pytest.mark.parametrize(
    ("where", "gpu_busy", "reports"),
    [
        (WRITE, 0.98, 0),
        (WRITE, 0.35, 1),
        (COPY_BATCH, 0.98, 0),
        (COPY_BATCH, 0.35, 1),
        (LOAD, 0.98, 1),
    ],
)
def test_a_longer_wait_does_not_count_if_it_may_be_for_a_busy_gpu(where, gpu_busy, reports):
    """A line that uses a tensor's value waits for the GPU, and longer with longer sequences."""
    played = ScriptedJob(on="computing")
    played.gpu_busy = 0.98
    played.play(START, USUAL).gpu_busy = gpu_busy
    assert len(played.play(steps(90, 0.1, (0.2, where))).findings) == reports


@pytest.mark.parametrize(("gibibytes", "reports"), [(20, 1), (21, 0)])
def test_only_gpu_memory_tells_a_larger_batch_that_computes_no_longer(gibibytes, reports):
    played = ScriptedJob(on="computing")
    played.gpu_bytes = 20 * GIB
    played.play(START, steps(60, 0.05, (0.05, LOAD))).gpu_bytes = gibibytes * GIB
    assert len(played.play(steps(150, 0.05, (0.1, LOAD))).findings) == reports


def test_a_job_that_took_more_gpu_memory_earlier_can_still_slow_down():
    played = ScriptedJob(on="computing")
    played.gpu_bytes = 20 * GIB
    played.play(START, USUAL).gpu_bytes = 21 * GIB
    assert len(played.play(USUAL, steps(90, 0.1, (0.12, LOAD))).findings) == 1


def after_usual(*scripts):
    return [*USUAL, *(each for script in scripts for each in script)]


def in_held_out_loop(library_frame, *lines):
    """A stack in an evaluation that no name gives away."""
    errand = own_at([(60, "for x in held_out:"), *lines], "errand")
    return in_loop(31, "errand()", library_frame, errand, under=NOW_AND_THEN)


SCORE = in_held_out_loop(MODEL, (61, "with torch.no_grad():"), (62, "model(x)"))
LOAD_HELD_OUT = in_held_out_loop(torch_frame("utils/data/dataloader.py", "__next__"))
REDUCE_SCORE = in_held_out_loop(
    torch_frame("distributed/distributed_c10d.py", "all_reduce"), (63, "dist.all_reduce(x)")
)


def with_short_evaluations(waits_in, load_s=0.01):
    return [*steps(5 * (0.1 + load_s), 0.1, (load_s, LOAD)), (0.04, SCORE), (0.33, waits_in)] * 170


def test_slow_data_is_reported_between_short_evaluations():
    before, after = (with_short_evaluations(LOAD_HELD_OUT, each) for each in (0.01, 0.25))
    (_, finding), *_ = ScriptedJob().play(START, before, after).findings
    assert finding.fall.stack.user_frame.line == 21


HEALTHY = {
    "warm-up": [*steps(60, 0.3, (0.3, LOAD)), *USUAL, *USUAL],
    "a fast start from a full buffer": [*steps(15), *steps(150, 0.1, (0.1, LOAD))],
    "a long evaluation": after_usual([(120, EVALUATE)], USUAL),
    "an evaluation with collectives": after_usual([(0.3, EVALUATE, BARRIER), STEP] * 400),
    "frequent evaluations": after_usual([*steps(3), (4, EVALUATE)] * 25),
    "short evaluations that load": after_usual(with_short_evaluations(LOAD_HELD_OUT)),
    "short evaluations that reduce": after_usual(with_short_evaluations(REDUCE_SCORE)),
    "short evaluations before a barrier": after_usual(with_short_evaluations(BARRIER)),
    "a long checkpoint": after_usual([(120, SAVE, BARRIER)], USUAL),
    "frequent checkpoints": after_usual([*steps(4), (3, SAVE, BARRIER)] * 25),
    "longer sequences": after_usual(steps(150, 0.3, (0.01, LOAD))),
    "ever longer sequences": after_usual(
        *(steps(10, 0.01 * n, (0.01, LOAD)) for n in range(10, 40))
    ),
    "longer sequences, which differ between ranks": after_usual(
        [*steps(0.3, 0.2, (0.1, REDUCE, FORWARD)), *steps(0.3, 0.2, (0.1, FORWARD, REDUCE))] * 250
    ),
    "a larger batch": [*steps(60, 0.05, (0.05, LOAD)), *steps(150, 0.1, (0.1, LOAD))],
    "a larger batch that computes a third longer": [
        *steps(60, 0.05, (0.05, LOAD)),
        *steps(600, 0.067, (0.1, LOAD)),
    ],
    "a larger batch in a job that mostly loads": [
        *steps(60, 0.01, (0.09, LOAD)),
        *steps(150, 0.03, (0.27, LOAD)),
    ],
    "a larger batch that the workers no longer hide": after_usual(steps(150, 0.2, (0.2, LOAD))),
    "one long wait for data": after_usual([(50, LOAD)], USUAL),
    "a short spell of slow data": after_usual(steps(25, 0.1, (0.2, LOAD)), USUAL),
    "a buffer that is filled now and then": [*steps(50), (20, LOAD)] * 4,
    "a little slower": after_usual(steps(150, 0.1, (0.04, LOAD))),
    "one rank that is late": after_usual(steps(150, 0.1, (0.1, REDUCE, FORWARD))),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("seed", [1, 2])
def test_a_healthy_change_of_pace_raises_nothing(name, seed):
    assert ScriptedJob(seed=seed).play(START, HEALTHY[name]).findings == []
