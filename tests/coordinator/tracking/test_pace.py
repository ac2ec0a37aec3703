"""A job's steps, their rate, and its lost time."""

import random
from dataclasses import replace

import pytest

from hangwatch_coordinator.model.evidence import LoopCounter
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.timing import Balance, Pace
from hangwatch_coordinator.tracking.pace.losses import LossLedger
from hangwatch_coordinator.tracking.pace.meter import PaceMeter
from support.evidence import NOW, PLAIN, installed, job, judge, rank, stack
from support.timed_jobs import START, TimedJob


def diagnosed(at, *counters, trained_at=None, state=State.RUNNING):
    """Return the diagnosis of one rank, so many seconds after NOW."""
    called_at = NOW + (at if trained_at is None else trained_at)
    training = {"process": {"counters": counters}, "collective_at": called_at}
    evidence = job(rank(PLAIN, 0, main={"busy": True}, **training))
    return replace(judge(evidence), now=NOW + at, state=state)


def counter(name, value, changed_at, read_at=None, *, rose=True, is_loop_variable=True):
    read_at = NOW + (changed_at if read_at is None else read_at)
    return LoopCounter("train", name, value, NOW + changed_at, rose, is_loop_variable, read_at)


def pace_after(*readings, is_loop_variable=True):
    """Each is (seconds, the counter's name, its value, since when it has had it)."""
    meter = PaceMeter()
    for at, name, value, *since in readings:
        step = counter(name, value, (since or [at])[0], at, is_loop_variable=is_loop_variable)
        meter.follow(diagnosed(at, step), 1)
    return meter.figures


def as_the_probe_reads(steps_per_s, seconds, *, per_epoch=10**9, pause_s=0.0, first_epoch=0):
    """Yield the figures after each heartbeat, and the steps that the job has really taken."""
    meter, chance, at, heard_at = PaceMeter(), random.Random(1), 0.0, 0.0
    steps, changed_at = 0, 0.0
    while at < seconds:
        at += chance.uniform(0.1, 0.28)
        epoch, into_s = divmod(at, per_epoch / steps_per_s + pause_s)
        index = min(per_epoch - 1, int(into_s * steps_per_s))
        if (taken := int(epoch) * per_epoch + index) != steps:
            steps, changed_at = taken, at
        if steps and (at - heard_at > 3 or at >= seconds):
            heard_at = at
            epochs = counter("epoch", int(epoch) + first_epoch, 0, at, rose=epoch > 0)
            meter.follow(diagnosed(at, counter("step", index, changed_at, at), epochs), 1)
            yield meter.figures, steps


@pytest.mark.parametrize(
    ("steps_per_s", "per_epoch"), [(0.1, 10**9), (0.7, 10**9), (4.9, 10**9), (4.9, 70), (40, 300)]
)
def test_a_steady_rate_is_right_at_every_reading(steps_per_s, per_epoch):
    figures = list(as_the_probe_reads(steps_per_s, 120, per_epoch=per_epoch))
    rates = [pace.steps_per_second for pace, _ in figures if pace.steps_per_second is not None]
    assert len(rates) >= len(figures) - 4
    assert rates == pytest.approx([steps_per_s] * len(rates), rel=0.05)
    assert figures[-1][0].steps == pytest.approx(figures[-1][1], rel=0.02)


@pytest.mark.parametrize(("pause_s", "first_epoch"), [(0, 1), (0.1, 0), (6, 0)])
def test_the_steps_of_all_epochs_add_up(pause_s, first_epoch):
    *_, (pace, steps) = as_the_probe_reads(
        20, 200, per_epoch=230, pause_s=pause_s, first_epoch=first_epoch
    )
    assert pace.steps == pytest.approx(steps, rel=0.02)


def test_steps_go_on_through_an_epoch_that_starts_again():
    pace = pace_after((0, "step", 0), (10, "step", 100), (13, "step", 20), (21, "step", 100))
    assert (pace.steps, pace.steps_per_second) == (210, 10)


@pytest.mark.parametrize(
    ("index_name", "restarts", "first_s"), [("step", True, 5), ("step", False, 5), ("i", True, 60)]
)
def test_epochs_that_pass_between_two_readings_are_counted(index_name, restarts, first_s):
    meter = PaceMeter()
    for at in (first_s, *range(first_s + 10, 130, 10), 130):
        epoch, index = divmod(11 * at, 60)
        step = counter(index_name, index if restarts else 11 * at, at, rose=index_name != "i")
        meter.follow(diagnosed(at, counter("epoch", epoch, at), step), 1)
    pace = meter.figures
    assert (pace.steps, pace.steps_per_second) == pytest.approx((1430, 11), rel=0.2)


