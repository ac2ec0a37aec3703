"""Keeps memory, GPU and step readings over time in bounded space: the older, the sparser."""

from array import array
from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.ranks.progress import is_training, step_of
from hangwatch_coordinator.model.assessment import StepKey
from hangwatch_coordinator.model.evidence import HistoryPoint, Node, Rank
from hangwatch_coordinator.model.timing import Pace

_KEPT_S = 7200.0
_POINTS_PER_AGE = 20
"""Neighbouring points are about a twentieth of their age apart."""
_THIN_EVERY = 16


class History:
    """The readings of one job on one node."""

    def __init__(self) -> None:
        self.points: tuple[HistoryPoint, ...] = ()
        self._ranks: tuple[int, ...] = ()
        self._scope = ""
        self._added = 0

    def add(self, node: Node, ranks: Sequence[Rank], step_key: StepKey | None, pace: Pace) -> None:
        """Add a point for this heartbeat. None follows an exit, so the last show its cause."""
        now = node.heard_at
        if any(rank.exit for rank in ranks) or (self.points and now - self.points[-1].at < 0.5):
            return
        scope = node.memory.scope if node.memory else ""
        if (node.ranks, scope) != (self._ranks, self._scope):
            self.points, self._ranks, self._scope = (), node.ranks, scope
        values: list[float] = []
        for rank in ranks:
            gpu = rank.gpus[0] if rank.gpus else None
            percent, watts = (gpu.utilization_percent, gpu.power_watts) if gpu else (None, None)
            values += (
                rank.process.own_bytes,
                rank.workers_bytes,
                -1 if percent is None else percent,
                -1 if watts is None else watts,
            )
        used = node.memory.used_bytes if node.memory else 0
        training = any(is_training(rank, now) for rank in ranks)
        step, rate = _latest_step(ranks, step_key), pace.steps_per_second
        self.points += (HistoryPoint(now, used, training, step, array("f", values), rate),)
        self._added += 1
        if self._added % _THIN_EVERY == 0:
            self._thin(now)

    def of(self, node: Node) -> Sequence[HistoryPoint]:
        return self.points if node.ranks == self._ranks else ()

    def _thin(self, now: float) -> None:
        kept: list[HistoryPoint] = []
        for point in self.points:
            age = now - point.at
            if age < _KEPT_S and (not kept or point.at - kept[-1].at >= age / _POINTS_PER_AGE):
                kept.append(point)
        self.points = tuple(kept)


def _latest_step(ranks: Sequence[Rank], step_key: StepKey | None) -> int | None:
    """Return the step that was read last, or the highest of several that were read together."""
    readings = [(step.known_at, step.value) for rank in ranks if (step := step_of(rank, step_key))]
    return max(readings)[1] if readings else None
