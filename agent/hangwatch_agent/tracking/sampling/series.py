"""Takes series of samples of a rank's training thread, which show where its time goes."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.base.frames import Place, Sample
from hangwatch_agent.linux import kernel_view, procfs
from hangwatch_agent.linux.kernel_view import KernelView
from hangwatch_agent.probe.client import ProbeLink, Question
from hangwatch_agent.stacks.pyspy import StackError
from hangwatch_agent.stacks.recording import RecordedThread, Recorder
from hangwatch_agent.stacks.sampled_waits import LocatedPlace
from hangwatch_proto import limits
from hangwatch_proto.frames.locations import locate
from hangwatch_proto.frames.waits import Wait
from hangwatch_proto.training_thread import SeenStack, pick_training_thread, signs_in

_MAIN_THREAD = ("MainThread", "")
_TELLING_S = 0.1
"""How long a probe takes to tell its last samples."""

WaitOf = Callable[[Sequence[Place]], Wait]
"""Returns what a sampled stack of one rank waits for. Only the agent's loop may call it."""


class Recording(NamedTuple):
    """What py-spy saw of all of a rank's threads, and how long that took."""

    threads: Sequence[RecordedThread]
    seconds: float


class Series(NamedTuple):
    """The samples of one rank's training thread over a stretch of time, from either source."""

    began_at: float
    ended_at: float
    samples: list[Sample]
    """In the order in which they were taken."""
    from_probe: bool
    asleep: float = 1.0
    """The share of the time in which the thread neither ran nor wanted to.

    It is 1 if the thread's clock was not read.
    """
    queued: float = 0.0
    """The share of the time in which the thread waited for a processor."""
    thread_name: str = ""
    """Of the thread that was picked among py-spy's. Empty for the main one."""
    is_requested: bool = False
    """The coordinator has asked for it. Only then does it have the fields below."""
    kernel_views: Sequence[tuple[KernelView, float]] = ()
    """What the thread mostly slept on, each with its share of the time."""
    worker_pid: int = 0
    worker_samples: Sequence[Sample] = ()
    recording: Recording | None = None
    """Stands in for the samples of a series by py-spy, until `of_training_thread` has picked."""

    def of_training_thread(self, wait_of: WaitOf) -> "Series":
        """Return it with the samples of the thread that trains. Raises StackError if none has any.

        What the kernel said is dropped if that is not the thread which was expected.
        """
        if self.recording is None:
            return self
        thread = training_thread(self.recording.threads, wait_of)
        seconds = self.recording.seconds / len(thread.samples)
        samples = [Sample(seconds, stack) for stack in thread.samples]
        name = "" if thread.name in _MAIN_THREAD else thread.name
        series = self._replace(samples=samples, thread_name=name, recording=None)
        if name == self.thread_name:
            return series
        return series._replace(asleep=1.0, queued=0.0, kernel_views=())

    def with_clock(self, before: procfs.Schedule, after: procfs.Schedule) -> "Series":
        """Return it with the shares that follow from the thread's clock at its start and end."""
        span_s = self.ended_at - self.began_at
        queued = (after.queued_s - before.queued_s) / span_s
        asleep = max(0.0, 1 - queued - (after.run_s - before.run_s) / span_s)
        return self._replace(asleep=asleep, queued=queued)


class SeriesPlan(NamedTuple):
    """Which process to sample, for how long and how often."""

    pid: int
    thread_id: int
    """The thread that is expected to train, whose clock is read. 0 if its id is unknown."""
    thread_name: str
    """Its name, which is empty for the main thread."""
    duration_s: int
    rate: int
    """Samples a second, for py-spy."""
    is_requested: bool = False
    worker_pid: int = 0
    """One of its DataLoader workers, to be sampled along with it."""
    probe: ProbeLink | None = None
    """The probe that is to sample it in place of py-spy."""
    kernel_looks: int = 0
    """How often, in all, the kernel is asked what the thread sleeps on."""


def record_series(
    plan: SeriesPlan, readers: ReaderPool, on_cost: Callable[[float], None]
) -> Series:
    """Take a series. This runs on a reader thread, and raises StackError or OSError.

    `on_cost` gets the CPU time of each py-spy. The thread that trains is not picked here, since
    that takes the job's source, whose caches belong to the agent's loop.
    """

    def record(pid: int) -> list[RecordedThread]:
        recorder = Recorder(pid, plan.duration_s, plan.rate)
        try:
            return recorder.finish()
        finally:
            on_cost(recorder.cpu_s)

    def sample_rank() -> tuple[list[Sample], Recording | None]:
        if plan.probe:
            return _sample_with_probe(plan.probe, plan.duration_s), None
        return [], Recording(record(plan.pid), time.monotonic() - began_at)

    tid = plan.thread_id or plan.pid
    began_at, before = time.monotonic(), procfs.schedule(plan.pid, tid)
    sampling = readers.start(sample_rank)
    worker = readers.start(lambda: record(plan.worker_pid)) if plan.worker_pid else None
    views: Counter[KernelView] = Counter()
    while plan.kernel_looks and not sampling.done():
        views[kernel_view.look(plan.pid, tid)] += 1
        time.sleep(plan.duration_s / plan.kernel_looks)
    samples, recording = sampling.result()
    ended_at, after = time.monotonic(), procfs.schedule(plan.pid, tid)
    of_worker = worker.result() if worker and worker.exception() is None else []
    series = Series(
        began_at,
        ended_at,
        samples,
        from_probe=plan.probe is not None,
        thread_name=plan.thread_name,
        is_requested=plan.is_requested,
        worker_pid=plan.worker_pid,
        worker_samples=[
            Sample(1 / plan.rate, stack)
            for each in of_worker
            for stack in each.samples
            if any(place.function == "_worker_loop" for place in stack)
        ],
        recording=recording,
    )
    if not plan.thread_id:
        return series
    shares = [(view, n / views.total()) for view, n in views.most_common(limits.SAMPLED_STACKS)]
    return series.with_clock(before, after)._replace(kernel_views=shares)


def _sample_with_probe(link: ProbeLink, duration_s: int) -> list[Sample]:
    link.sample_fast(duration_s)
    samples: list[Sample] = []
    for _ in range(duration_s):  # The link keeps only so many.
        time.sleep(1)
        samples += link.facts.take_samples()
    link.ask(Question.PROGRESS)
    time.sleep(_TELLING_S)
    if not (samples := samples + link.facts.take_samples()):
        raise StackError("the probe took no sample")
    return samples


def training_thread(threads: Sequence[RecordedThread], wait_of: WaitOf) -> RecordedThread:
    """Return the one of py-spy's threads that trains. Raises StackError if none has a sample."""
    if not (sampled := [thread for thread in threads if thread.samples]):
        raise StackError("py-spy took no sample")
    if len(sampled) == 1:
        return sampled[0]
    return pick_training_thread(
        sampled,
        lambda thread: [seen_in_sample(stack, wait_of) for stack in set(thread.samples)],
        lambda thread, stacks: signs_in(stacks, is_main=thread.name in _MAIN_THREAD),
    )


def seen_in_sample(places: tuple[Place, ...], wait_of: WaitOf) -> SeenStack:
    """Return a sampled stack as the picker of the training thread takes it."""
    frames = [LocatedPlace(place.function, locate(place.file)) for place in places]
    return SeenStack(frames, wait_of(places))
