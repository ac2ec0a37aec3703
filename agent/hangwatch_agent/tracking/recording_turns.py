"""When to record the next of a node's ranks that have no probe."""

from collections import deque
from statistics import fmean

from hangwatch_agent.stacks.time_use import TimeUse

RECORDING_S = 4
_GAP_S = 9.0
"""Between recordings. It is shorter on a node with few ranks."""
_CALM_GAP_S = 30.0
_FIRST_WATCH_S, _LEAST_WATCH_S = 120.0, 30.0
"""How long recordings stay frequent at a job's start, and after a surprise."""
_REMEMBERED = 16
_SURPRISE, _LEAST_ERROR = 2.0, 0.03
"""So many standard errors from the usual waiting share, and the least that one is taken to be."""


class RecordingTurns:
    """Recordings are far apart while each finds the waiting share that the others found.

    A rank that turns slow makes all of its peers wait more, so a recording of any rank shows it.
    """

    def __init__(self) -> None:
        self._turn = 0
        self._began_at: float | None = None
        self._cycle_s = self._gap_s = self._watch_until = 0.0
        self._uses: deque[TimeUse] = deque(maxlen=_REMEMBERED)

    def is_due(self, now: float) -> bool:
        gap_s = self._gap_s if now < self._watch_until else _CALM_GAP_S
        return self._began_at is None or now >= self._began_at + RECORDING_S + gap_s

    def begin(self, ranks: int, now: float) -> int:
        """The position of the rank whose turn it is."""
        self._gap_s = min(_GAP_S, max(0, ranks - 3) ** 2)
        self._cycle_s = ranks * (RECORDING_S + self._gap_s)
        if self._began_at is None:
            self._watch_until = now + max(_FIRST_WATCH_S, self._cycle_s)
        self._began_at, self._turn = now, self._turn + 1
        return self._turn % ranks

    def take(self, use: TimeUse, now: float) -> None:
        if self._uses:
            usual = fmean(each.waiting for each in self._uses)
            error = (1 - usual) * fmean(each.wait_error for each in self._uses)
            if abs(use.waiting - usual) > _SURPRISE * max(error, _LEAST_ERROR):
                self.watch_closely(now)
        self._uses.append(use)

    def watch_closely(self, now: float) -> None:
        """Until each rank has had another turn."""
        self._watch_until = max(self._watch_until, now + max(_LEAST_WATCH_S, self._cycle_s))
