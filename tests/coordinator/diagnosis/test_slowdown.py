"""The cause and the line of a slow rank, and what must not be called slow."""

from dataclasses import replace

import pytest

from hangwatch_coordinator.diagnosis.pace.training_signs import is_in_pause, signs_of_training
from hangwatch_coordinator.model.timing import (
    Comparison,
    GpuUse,
    KernelShare,
    RankSamples,
    SampledStack,
    TimeUse,
    Timing,
)
from support.evidence import (
    BACKWARD,
    ITEM,
    LOADER,
    NOW,
    PLAIN,
    SLEEP,
    collective,
    installed,
    job,
    judge,
    library,
    own,
    rank,
    stack,
    words,
    worker_stack,
)

FORWARD = stack(own(28, "loss = model(batch)"))
STATES = {
    "running": {"state": "R"},
    "futex": {"state": "S", "system_call": "futex"},
    "reading": {"state": "D", "target": "/nfs/labels.db"},
}
FAST_GPU = GpuUse(1.0, 1980, power_limit_watts=700)


def samples(number, extra, state, waiting=0.0, waits_in=BACKWARD, **fields):
    use = TimeUse(
        10, waiting, fields.pop("loading", 0), fields.pop("collecting", 0), waiting / 10, 1
    )
    stacks = [SampledStack(FORWARD, 0.6), SampledStack(waits_in, waiting, True)]
    stacks += [SampledStack(extra, 0.4)] if extra else []
    kernel = [KernelShare(0.6, "R"), KernelShare(0.4, **STATES[state])]
    return RankSamples(number, use, stacks=stacks, kernel=kernel, **fields)


def sampled(slow, *, waits_in=BACKWARD, peer_gpu=None, peer_waits=0.4, on=None):
    """Three ranks, of which `slow` is the second."""
    peers = [
        samples(n, None, "running" if peer_gpu else "futex", peer_waits, waits_in, gpu=peer_gpu)
        for n in (0, 2)
    ]
    comparisons = [Comparison(NOW - ago_s, [slow, *peers], (1,)) for ago_s in (10, 0)]
    evidence = job(*(rank(FORWARD, 0, on=on, main={"busy": True}) for _ in range(3)))
    return replace(evidence, timing=Timing((), comparisons))


def verdict(evidence):
    found = judge(evidence).slowdown
    return found and (found.cause, found.blamed, getattr(found.culprits[0].frame, "line", None))


@pytest.mark.parametrize(
    ("where", "state", "fields", "cause", "line"),
    [
        (PLAIN, "running", {}, "compute", 40),
        (PLAIN, "reading", {}, "io", 40),
        (PLAIN, "futex", {}, "lock", 40),
        (PLAIN, "running", {"collecting": 0.3}, "gc", 40),
        (stack(own(41, "gc.collect()")), "running", {}, "gc", 41),
        (stack(own(42, "with autocast:")), "running", {}, "compute", 42),
        (SLEEP, "futex", {}, "sleep", 50),
        (stack(library("queue.py", "get"), own(43, "x = results.get()")), "futex", {}, "lock", 43),
    ],
)
def test_the_cause_and_the_line(where, state, fields, cause, line):
    evidence = sampled(samples(1, where, state, **fields))
    assert verdict(evidence) == (cause, [1], line)
    assert "costs the job about 40% of its time" in words(evidence).summary


def test_a_slow_loader_is_shown_at_the_line_in_its_worker():
    in_worker = [SampledStack(worker_stack(own(8, "decode(path)", function="__getitem__")), 0.9)]
    slow = samples(1, LOADER, "futex", loading=0.4, worker_stacks=in_worker)
    assert verdict(sampled(slow)) == ("dataloader", [1], 8)


def test_a_rank_that_is_short_of_processors_is_told_so():
    said = words(sampled(samples(1, PLAIN, "running", queued=0.35)))
    assert "It waited for a processor 35% of the time." in said.observed
    assert "CPU affinity" in said.next[0]


def test_the_rank_that_takes_a_servers_requests_is_not_slow():
    loop = installed("sglang/srt/managers/scheduler.py", "event_loop_normal")
    polling = stack(installed("sglang/srt/managers/scheduler.py", "recv_requests"), loop)
    assert verdict(sampled(samples(1, polling, "running"))) is None


def test_an_evaluation_is_a_pause():
    where = stack(own(5, "score()"), installed("transformers/trainer.py", "evaluation_loop"))
    assert verdict(sampled(samples(1, where, "running"))) is None


