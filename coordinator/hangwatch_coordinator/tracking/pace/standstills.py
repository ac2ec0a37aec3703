"""Remembers when a job hung, was suspended or waited, until those seconds are settled."""

from collections.abc import Iterator

from hangwatch_coordinator.model.evidence import NEVER, SURVEYED_RANKS
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.time_spent import Part

_HALTS = (Part.HUNG, Part.OTHER)
"""In a hang or a suspension, the samples do not count."""


class Standstills:
    """The start and the end of each standstill, by its part. Times count from the job's start."""

    def __init__(self, started_at: float) -> None:
        self.halted_at = NEVER
        """The moment at which the job was last hung or suspended."""
        self._started_at = started_at
        self._spans: dict[Part, list[tuple[float, float]]] = {p: [] for p in (*_HALTS, Part.PEERS)}
        self._suspended_at: float | None = None

    def follow(self, diagnosis: Diagnosis) -> None:
        fault, state, now = diagnosis.fault, diagnosis.state, diagnosis.now
        if fault and state.is_paused:
            self._add(Part.HUNG if fault.is_due else Part.PEERS, fault.since, now)
        elif (hangs := self._spans[Part.HUNG]) and _ends_in_hang(diagnosis):
            self._add(Part.HUNG, self._started_at + hangs[-1][0], now)
        if self._suspended_at is not None:
            self._add(Part.OTHER, self._suspended_at, now)
        self._suspended_at = now if state is State.SUSPENDED else None

    def halts(self, from_s: float, until_s: float) -> Iterator[tuple[Part, float, float]]:
        """Yield the part, start and end of each hang and suspension, cut to these two moments."""
        for part in _HALTS:
            for start_s, end_s in self._spans[part]:
                if start_s < until_s and from_s < end_s:
                    yield part, max(from_s, start_s), min(until_s, end_s)

    def free_s(self, second: int) -> float:
        """Return for how much of a second the job was neither hung nor suspended."""
        return 1 - sum(end_s - start_s for _, start_s, end_s in self.halts(second, second + 1))

    def waits_in(self, second: int) -> bool:
        """Return whether ranks stood and waited for others in a second."""
        return any(start_s <= second + 0.5 < end_s for start_s, end_s in self._spans[Part.PEERS])

    def forget(self, until_s: float) -> None:
        for spans in self._spans.values():
            spans[:] = [span for span in spans if span[1] > until_s]

    def _add(self, part: Part, since: float, now: float) -> None:
        spans, start_s = self._spans[part], since - self._started_at
        while spans and spans[-1][1] >= start_s:
            start_s = min(start_s, spans.pop()[0])
        spans.append((start_s, now - self._started_at))
        if part in _HALTS:
            self.halted_at = now


def _ends_in_hang(diagnosis: Diagnosis) -> bool:
    job = diagnosis.job
    return job.has_open_hang and any(rank.exit for rank in job.ranks[:SURVEYED_RANKS])