def test_a_later_and_shorter_loop_does_not_undo_the_count():
    assert pace_after((0, "step", 0), (10, "step", 100), (20, "batch_idx", 7)).steps == 100


@pytest.mark.parametrize(
    ("name", "is_loop_variable", "steps"),
    [("epoch", True, None), ("tokens", False, None), ("n", True, 9), ("step", False, 9)],
)
def test_not_all_that_grows_counts_steps(name, is_loop_variable, steps):
    assert pace_after((0, name, 1), (10, name, 9), is_loop_variable=is_loop_variable).steps == steps


def test_the_rate_falls_once_the_counter_stands_still():
    pace = pace_after((0, "step", 0), (10, "step", 100), (51, "step", 100, 10))
    assert pace.steps_per_second == 2


def stepping_meter():
    meter = PaceMeter()
    for at in (0, 10):
        meter.follow(diagnosed(at, counter("step", 10 * at, at)), 1)
    return meter


def test_a_rate_that_is_not_read_again_stays_as_it_was_and_keeps_its_time():
    meter = stepping_meter()
    meter.follow(diagnosed(70, counter("step", 100, 10)), 1)
    assert (meter.figures.steps_per_second, meter.figures.measured_at) == (10, NOW + 10)


@pytest.mark.parametrize("state", [State.UNKNOWN, State.SUSPENDED])
def test_a_job_that_is_unheard_or_suspended_has_no_rate(state):
    meter = stepping_meter()
    meter.follow(diagnosed(20, counter("step", 100, 10), state=state), 1)
    assert meter.figures == Pace(steps=100)


def test_a_suspension_does_not_lower_the_rate_after_it():
    meter = stepping_meter()
    meter.follow(diagnosed(20, counter("step", 100, 10), state=State.SUSPENDED), 1)
    for at in (21, 24, 27):
        meter.follow(diagnosed(at, counter("step", 10 * at - 100, at)), 1)
    assert meter.figures.steps_per_second == 10


def test_a_wait_is_lost_time_only_once_the_job_has_trained_on():
    ledger = LossLedger()
    for at in (0, 10):
        ledger.follow(diagnosed(at), Balance(0.2))
    ledger.follow(diagnosed(20, trained_at=10), Balance(1.0))
    assert ledger.whole_run().lost == pytest.approx(0.2)
    ledger.follow(diagnosed(20), Balance(1.0))
    assert ledger.whole_run().lost == pytest.approx(0.6)


def test_no_wait_is_lost_time_once_the_launcher_is_stopping_the_job():
    ledger, stopping = LossLedger(), diagnosed(20)
    for at in (0, 10):
        ledger.follow(diagnosed(at), Balance(0.2))
    handler = installed("deepspeed/launcher/launch.py", "sigkill_handler")
    stopping.job.nodes[0].launcher_stack = stack(handler)
    ledger.follow(stopping, Balance(1.0))
    assert ledger.whole_run().lost == pytest.approx(0.2)


@pytest.mark.parametrize(("unwatched_s", "lost"), [(3, 0.2), (600, None)])
def test_a_run_that_was_mostly_unwatched_has_no_lost_share(unwatched_s, lost):
    ledger = LossLedger()
    for at in (0, 10):
        diagnosis = diagnosed(at)
        diagnosis.job.known_since = NOW
        diagnosis.job.ranks[0].process.started_at = NOW - unwatched_s
        ledger.follow(diagnosis, Balance(0.2))
    assert ledger.whole_run().lost == lost


def test_a_deadlock_is_no_part_of_the_lost_share_even_if_its_incident_closes(tmp_path):
    def work(rank, at, random):
        return 0.1 if at < 40 or rank != 5 else 40

    timed = TimedJob(tmp_path, 8, work)
    timed.run(40)
    timed.job.deadlock(START + 40, 5)
    assert timed.run(35) == [("opened", "deadlock", [5])]
    assert timed.monitor.pace.balance == Balance()
    timed.job.deadlock(START + 10**6, 5)
    timed.run(4)
    assert timed.monitor.diagnosis.state is State.RUNNING
    assert timed.monitor.pace.whole_run.lost < 0.05


def test_a_slow_job_has_one_figure_for_its_loss(tmp_path):
    timed = TimedJob(tmp_path, 4, lambda rank, *_: 0.15 if rank == 2 else 0.1)
    timed.run(60)
    (incident,) = timed.coordinator.incidents()
    assert round(100 * timed.monitor.pace.balance.lost, 1) == incident["lost_percent"]
