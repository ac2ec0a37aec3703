"""Measures where the time of a job's ranks goes, so that the coordinator can find a slow one."""

import math
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from hangwatch_agent.base.frames import Place
from hangwatch_agent.linux import procfs
from hangwatch_agent.probe.facts import PlaceSample
from hangwatch_agent.stacks.place_uses import PlaceUses
from hangwatch_agent.stacks.pyspy import StackError
from hangwatch_agent.stacks.source import SourceReader, Stack
from hangwatch_agent.stacks.time_use import TimeUse, Use, add_up
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.recording_turns import RECORDING_S, RecordingTurns
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.ranks.timing import GpuUse
from hangwatch_agent.tracking.sampling.stack_study import Plan, Study, UseAt, as_frames, study

_REPORT_S = 5.0
_ROUTINE_RATE = 20
_SAMPLES = 400
"""Of a requested recording."""
_CHEAP_THREADS = 10
"""py-spy reads every thread for each sample, so a process with more gets fewer samples."""
_LONGEST_S = 300
_WORKER_NAME = "pt_data_worker"
_KEPT_ANSWERS = 8
_LOADING_SHARE = 0.02
_ROUTINE_RESERVE, _REQUESTED_RESERVE = 2 / 3, 1 / 6
"""The levels of the CPU budget that recordings leave to the dumps of a hang.

The py-spy of a requested one is not charged. A verdict takes several in a row, which on a slow
processor cost more than the savings, and the coordinator spaces its requests out.
"""


class RankTime(NamedTuple):
    """Where one rank's time has gone."""

    rank: int
    use: TimeUse | None
    gpu: GpuUse | None


class RankSamples(NamedTuple):
    """The answer to a request for one rank's samples."""

    time: RankTime
    study: Study


class _Recording(NamedTuple):
    """A run of py-spy that has begun."""

    is_requested: bool
    began_at: float
    result: Future[Study]


