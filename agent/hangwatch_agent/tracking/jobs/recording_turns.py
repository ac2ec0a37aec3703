"""When to record the next of a node's ranks that have no probe."""

from collections import deque
from statistics import fmean, pstdev

RECORDING_S = 4
_GAP_S = 9.0
"""Between recordings. It is shorter on a node with few ranks."""
_CALM_PERIOD_S, _CALM_CYCLE_S = 34.0, 280.0
"""From one rare recording to the next, and the most until a rank has its next turn."""
_FIRST_WATCH_S, _LEAST_WATCH_S = 120.0, 60.0
"""How long recordings stay frequent at a job's start, and after a surprise."""
_REMEMBERED = 16
_SURPRISE = 2.0
"""Standard deviations of the waiting shares so far."""
_LEAST_DEVIATION, _MOST_DEVIATION = 0.03, 0.08
"""Where they vary by more, a single recording would not show that a rank has turned slow."""


class RecordingTurns:
    """Recordings are far apart while each finds the waiting share that the others found.

    A rank that turns slow makes all of its peers wait more, so a recording of any rank shows it.
    """

    def __init__(self) -> None:
        self._turn = 0
        self._began_at: float | None = None
        self._period_s = self._calm_period_s = self._cycle_s = self._watch_until = 0.0
        self._shares: deque[float] = deque(maxlen=_REMEMBERED)

    def is_due(self, now: float) -> bool:
        period_s = self._period_s if now < self._watch_until else self._calm_period_s
        return self._began_at is None or now >= self._began_at + period_s

    def begin(self, ranks: int, now: float) -> int:
        """The position of the rank whose turn it is."""
        self._period_s = RECORDING_S + min(_GAP_S, max(0, ranks - 3) ** 2)
        self._calm_period_s = max(self._period_s, min(_CALM_PERIOD_S, _CALM_CYCLE_S / ranks))
        self._cycle_s = ranks * self._period_s
        if self._began_at is None:
            self._watch_until = now + max(_FIRST_WATCH_S, self._cycle_s)
        self._began_at, self._turn = now, self._turn + 1
        return self._turn % ranks

    def take(self, waiting: float, now: float) -> None:
        """The waiting share that a recording found."""
        if self._shares:
            deviation = max(pstdev(self._shares), _LEAST_DEVIATION)
            is_surprise = abs(waiting - fmean(self._shares)) > _SURPRISE * deviation
            if is_surprise or deviation > _MOST_DEVIATION:
                self.watch_closely(now)
        self._shares.append(waiting)

    def watch_closely(self, now: float) -> None:
        """Until each rank has had another turn."""
        self._watch_until = max(self._watch_until, now + max(_LEAST_WATCH_S, self._cycle_s))
