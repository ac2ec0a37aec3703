"""Sums up where the time of a job's ranks goes, so that the coordinator can find a slow one."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.stacks.place_uses import PlaceUses
from hangwatch_agent.stacks.source import SourceReader, Stack
from hangwatch_agent.stacks.time_use import TimeUse, Use, add_up, is_loader
from hangwatch_agent.tracking.jobs.sampled_stacks import Places, SampledStack, commonest
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.ranks.timing import GpuUse
from hangwatch_agent.tracking.sampling.series import Series

_REPORT_S = 5.0
_KEPT_ANSWERS = 8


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


class JobTiming:
    """Turns the series of a job's ranks into shares of time."""

    def __init__(self, sources: SourceReader) -> None:
        self._sources = sources
        self._times: list[RankTime] = []
        self._answers: list[RankSamples] = []
        self._reported_at = 0.0
        self._uses = PlaceUses()

    def take_reports(self) -> tuple[list[RankTime], list[RankSamples]]:
        """What has not been sent yet."""
        reports, self._times, self._answers = (self._times, self._answers), [], []
        return reports

    def observe(self, ranks: Sequence[RankTracker], now: float) -> None:
        """Call this at each round."""
        for rank in ranks:
            if rank.is_training and (reading := rank.gpus.own_reading):
                rank.timing.add_gpu_reading(reading, now)
        if now - self._reported_at >= _REPORT_S:
            self._reported_at = now
            times = (
                RankTime(r.role.rank, r.timing.time_use(now), r.timing.gpu_use(0)) for r in ranks
            )
            self._times = [each for each in times if each.use or each.gpu]

    def take(self, rank: RankTracker, series: Series) -> float | None:
        """Take in a series, and return the waiting share of one that py-spy took."""
        now, asleep = series.ended_at, 1.0 if rank.gpus.is_in_use else series.asleep
        use_of = {stack: self._use_of(rank, stack) for stack in {s.stack for s in series.samples}}
        uses = [
            (each.seconds, Use.COLLECTING if each.is_collecting else use_of[each.stack])
            for each in series.samples
        ]
        if series.from_probe:
            rank.timing.add_from_probe(uses, asleep, rank.progress.usual_pause_s, now)
            return None
        if not rank.progress.counted_at:
            rank.timing.add_from_recording(uses, asleep, now)
        use = add_up(uses, asleep)
        if series.is_requested:
            gpu, lately = rank.timing.gpu_use(series.began_at), rank.timing.time_use(now)
            if use and lately:
                use = use._replace(collecting=lately.collecting)
            annotate = partial(self._annotate, rank)
            answer = RankSamples(
                RankTime(rank.role.rank, use, gpu),
                series,
                commonest(series.samples, lambda stack: use_of[stack].is_wait, annotate),
                commonest(series.worker_samples, lambda _: False, annotate),
            )
            self._answers = [*self._answers, answer][-_KEPT_ANSWERS:]
        return use.waiting if use else None

    def _annotate(self, rank: RankTracker, places: Places) -> Stack:
        frames = [RawFrame(*place, {}, {}, {}) for place in places]
        return self._sources.annotate(rank.pid, rank.process.started_at, frames)

    def _use_of(self, rank: RankTracker, stack: Places) -> Use:
        if any(is_loader(place.file) for place in stack):
            return Use.LOADING
        read_lines = partial(self._sources.lines, rank.pid, rank.process.started_at)
        return self._uses.of(stack[0], read_lines=read_lines) if stack else Use.WORK