class JobTiming:
    """Takes in the probes' samples, and has py-spy sample where there are none or on request."""

    def __init__(self, sources: SourceReader, collectors: Collectors) -> None:
        self._sources, self._collectors = sources, collectors
        self._times: list[RankTime] = []
        self._answers: list[RankSamples] = []
        self._recordings: list[tuple[RankTracker, _Recording]] = []
        self._clocks: dict[int, tuple[float, procfs.Schedule]] = {}
        self._reported_at = 0.0
        self._turns, self._uses = RecordingTurns(), PlaceUses()

    def take_reports(self) -> tuple[list[RankTime], list[RankSamples]]:
        """What has not been sent yet."""
        reports, self._times, self._answers = (self._times, self._answers), [], []
        return reports

    def observe(self, ranks: Sequence[RankTracker], now: float) -> None:
        """Call this at each round."""
        for rank in ranks:
            if rank.is_training and (reading := rank.gpus.own_reading):
                rank.timing.add_gpu_reading(reading, now)
        for rank, recording in [each for each in self._recordings if each[1].result.done()]:
            self._recordings.remove((rank, recording))
            self._take_recording(rank, recording, now)
        if not self._recordings and self._turns.is_due(now):
            self._record_in_turn(ranks, now)
        if now - self._reported_at >= _REPORT_S:
            self._reported_at = now
            self._take_from_probes(ranks, now)
            times = (
                RankTime(r.role.rank, r.timing.time_use(now), r.timing.gpu_use(0)) for r in ranks
            )
            self._times = [each for each in times if each.use or each.gpu]

    def sample(
        self,
        ranks: Sequence[RankTracker],
        numbers: Collection[int],
        duration_s: float,
        now: float,
    ) -> None:
        """Begin to record these ranks, unless an earlier request is still being served."""
        is_busy = any(each.is_requested for _, each in self._recordings)
        if is_busy or self._collectors.sampler.budget.level <= _REQUESTED_RESERVE:
            return
        self._turns.watch_closely(now)
        seconds = math.ceil(max(1, min(duration_s, _LONGEST_S)))
        for rank in (each for each in ranks if each.role.rank in numbers):
            use = rank.timing.time_use(now)
            is_loading = use is None or use.loading >= _LOADING_SHARE
            worker_pid = _busiest_worker(rank) if is_loading else 0
            plan = Plan(rank.pid, seconds, _rate(rank, _SAMPLES / seconds), True, worker_pid)
            self._record(rank, plan, now)

    def _record_in_turn(self, ranks: Sequence[RankTracker], now: float) -> None:
        unprobed = [
            rank
            for rank in ranks
            if rank.role.world_size > 1
            and rank.is_training
            and rank.schedule.calm_s(now) < RECORDING_S
            and not (rank.probe.progress.changed_at or rank.process.denied)
        ]
        if unprobed and self._collectors.sampler.budget.level > _ROUTINE_RESERVE:
            rank = unprobed[self._turns.begin(len(unprobed), now)]
            self._record(rank, Plan(rank.pid, RECORDING_S, _rate(rank, _ROUTINE_RATE)), now)

    def _record(self, rank: RankTracker, plan: Plan, now: float) -> None:
        readers = self._collectors.readers
        on_cost = self._collectors.sampler.exempt if plan.is_detailed else lambda _: None
        annotate = partial(self._annotate, rank)
        result = readers.start(partial(study, plan, annotate, self._use_at(rank), readers, on_cost))
        self._recordings.append((rank, _Recording(plan.is_detailed, now, result)))

    def _annotate(self, rank: RankTracker, places: Sequence[Place]) -> Stack:
        return self._sources.annotate(rank.pid, rank.process.started_at, as_frames(places))

    def _use_at(self, rank: RankTracker) -> UseAt:
        read_lines = partial(self._sources.lines, rank.pid, rank.process.started_at)
        return partial(self._uses.of, read_lines=read_lines)

    def _take_recording(self, rank: RankTracker, recording: _Recording, now: float) -> None:
        try:
            found = recording.result.result()
        except (StackError, OSError):  # Its dumps say why it cannot be read, or it has ended.
            return
        asleep = 1.0 if rank.gpus.is_in_use else found.asleep
        if not rank.probe.progress.changed_at:
            rank.timing.add_from_recording(found.uses, asleep, now)
        use = add_up(found.uses, asleep)
        if use and not recording.is_requested:
            self._turns.take(use.waiting, now)
        if recording.is_requested:
            gpu, lately = rank.timing.gpu_use(recording.began_at), rank.timing.time_use(now)
            if use and lately:
                use = use._replace(collecting=lately.collecting)
            time = RankTime(rank.role.rank, use, gpu)
            self._answers = [*self._answers, RankSamples(time, found)][-_KEPT_ANSWERS:]

    def _take_from_probes(self, ranks: Sequence[RankTracker], now: float) -> None:
        probed = [rank for rank in ranks if rank.probe.link.facts.has_places]
        if not probed:
            return
        read = partial(_read_clocks, [rank.pid for rank in probed])
        clocks = self._collectors.readers.try_read(self, read) or {}
        for rank in probed:
            facts, use_at = rank.probe.link.facts, self._use_at(rank)
            uses = [(each.seconds, _use_of(each, use_at)) for each in facts.take_places()]
            asleep = 1.0
            if rank.pid in clocks and rank.pid in self._clocks and not rank.gpus.is_in_use:
                (then, before), after = self._clocks[rank.pid], clocks[rank.pid]
                awake_s = after.run_s + after.queued_s - before.run_s - before.queued_s
                asleep = max(0.0, 1 - awake_s / (now - then)) if facts.samples_main else 1.0
            rank.timing.add_from_probe(uses, asleep, rank.probe.progress.usual_pause_s, now)
        self._clocks = {pid: (now, clock) for pid, clock in clocks.items()}


def _use_of(sample: PlaceSample, use_at: UseAt) -> Use:
    if sample.is_collecting:
        return Use.COLLECTING
    return Use.LOADING if sample.is_loading else use_at(sample.place)


def _busiest_worker(rank: RankTracker) -> int:
    """Another loader's workers may be waiting for the next evaluation."""
    worker = max(
        rank.children.python(),
        key=lambda child: (child.stat.name == _WORKER_NAME, child.busy_at, child.stat.cpu_s),
        default=None,
    )
    return worker.pid if worker else 0


def _read_clocks(pids: Sequence[int]) -> dict[int, procfs.Schedule]:
    return {pid: procfs.schedule(pid, pid) for pid in pids}


def _rate(rank: RankTracker, wanted: float) -> int:
    threads = max(_CHEAP_THREADS, len(rank.process.python_threads))
    return math.ceil(wanted * max(1 / 4, _CHEAP_THREADS / threads))
