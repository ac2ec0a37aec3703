"""Keeps the account of one job's wall time, and of the memory that it has held."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.pace import limits, split
from hangwatch_coordinator.diagnosis.pace.parts import StepUse, TrainingLoop, Use, shown_pause
from hangwatch_coordinator.diagnosis.pace.split import (
    PART_OF_USE,
    Lateness,
    Second,
    Seconds,
    StepShares,
)
from hangwatch_coordinator.model.assessment import StepKey
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS
from hangwatch_coordinator.model.time_spent import Part, TimeSpentDocument
from hangwatch_coordinator.model.timing import Pace, Sample, SampleBatch
from hangwatch_coordinator.tracking.pace.standstills import Standstills
from hangwatch_coordinator.tracking.pace.steps import StepMeter
from hangwatch_coordinator.tracking.pace.timeline import Line, Timeline
from hangwatch_proto.pacing import SPLIT_RANKS, STACK_FRESH_S

_BLOCK_S = 10
"""Seconds are settled so many at a time."""
_HELD_S, _LONGEST_HELD_S = 15.0, 600.0
"""Samples are held for so long, in which later ones can explain them, and longer during a wait
that may turn out to be a hang."""
_MOST_HELD_SAMPLES, _MOST_SAMPLED_RANKS = 8192, 16
_JOINED_S = 0.7
"""A batch that begins this close to the end of the last one goes on from it."""
_SHARES_KEPT = 0.85
"""The weight that each block leaves to the earlier ones, in finding the ranks that are late."""
_MEASURED_RANKS = 512
"""The memory of so many ranks stands for that of a larger job."""


class Block(NamedTuple):
    """Some successive seconds of a job, as they were settled."""

    start_s: float
    end_s: float
    seconds: Seconds
    stacks: dict[tuple[Use, Stack], float]
    samples: int
    has_late_ranks: bool


class TimeLedger:
    """Assigns each second of a job to a part. Its times count from the job's start."""

    def __init__(self, started_at: float, standstills: Standstills) -> None:
        self.step_s = 1 / limits.ASSUMED_STEPS_PER_S
        """How long a step takes, without the pauses between steps."""
        self.is_short_of_data = False
        """All loaders are too slow, so the wait for a late rank is one for data."""
        self.loop, self.peak_gpu_bytes = TrainingLoop(), 0
        self._started_at, self._timeline = started_at, Timeline()
        self._settled_s = 0
        self._held: dict[int, list[Sample]] = defaultdict(list)
        self._starting_since_s: dict[int, float | None] = {}
        """For each rank, up to when its start-up is settled. None once it has begun to train."""
        self._has_trained = self._is_resumed = self._has_gpus = False
        self._shares: dict[int, StepShares] = {}
        self._standstills = standstills
        self._dumps: dict[int, tuple[float, Part | None]] = {}
        self._step_key: StepKey | None = None
        self._lost_to_others = 0.0
        self._mean_rate: float | None = None
        self._peak_host_bytes = self._earlier_steps = 0

    def resume(self, earlier: TimeSpentDocument) -> None:
        """Go on from what an earlier coordinator had counted of this job."""
        self._timeline, self._settled_s = Timeline.of(earlier), int(earlier["duration_s"])
        self._has_trained, self._is_resumed = earlier["time_s"][Part.TRAINING] > 0, True
        self._peak_host_bytes = earlier["peak_host_bytes"] or 0
        self.peak_gpu_bytes = earlier["peak_gpu_bytes"] or 0
        self._earlier_steps = earlier["steps"] or 0

    def take(self, batches: Iterable[SampleBatch]) -> None:
        """Take in the samples of one heartbeat."""
        for rank, ended_at, samples in (e for e in batches if e.rank < _MOST_SAMPLED_RANKS):
            held, end_s = self._held[rank], ended_at - self._started_at
            at_s = end_s - sum(seconds for seconds, _, _ in samples)
            if held and abs(at_s - held[-1].end_s) < _JOINED_S:
                at_s = held[-1].end_s
            for seconds, stack, wait in samples:
                at_s += seconds
                self._hold(rank, Sample(at_s, seconds, stack, wait))

    def add_steps(self, from_at: float, to_at: float, steps: float) -> None:
        start_s = max(0.0, from_at - self._started_at)
        self._timeline.add_steps(start_s, to_at - self._started_at, steps)

    def follow(self, diagnosis: Diagnosis, pace: Pace, heartbeat_interval_s: float) -> list[Block]:
        """Note what a diagnosis says of the job's time, and return the blocks that it settles."""
        ranks, fault, laggards = diagnosis.job.ranks, diagnosis.fault, pace.balance.laggards
        self._step_key, self._has_gpus = diagnosis.step_key, bool(ranks and ranks[0].gpus)
        if rate := pace.steps_per_second:
            self.step_s = 1 / max(rate, self._mean_rate or rate)
        is_elsewhere = bool(laggards) and min(laggards) >= SPLIT_RANKS
        self._lost_to_others = (pace.balance.lost or 0.0) if is_elsewhere else 0.0
        self._note_dumps(diagnosis)
        self._note_memory(diagnosis)
        until = diagnosis.now - _HELD_S - 2 * heartbeat_interval_s
        if fault and not fault.is_due:
            until = max(until - _LONGEST_HELD_S, min(until, fault.since))
        until_s = int((until - self._started_at) // _BLOCK_S) * _BLOCK_S
        if until_s <= self._settled_s or diagnosis.is_over:
            return []
        return self._settle(until_s)

    def document(self, duration_s: float, steps: StepMeter) -> TimeSpentDocument:
        """Return the whole account, with the seconds that are still held."""
        timeline, moments = self._timeline.copy(), self._moments()
        seconds = self._seconds(moments)
        self._book(timeline, seconds, self._settled_s, duration_s, self._lateness(seconds))
        has_trained = self._has_trained or any(map(_trains, moments.values()))
        slices = timeline.slices(duration_s, has_trained=has_trained)
        parts = {p.value: round(sum(s["time_s"].get(p, 0.0) for s in slices), 2) for p in Part}
        return {
            "duration_s": duration_s,
            "time_s": parts,
            "steps": self.steps_taken(steps, parts[Part.STARTUP]),
            "steps_per_second": timeline.steps_per_second(),
            "peak_host_bytes": self._peak_host_bytes or None,
            "peak_gpu_bytes": self.peak_gpu_bytes or None,
            "lines": [line for line in timeline.lines() if parts[line["part"]]],
            "timeline": slices,
        }

    def steps_taken(self, steps: StepMeter, startup_s: float | None = None) -> int | None:
        """Return how many steps the job itself took, without those before its checkpoint.

        Unless `startup_s` is given, the start-up that has been settled so far counts.
        """
        startup_s = self._timeline.seconds_of(Part.STARTUP) if startup_s is None else startup_s
        taken = steps.taken_since(self._started_at + startup_s)
        return max(taken, self._earlier_steps + steps.seen) or None

    def _hold(self, rank: int, sample: Sample) -> None:
        held = self._held[rank]
        if sample.end_s > self._settled_s and len(held) < _MOST_HELD_SAMPLES:
            self.loop.learn(sample.stack, sample.wait, self._step_key)
            insort(held, sample, key=lambda each: each.end_s)

    def _note_dumps(self, diagnosis: Diagnosis) -> None:
        """Take the dumps of ranks without a probe for samples.

        One stands only for as long as its rank has been at that place, or in that named pause. A
        rank that waits for its peers shows nothing of what the job does.
        """
        for each in diagnosis.assessments[:SPLIT_RANKS]:
            rank, thread, stack = each.rank, each.thread, each.stack
            at, (before, earlier) = thread.confirmed_at, self._dumps.get(rank.rank, (NEVER, None))
            if rank.has_probe or rank.exit or not stack or at <= before + 0.1:
                continue
            pause, wait = shown_pause(stack), meaning_of(stack).wait
            self._dumps[rank.rank] = at, pause
            since = before if pause and pause is earlier else max(before, thread.place_since)
            is_telling = before > NEVER and wait not in WAITS_ON_PEERS
            seconds = min(STACK_FRESH_S, max(0.0, at - since)) if is_telling else 0.0
            self._hold(rank.rank, Sample(at - self._started_at, seconds, stack, wait))

    def _note_memory(self, diagnosis: Diagnosis) -> None:
        held: dict[str, int] = defaultdict(int)
        for rank in diagnosis.job.ranks[:_MEASURED_RANKS]:
            if not rank.exit:
                held[rank.node] += rank.process.own_bytes + rank.workers_bytes
                for gpu in rank.gpus:
                    self.peak_gpu_bytes = max(self.peak_gpu_bytes, gpu.own_bytes)
        self._peak_host_bytes = max([self._peak_host_bytes, *held.values()])

    def _moments(self) -> dict[int, list[split.Moment]]:
        first_s = None if self._has_trained else float(self._settled_s * self._is_resumed)
        return {
            rank: split.moments_of(
                samples, self.loop, self._starting_since_s.get(rank, first_s), self.step_s
            )
            for rank, samples in self._held.items()
        }

    def _seconds(self, moments: dict[int, list[split.Moment]]) -> dict[int, Second]:
        """Return the seconds that are not settled, without those in which the job was halted."""
        seconds = split.seconds_of(moments, self._has_gpus).items()
        free_s = self._standstills.free_s
        return {n: each for n, each in seconds if n >= self._settled_s and free_s(n) > 0}

    def _lateness(self, seconds: dict[int, Second]) -> Lateness:
        lateness = split.find_lateness(
            self._shares_with(seconds.values(), 1.0), self._lost_to_others
        )
        if self.is_short_of_data and lateness.ranks:  # Then the late ranks stand for the job.
            return Lateness(self._held.keys() - lateness.ranks)
        return lateness

    def _shares_with(self, seconds: Collection[Second], weight: float) -> dict[int, StepShares]:
        shares = {rank: StepShares().plus(each, weight) for rank, each in self._shares.items()}
        for rank, each in split.step_shares(seconds).items():
            shares[rank] = shares.get(rank, StepShares()).plus(each)
        return shares

    def _settle(self, until_s: int) -> list[Block]:
        moments, from_s = self._moments(), self._settled_s
        # Until there are earlier seconds of training, the later ones must show who is late.
        last_s = until_s if self._has_trained else math.inf
        needed = {rank: [e for e in each if e.start_s < last_s] for rank, each in moments.items()}
        seconds = self._seconds(needed)
        blocks = self._book(self._timeline, seconds, from_s, until_s, self._lateness(seconds))
        settled = [second for number, second in seconds.items() if number < until_s]
        self._shares, self._settled_s = self._shares_with(settled, _SHARES_KEPT), until_s
        for rank, of_rank in moments.items():
            if past := [each for each in of_rank if each.end_s <= until_s]:
                self._starting_since_s[rank] = past[-1].end_s if past[-1].is_before_loop else None
                self._has_trained |= _trains(past)
                del self._held[rank][: len(past)]
        self._standstills.forget(until_s)
        self._mean_rate = self._timeline.steps_per_second()
        return blocks

    def _book(
        self,
        timeline: Timeline,
        seconds: dict[int, Second],
        from_s: float,
        until_s: float,
        lateness: Lateness,
    ) -> list[Block]:
        """Enter the time between two moments into a timeline, and return it in blocks."""
        for part, start_s, end_s in self._standstills.halts(from_s, until_s):
            timeline.add(start_s, end_s, {part: end_s - start_s})
        blocks: dict[int, Block] = {}
        is_uneven = bool(lateness.ranks)
        for number in sorted(n for n in seconds if n < until_s):
            second, start_s = seconds[number], number // _BLOCK_S * _BLOCK_S
            stands = self._standstills.waits_in(number)
            spent = split.job_seconds(second, Lateness((), 1.0) if stands else lateness)
            free = min(1.0, self._standstills.free_s(number) / (sum(spent.values()) or 1))
            block = blocks.get(start_s) or Block(
                start_s, start_s + _BLOCK_S, defaultdict(float), defaultdict(float), 0, is_uneven
            )
            blocks[start_s] = block._replace(samples=block.samples + len(second.samples))
            parts: dict[str, float] = defaultdict(float)
            for use, amount in spent.items():
                block.seconds[use] += free * amount
                parts[PART_OF_USE[use]] += free * amount
            timeline.add(number, number + 1, parts)
            for key, amount in _by_stack(second, spent):
                block.stacks[key] += free * amount
        for block in blocks.values():
            timeline.add_lines(
                (Line.of(PART_OF_USE[use], frame), amount)
                for (use, stack), amount in block.stacks.items()
                if (frame := stack.user_frame)
            )
        return list(blocks.values())


def _trains(moments: Iterable[split.Moment]) -> bool:
    return any(isinstance(each.use, StepUse) for each in moments)


def _by_stack(second: Second, spent: Seconds) -> Iterator[tuple[tuple[Use, Stack], float]]:
    """Divide the job's seconds of each use among the stacks that showed that use.

    A wait for peers that no stack shows as one is a part of a backward pass or a wait for the GPU.
    """
    shown: dict[Use, list[tuple[Stack, float]]] = defaultdict(list)
    for (use, stack), seconds in second.stacks.items():
        shown[use].append((stack, seconds))
    for use, amount in spent.items():
        stacks = shown[use] or (shown[StepUse.SYNC] if PART_OF_USE[use] is Part.PEERS else [])
        if amount and (whole_s := sum(seconds for _, seconds in stacks)):
            yield from (((use, stack), amount * seconds / whole_s) for stack, seconds in stacks)
