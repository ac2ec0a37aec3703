"""Samples one rank for some seconds, and sums up where its training thread and a worker were."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.base.frames import Place, RawFrame
from hangwatch_agent.linux import kernel_view, procfs
from hangwatch_agent.linux.kernel_view import KernelView
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.stacks.recording import RecordedThread, Recorder, Sample
from hangwatch_agent.stacks.source import Stack
from hangwatch_agent.stacks.time_use import Use, is_loader
from hangwatch_proto import limits

_KERNEL_LOOKS = 200
_MAIN_THREAD = ("MainThread", "")

Annotate = Callable[[Sequence[Place]], Stack]
UseAt = Callable[[Place], Use]


class SampledStack(NamedTuple):
    """A stack that stands for all samples in the same line of the model or the script."""

    stack: Stack
    share: float
    is_wait: bool


class Study(NamedTuple):
    """What the samples of one rank show. watch.proto explains the fields, under `RankSamples`."""

    uses: list[tuple[float, Use]]
    asleep: float
    """1 if the sampled thread is not the main one, the only one whose clock is read."""
    queued: float = 0.0
    stacks: Sequence[SampledStack] = ()
    worker_stacks: Sequence[SampledStack] = ()
    kernel_views: Sequence[tuple[KernelView, float]] = ()
    worker_pid: int = 0


class Plan(NamedTuple):
    """What to sample, and for how long."""

    pid: int
    duration_s: int
    rate: int
    is_detailed: bool = False
    """Keep the stacks, and ask the kernel what the thread sleeps on."""
    worker_pid: int = 0


def study(
    plan: Plan,
    annotate: Annotate,
    use_at: UseAt,
    readers: ReaderPool,
    on_cost: Callable[[float], None],
) -> Study:
    """This runs on a reader thread. Raises StackError, or OSError if the rank has gone.

    `on_cost` gets the CPU time of each py-spy.
    """

    def record(pid: int) -> list[RecordedThread]:
        recorder = Recorder(pid, plan.duration_s, plan.rate)
        try:
            return recorder.finish()
        finally:
            on_cost(recorder.cpu_s)

    def start(pid: int) -> Future[list[RecordedThread]]:
        return readers.start(lambda: record(pid))

    recording, worker = start(plan.pid), start(plan.worker_pid) if plan.worker_pid else None
    began_at, before = time.monotonic(), procfs.schedule(plan.pid, plan.pid)
    views: Counter[KernelView] = Counter()
    while plan.is_detailed and not recording.done():
        views[kernel_view.look(plan.pid, plan.pid)] += 1
        time.sleep(plan.duration_s / _KERNEL_LOOKS)
    thread = _training_thread(recording.result())
    span_s, after = time.monotonic() - began_at, procfs.schedule(plan.pid, plan.pid)
    uses = {sample: _use_of(sample, use_at) for sample in set(thread.samples)}
    timed = [(span_s / len(thread.samples), uses[sample]) for sample in thread.samples]
    is_main = thread.name in _MAIN_THREAD
    queued = (after.queued_s - before.queued_s) / span_s if is_main else 0.0
    asleep = 1 - queued - (after.run_s - before.run_s) / span_s if is_main else 1.0
    if not plan.is_detailed:
        return Study(timed, asleep)
    of_worker = worker.result() if worker and worker.exception() is None else []
    in_worker = [
        sample
        for each in of_worker
        for sample in each.samples
        if any(place.function == "_worker_loop" for place in sample)
    ]
    looks = sum(views.values())
    return Study(
        timed,
        asleep,
        queued,
        _commonest(thread.samples, lambda sample: uses[sample].is_wait, annotate),
        _commonest(in_worker, lambda _: False, annotate),
        [(view, n / looks) for view, n in views.most_common(limits.SAMPLED_STACKS) if is_main],
        plan.worker_pid,
    )


def as_frames(places: Sequence[Place]) -> list[RawFrame]:
    return [RawFrame(*place, {}, {}, {}) for place in places]


def _use_of(sample: Sample, use_at: UseAt) -> Use:
    if any(is_loader(place.file) for place in sample):
        return Use.LOADING
    return use_at(sample[0]) if sample else Use.WORK


def _training_thread(threads: Sequence[RecordedThread]) -> RecordedThread:
    """The main one if it was seen inside torch, and else the one that was most often."""

    def in_torch(thread: RecordedThread) -> int:
        innermost = (sample[0].file for sample in thread.samples if sample)
        return sum("/torch/" in file and "/utils/data/" not in file for file in innermost)

    counts = [(in_torch(thread), thread) for thread in threads if thread.samples]
    if not counts:
        raise pyspy.StackError("py-spy took no sample")
    return max(counts, key=lambda c: (c[0] > 0, c[1].name in _MAIN_THREAD, c[0]))[1]


def _commonest(
    samples: Sequence[Sample], is_wait: Callable[[Sample], bool], annotate: Annotate
) -> list[SampledStack]:
    """A model has thousands of distinct stacks, which differ mostly inside torch."""
    alike: dict[tuple[Place | None, bool], Counter[Sample]] = defaultdict(Counter)
    for sample, count in Counter(samples).items():
        caller = next(filter(_is_above_torch, sample), None)
        alike[caller, is_wait(sample)][sample] = count
    ranked = sorted(alike.items(), key=lambda item: -item[1].total())
    return [
        SampledStack(annotate(counts.most_common(1)[0][0]), counts.total() / len(samples), waits)
        for (_, waits), counts in ranked[: limits.SAMPLED_STACKS]
    ]


def _is_above_torch(place: Place) -> bool:
    is_standard = "/lib/python" in place.file and "-packages/" not in place.file
    return not (is_standard or "/torch/" in place.file or place.file.startswith("<"))
