"""Sums up where the time of a job's ranks goes, for the coordinator to compare and split."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from hangwatch_agent.base.frames import RawFrame, Sample
from hangwatch_agent.stacks.source import SourceReader, Stack
from hangwatch_agent.stacks.time_use import TimeUse, add_up
from hangwatch_agent.tracking.jobs.outlines import Outline, Outlines
from hangwatch_agent.tracking.jobs.sampled_stacks import Places, SampledStack, commonest
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.ranks.timing import GpuUse
from hangwatch_agent.tracking.sampling.series import Series
from hangwatch_proto import pacing
from hangwatch_proto.frames.uses import Use, use_of

_REPORT_S = 5.0
"""The shares are sent with each new series, and at least this often for their GPU readings."""
_KEPT_ANSWERS, _KEPT_BATCHES = 8, 128
_CACHED_STACKS = 2048


class RankTime(NamedTuple):
    """Where one rank's time has gone."""

    rank: int
    use: TimeUse | None
    gpu: GpuUse | None


class RankSamples(NamedTuple):
    """The answer to a request for one rank's samples."""

    time: RankTime
    series: Series
    stacks: Sequence[SampledStack]
    worker_stacks: Sequence[SampledStack]


class OutlinedBatch(NamedTuple):
    """Successive samples of one rank, each with the seconds that it stands for."""

    rank: int
    ended_at: float
    samples: list[tuple[float, Outline]]


class JobTiming:
    """Turns the series of a job's ranks into shares of time."""

    def __init__(self, sources: SourceReader) -> None:
        self._sources = sources
        self._times: list[RankTime] = []
        self._answers: list[RankSamples] = []
        self._by_stack: dict[Places, Use] = {}
        self._outlines = Outlines(sources)
        self._batches: deque[OutlinedBatch] = deque(maxlen=_KEPT_BATCHES)
        self._split_ranks: dict[int, RankTracker] = {}
        """This node's ranks among those whose samples split the job's time."""
        self._reported_at = 0.0
        self._has_news = False

    def take_reports(self) -> tuple[list[RankTime], list[RankSamples]]:
        """Return the shares and the answers that have not been sent yet."""
        reports, self._times, self._answers = (self._times, self._answers), [], []
        return reports

    def take_batches(self) -> list[OutlinedBatch]:
        """Return the samples that have not been sent yet, with the last of ranks that ended."""
        for rank in self._split_ranks.values():
            if rank.death:
                self._collect_batches(rank)
        return [self._batches.popleft() for _ in range(len(self._batches))]

    def observe(self, ranks: Sequence[RankTracker], now: float) -> None:
        """Take in this round's GPU readings, and report the shares if they are new or due."""
        for rank in ranks:
            if rank.role.rank < pacing.SPLIT_RANKS:
                self._split_ranks[rank.role.rank] = rank
                self._collect_batches(rank)
            if rank.has_begun_training and (reading := rank.gpus.own_reading):
                rank.timing.add_gpu_reading(reading, now)
        if self._has_news or now - self._reported_at >= _REPORT_S:
            self._reported_at, self._has_news = now, False
            times = (
                RankTime(r.role.rank, r.timing.time_use(now), r.timing.gpu_use()) for r in ranks
            )
            self._times = [each for each in times if each.use or each.gpu]

    def take(self, rank: RankTracker, series: Series) -> float | None:
        """Take in a series from either source, and return the waiting share of py-spy's."""
        now, asleep = series.ended_at, 1.0 if rank.gpus.is_in_use else series.asleep
        by_stack = self._by_stack = self._by_stack if len(self._by_stack) < _CACHED_STACKS else {}
        for stack in {each.stack for each in series.samples}.difference(by_stack):
            wait = self._sources.wait_of(rank.pid, stack)
            by_stack[stack] = use_of((place.file for place in stack), wait)
        uses = _uses(series.samples, by_stack)
        if series.from_probe:
            rank.timing.add_from_probe(uses, asleep, rank.progress.usual_pause_s, now)
        elif not rank.progress.counted_at:
            rank.timing.add_from_recording(uses, asleep, now)
            if self._split_ranks:  # py-spy takes turns, so every rank's are needed.
                self._add_batch(rank, now, series.samples)
        self._has_news = True
        if series.is_requested:
            answer = self._answer(rank, _without_earlier_samples(series), asleep, by_stack)
            self._answers = [*self._answers, answer][-_KEPT_ANSWERS:]
        use = None if series.from_probe else add_up(uses, asleep)
        return use.waiting if use else None

    def _collect_batches(self, rank: RankTracker) -> None:
        batches = rank.probe.link.facts.batches
        for _ in range(len(batches)):
            self._add_batch(rank, *batches.popleft())

    def _add_batch(self, rank: RankTracker, ended_at: float, samples: Sequence[Sample]) -> None:
        outlined = [(each.seconds, self._outlines.of(rank, each.stack)) for each in samples]
        self._batches.append(OutlinedBatch(rank.role.rank, ended_at, outlined))

    def _answer(
        self, rank: RankTracker, series: Series, asleep: float, by_stack: Mapping[Places, Use]
    ) -> RankSamples:
        def annotate(places: Places) -> Stack:
            frames = [RawFrame(*place, {}, {}, {}) for place in places]
            return self._sources.annotate(rank.pid, rank.process.started_at, frames)

        use = add_up(_uses(series.samples, by_stack), asleep)
        lately = rank.timing.time_use(series.ended_at)
        if use and lately and not series.from_probe:  # py-spy cannot see the garbage collector.
            use = use._replace(collecting=lately.collecting)
        return RankSamples(
            RankTime(rank.role.rank, use, rank.timing.gpu_use()),
            series,
            commonest(series.samples, lambda stack: by_stack[stack].is_wait, annotate),
            commonest(series.worker_samples, lambda _: False, annotate),
        )


def _uses(samples: Sequence[Sample], by_stack: Mapping[Places, Use]) -> list[tuple[float, Use]]:
    return [
        (each.seconds, Use.COLLECTING if each.is_collecting else by_stack[each.stack])
        for each in samples
    ]


def _without_earlier_samples(series: Series) -> Series:
    """Drop the samples that a probe still held when the series began.

    They are among those that raised the suspicion, so they must not also confirm it.
    """
    ages_s = accumulate((each.seconds for each in reversed(series.samples)), initial=0.0)
    fresh = sum(age_s < series.ended_at - series.began_at for age_s in ages_s)
    return series._replace(samples=series.samples[-fresh:])