@pytest.mark.parametrize(("waits_in_it", "is_pause"), [(True, True), (False, False)])
def test_work_without_gradients_is_a_pause_only_if_the_peers_also_wait_in_it(waits_in_it, is_pause):
    """Or else it is a teacher's forward pass, within the step."""
    wrapper = installed("torch/utils/_contextlib.py", "decorate_context")
    inside = stack(own(5, "model(batch)", function="score"), wrapper, own(6, "score()"))
    evidence = sampled(samples(1, PLAIN, "running"), waits_in=inside if waits_in_it else BACKWARD)
    comparison = evidence.timing.comparisons[-1]
    for each in comparison.ranks:
        each.stacks[0].stack = inside
    assert is_in_pause(comparison, judge(evidence), set()) is is_pause


@pytest.mark.parametrize(("earlier", "is_pause"), [(BACKWARD, True), (FORWARD, False)])
def test_a_job_that_has_left_off_its_backward_passes_is_in_a_pause(earlier, is_pause):
    reduce = collective("all_reduce", 22)
    evidence = sampled(samples(1, PLAIN, "running", waits_in=reduce), waits_in=reduce)
    signs = signs_of_training([earlier])
    assert is_in_pause(evidence.timing.comparisons[-1], judge(evidence), signs) is is_pause


def test_a_pipeline_stage_is_slow_only_if_it_was_not_always():
    def with_early_waits(share, waits_in):
        evidence = sampled(samples(1, PLAIN, "running"), waits_in=waits_in)
        for each in evidence.timing.comparisons[-1].ranks:
            each.early = TimeUse(30, 0 if each.rank == 1 else share)
        return verdict(evidence)

    recv, found = collective("recv", 22), ("compute", [1], 40)
    assert with_early_waits(0.35, recv) is None
    assert with_early_waits(0.05, recv) == with_early_waits(0.35, BACKWARD) == found


@pytest.mark.parametrize(("busy", "is_slow"), [(0.6, True), (1.0, False), (None, False)])
def test_a_host_that_computes_is_slow_only_if_its_gpu_idles(busy, is_slow):
    """Or else that line is one more way of waiting for the GPU."""
    gpu = busy and replace(FAST_GPU, busy=busy)
    slow = samples(1, PLAIN, "running", gpu=gpu)
    assert bool(verdict(sampled(slow, peer_gpu=busy and FAST_GPU, on="computing"))) is is_slow


@pytest.mark.parametrize(("falls", "is_slow"), [((0.38,), True), ((0.8,), False), ((), False)])
def test_a_host_whose_gpu_reads_busy_is_slow_if_the_job_has_slowed_by_its_share(falls, is_slow):
    """Otherwise its work runs beside its GPU's, and costs nothing."""
    slow = samples(1, SLEEP, "futex", gpu=FAST_GPU)
    evidence = sampled(slow, peer_gpu=FAST_GPU, on="computing")
    for comparison in evidence.timing.comparisons:
        comparison.rate_falls = falls
    assert bool(verdict(evidence)) is is_slow


@pytest.mark.parametrize(("work_error", "is_slow"), [(0.03, True), (0.4, False)])
def test_peers_that_seem_to_wait_without_end_are_in_a_pause_only_if_the_suspect_is(
    work_error, is_slow
):
    evidence = sampled(samples(1, SLEEP, "futex", waiting=0.6), peer_waits=0.99)
    for each in evidence.timing.comparisons[0].ranks:
        each.use.wait_error, each.use.work_error = (0.1, work_error) if each.rank == 1 else (0.6, 0)
    assert bool(verdict(evidence)) is is_slow


@pytest.mark.parametrize(
    ("reasons", "limit_watts", "is_slow"),
    [(0x20, 700, True), (0x4, 400, True), (0x4, 700, False), (0, 700, False)],
)
def test_a_low_clock_counts_unless_it_is_only_hard_work(reasons, limit_watts, is_slow):
    gpu = GpuUse(1.0, 1200, float(bool(reasons)), reasons, limit_watts)
    slow = samples(1, None, "running", 0.4, ITEM, gpu=gpu)
    evidence = sampled(slow, waits_in=ITEM, peer_gpu=FAST_GPU, on="computing")
    assert verdict(evidence) == (("gpu", [1], None) if is_slow else None)
