"""Where the time of a real process goes, by the probe's samples and by py-spy's."""

import random
import time

import pytest

from hangwatch_agent.base.frames import Place, Sample
from hangwatch_agent.stacks.time_use import add_up
from hangwatch_agent.tracking.budget import Budget
from hangwatch_agent.tracking.ranks.timing import RankTiming
from hangwatch_agent.tracking.sampling.series import Series
from hangwatch_proto.frames.uses import Use
from support.nodes import rank_environment
from support.probes import TORCH_TABLES, probed

STEPS = f"""{TORCH_TABLES}
import threading
sys.modules["torch"].__file__ = "/site-packages/torch/__init__.py"
def sleeper(file, name):
    exec(compile(f"def {{name}}(seconds): time.sleep(seconds)", file, "exec"), globals())
    return globals()[name]
wait = sleeper("/site-packages/torch/distributed/distributed_c10d.py", "all_reduce")
load = sleeper("/site-packages/torch/utils/data/dataloader.py", "__next__")
def train():
    while True:
        group.sequence += 1
        wait(0.04)
        load(0.04)
        time.sleep(0.02)
print("ready")
"""
ON_A_THREAD = "threading.Thread(target=train).start()"


def timings(watched):
    return watched.heartbeat.timings


def test_the_probe_shows_waiting_and_loading_on_any_thread(watched):
    for number, run in enumerate(["train()", ON_A_THREAD]):
        watched.start(STEPS + run, env=probed(**rank_environment(number, 2, 1)))

    def both():
        times = [each for timing in timings(watched) for each in timing.times]
        return len(times) == 2 and all(each.waiting and each.loading for each in times) and times

    for each in watched.until(both, 60):
        assert each.waiting + each.loading <= 1.001 and each.wait_error > 0


@pytest.mark.parametrize("run", ["train()", ON_A_THREAD])
def test_samples_on_request_show_the_lines_and_their_shares(watched, run):
    rank = watched.start(STEPS + run, env=rank_environment(0, 2, 1))
    job = watched.until(lambda: watched.job(rank))
    job.series.request(job.living, {0}, 2, time.monotonic(), with_kernel={0})
    (samples,) = watched.until(lambda: [each for t in timings(watched) for each in t.samples])
    assert samples.time.waiting == pytest.approx(0.4, abs=0.2)
    assert samples.time.loading == pytest.approx(0.4, abs=0.2)
    callers = {
        frame.source[-1].text.strip(): each.is_wait
        for each in reversed(samples.stacks)  # A rare sample is torn, so the commonest decide.
        for frame in watched.stacks[each.stack].frames
        if frame.function == "train"
    }
    assert callers.items() >= {"wait(0.04)": True, "load(0.04)": False}.items()
    calls = [view.system_call for view in samples.kernel[:1]]
    assert calls == (["sleep"] if run == "train()" else [])
    # The first series has shown which thread trains, so the kernel is asked about that one.
    job.series.request(job.living, {0}, 1, time.monotonic(), with_kernel={0})
    (samples,) = watched.until(lambda: [each for t in timings(watched) for each in t.samples])
    assert samples.kernel[0].system_call == "sleep"


TWO_THREADS = """
import threading, time
from time import sleep as call
class Loss:
    item = staticmethod(call)
def beside():
    {}
threading.Thread(target=beside, daemon=True).start()
print("ready")
{}
"""


@pytest.mark.parametrize(
    ("beside", "main", "picked"),
    [
        ("call(99)", "time.sleep(99)", "beside"),
        ("time.sleep(99)", "call(99)", "<module>"),
        ("Loss().item(99)", "call(99)", "beside"),
    ],
    ids=["the main thread sleeps", "the other sleeps", "the other waits for the GPU"],
)
def test_a_series_picks_its_thread_by_the_waits_that_only_lines_show(watched, beside, main, picked):
    rank = watched.start(TWO_THREADS.format(beside, main), env=rank_environment(0, 2, 1))
    job = watched.until(lambda: watched.job(rank))
    job.series.request(job.living, {0}, 1, time.monotonic())
    (samples,) = watched.until(lambda: [each for t in timings(watched) for each in t.samples])
    assert picked in {frame.function for frame in watched.stacks[samples.stacks[0].stack].frames}


