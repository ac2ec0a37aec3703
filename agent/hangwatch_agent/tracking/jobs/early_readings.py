"""Reads ranks between rounds when their probes have news, so that a report need not wait."""

import enum
import math
import time
from collections.abc import Callable, Collection

from hangwatch_agent.probe.client import Question
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.sampling.sampler import Priority, StackSampler
from hangwatch_proto import pacing

_CONFIRMING_S = 0.3
"""From the first reading of a standstill, or from a record, to the reading that confirms it."""
_TOLD_AFTER_S = 0.7
"""For how long the counts must have stood for an early heartbeat."""
_LONGEST_S = 1.5
"""After this long, the rounds are as quick."""
_SHORTEST_GAP_S = 0.15
"""Between two readings of a rank. Over less, a poller would look like a thread that works."""


class _Step(enum.Enum):
    """What the early readings of a rank wait for."""

    NOTHING = enum.auto()
    TIME = enum.auto()
    COUNTS = enum.auto()
    DUMP = enum.auto()


class _RankReadings:
    """The readings of one rank that make a heartbeat worth sending at once.

    As its counts come to stand, it is read and dumped. A moment later, as also after a record, it
    is read again, which shows that it has not run since the dump; if it has, it is dumped again.
    """

    def __init__(self, rank: RankTracker, sampler: StackSampler) -> None:
        self._rank, self._sampler = rank, sampler
        self._step = _Step.NOTHING
        self.read_at = self._standstill = self._began_at = self._counts_after = 0.0

    @property
    def is_under_way(self) -> bool:
        return self._step is not _Step.NOTHING

    @property
    def wake_at(self) -> float | None:
        if self._step is _Step.TIME:
            return self._counts_after
        return self._began_at + _LONGEST_S if self.is_under_way else None

    def confirm_later(self, now: float) -> None:
        if self._rank.death is None:
            self._step, self._began_at, self._counts_after = _Step.TIME, now, now + _CONFIRMING_S

    def advance(self, now: float, read: Callable[[RankTracker], None]) -> bool:
        """Tells whether they have just been completed."""
        rank, progress = self._rank, self._rank.probe.progress
        counts, was_under_way = progress.counts, self.is_under_way
        if rank.death or (was_under_way and progress.changed_at > self._began_at):
            self._step, was_under_way = _Step.NOTHING, False
        elif was_under_way and now >= self._began_at + _LONGEST_S:
            self._step = _Step.NOTHING
        elif counts and progress.stands and self._standstill != counts.since:
            self._standstill = counts.since
            self._read_and_dump(read)
            self.confirm_later(now)
            self._counts_after = max(self._counts_after, counts.since + _TOLD_AFTER_S)
        elif was_under_way:
            self._continue(now, read)
        rank.probe.wants_every_message = self._step is _Step.COUNTS
        return was_under_way and not self.is_under_way

    def _continue(self, now: float, read: Callable[[RankTracker], None]) -> None:
        rank, counts = self._rank, self._rank.probe.progress.counts
        is_dumping = self._sampler.awaited_since(rank.process) is not None
        if not is_dumping:
            rank.probe.ask_for_exception(now, rank.frozen_since)
        if self._step is _Step.TIME and now >= self._counts_after:
            self._step = _Step.COUNTS
            rank.probe.wants_every_message = True
            rank.probe.link.ask(Question.PROGRESS)
        has_counts = counts is None or counts.read_at >= self._counts_after
        if self._step is _Step.COUNTS and has_counts and not is_dumping:
            self._step, is_dumping = _Step.DUMP, self._read_and_dump(read)
        if self._step is _Step.DUMP and not is_dumping:
            self._step = _Step.NOTHING

    def _read_and_dump(self, read: Callable[[RankTracker], None]) -> bool:
        """Tells whether a dump was needed."""
        process = self._rank.process
        if time.monotonic() - process.observed_at >= _SHORTEST_GAP_S:
            read(self._rank)
            self.read_at = process.observed_at
        is_needed = process.main.ran_since_sample and not process.stack_error
        if is_needed:
            self._sampler.request(process, Priority.URGENT)
        return is_needed


class EarlyReadings:
    """The early readings of one job's ranks. Those that overlap share one heartbeat."""

    def __init__(self, sampler: StackSampler, world_size: int) -> None:
        self._sampler, self._is_large = sampler, world_size > pacing.PROMPTED_WORLD_SIZE
        self._ranks: dict[RankTracker, _RankReadings] = {}
        self._are_untold = False

    @property
    def wake_at(self) -> float:
        return min((one.wake_at or math.inf for one in self._ranks.values()), default=math.inf)

    def stand_in_for_round(self, rank: RankTracker, now: float) -> bool:
        readings = self._ranks.get(rank)
        return readings is not None and (
            readings.is_under_way or now - readings.read_at < _SHORTEST_GAP_S
        )

    def advance(
        self, ranks: Collection[RankTracker], read: Callable[[RankTracker], None], now: float
    ) -> bool:
        """Take in what their probes have said, and tell whether a heartbeat should go at once."""
        self._ranks = {r: self._ranks.get(r) or _RankReadings(r, self._sampler) for r in ranks}
        has_answer = False
        for rank, readings in self._ranks.items():
            if rank.probe.update(now):
                has_answer = True
                if rank.probe.record:
                    readings.confirm_later(now)
            self._are_untold |= readings.advance(now, read) and not self._is_expected(rank)
        self._are_untold |= has_answer and self._is_large
        if self._are_untold and not any(one.is_under_way for one in self._ranks.values()):
            self._are_untold = False
            return True
        return has_answer and not self._is_large

    def _is_expected(self, rank: RankTracker) -> bool:
        """In a large job, a rank that waits in a call is no news: thousands would tell the same."""
        counts = rank.probe.progress.counts
        return self._is_large and counts is not None and counts.finished < counts.issued