def test_requested_samples_are_taken_on_half_the_budget_and_are_not_charged(watched, monkeypatch):
    rank = watched.start(STEPS + "train()", env=rank_environment(0, 2, 1))
    job, exempted = watched.until(lambda: watched.job(rank)), []
    monkeypatch.setattr(Budget, "level", 0.5)
    monkeypatch.setattr(watched.collectors.budget, "exempt", exempted.append)
    job.series.request(job.living, {0}, 1, time.monotonic())
    (samples,) = watched.until(lambda: [each for t in timings(watched) for each in t.samples])
    assert sum(exempted) > 0
    assert not samples.kernel


def test_an_answer_leaves_out_the_samples_from_before_the_request(watched):
    process = watched.start(STEPS + "time.sleep(60)", env=rank_environment(0, 2, 1))
    job = watched.until(lambda: watched.job(process))
    waits = (Place("/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce"),)
    samples = [Sample(0.25, waits)] * 8 + [Sample(0.125, ())] * 24
    job.timing.take(job.living[0], Series(10.0, 13.0, samples, from_probe=True, is_requested=True))
    (answer,) = job.timing.take_reports()[1]
    assert (answer.time.use.span_s, answer.time.use.waiting) == (3, 0)


def test_one_long_wait_is_uncertain_and_many_short_ones_are_not():
    pause = add_up([(3, Use.COLLECTIVE), (7, Use.WORK)])
    steps = add_up([(0.03, Use.COLLECTIVE), (0.07, Use.WORK)] * 100)
    assert (pause.waiting, steps.waiting) == pytest.approx((0.3, 0.3))
    assert (pause.wait_error, steps.wait_error) == pytest.approx((0.3, 0.03))


def test_a_backward_pass_that_computes_is_no_wait():
    assert add_up([(6, Use.SYNC), (4, Use.WORK)], asleep=0.1).waiting == 0.1


def shares_after(waiting_in_each_series):
    """Return a rank's shares after series of 3 s, given how much of each it waits."""
    timing, chance, now = RankTiming(), random.Random(2), 0
    for waiting in waiting_in_each_series:
        now += 3
        uses = chance.choices([Use.COLLECTIVE, Use.WORK], [waiting, 1 - waiting], k=16)
        timing.add_from_probe([(3 / 16, use) for use in uses], 1.0, 0.0, now)
    return timing.time_use(now)


def test_the_shares_are_of_the_last_half_minute_or_of_the_time_since_they_changed():
    steady, changed = shares_after([0.3] * 20), shares_after([0.03] * 20 + [0.5] * 3)
    assert steady.span_s == pytest.approx(30)
    assert changed.span_s <= 12 and changed.waiting > 0.3


def test_a_wait_that_spans_several_series_is_one_wait_and_no_change():
    shares = shares_after([0] * 7 + [1] * 3)
    assert (shares.span_s, shares.waiting, shares.wait_error) == pytest.approx((30, 0.3, 0.3))


def test_only_a_job_s_first_ranks_send_all_their_samples(watched):
    for number in (3, 4):
        watched.start(STEPS + "train()", env=probed(**rank_environment(number, 8, 1)))
    batches = []

    def has_heard_both():
        batches.extend(each for timing in timings(watched) for each in timing.batches)
        waits = {wait for each in batches for wait in each.waits}
        return "collective" in waits and any(len(each.times) == 2 for each in timings(watched))

    watched.until(has_heard_both)
    assert {each.rank for each in batches} == {3}
    assert all(len(each.stacks) == len(each.milliseconds) == len(each.waits) for each in batches)
    assert all(all(each.stacks) for each in batches)
