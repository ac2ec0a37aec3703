"""When to take a rank's stacks. A dump costs a hundred times as much as a look at /proc."""

from collections import deque

from hangwatch_agent.tracking.processes.thread import postponed

_RECENT_S = 300.0
"""How long a quiet spell is remembered."""
_STEADY_S = 4.5
"""After so long without a quiet spell, the earlier ones were start-up and not the job's rhythm."""
_SPARSE_S = 1.8
"""Readings this far apart may have a quiet spell between them."""
_MAX_USUAL_PAUSE_S = 10.0
"""A pause longer than this is in doubt, however usual it is."""
_USUAL_SPELLS = 3
"""How many quiet spells of a length make it usual."""
_MARGIN_S = 1.5
"""By how much a pause may outlast the usual one before it is in doubt."""
_EAGER_S = 8.0
"""For how long a rank that has fallen quiet is dumped every second."""
_WATCHFUL_S = 60.0
"""For how long after its last work it is dumped every 2 s. Then every 5 s."""
_DETOUR_S = 2.0
"""A rank that works for this long without a collective has left its usual loop."""


class DumpSchedule:
    """Tells from cheap readings whether a rank's progress is in doubt, and how often to dump it."""

    def __init__(self, now: float) -> None:
        self.lively_at = now
        """When the cheap signals last showed work."""
        self.is_lively = True
        self.counts_stand: bool | None = None
        """Whether its counts of calls stand for longer than usual. None without fresh ones."""
        self._restless_at = self._observed_at = now
        self._quiet_spells: deque[tuple[float, float]] = deque(maxlen=16)
        self._quiet_s = self._steady_s = 0.0

    def observe(self, now: float, *, lively: bool, quiet: bool) -> None:
        """`quiet`: the main thread did not run at all, or its GPU only spins."""
        self.is_lively = lively
        if lively:
            self.lively_at = now
        gap_s, self._observed_at = now - self._observed_at, now
        if lively or not quiet:
            self._steady_s += gap_s if gap_s < _SPARSE_S else 0
            if self._quiet_s:
                self._quiet_spells.append((now, self._quiet_s))
                self._steady_s = 0.0
            elif self._steady_s > _STEADY_S:
                self._quiet_spells.clear()
            self._restless_at = now
        self._quiet_s = now - self._restless_at

    def discount(self, gap_s: float, until: float) -> None:
        """Take a suspension out of the present pause."""
        self.lively_at = postponed(self.lively_at, gap_s, until)
        self._restless_at = postponed(self._restless_at, gap_s, until)

    def calm_s(self, now: float) -> float:
        return now - self.lively_at

    def in_doubt(self, now: float) -> bool:
        if self.counts_stand is not None:
            return not self.is_lively and self.counts_stand
        return not self.is_lively and self.calm_s(now) >= self._usual_pause_s(now)

    def interval_s(self, now: float, *, moving: bool) -> float | None:
        """Between dumps. None while there is no doubt."""
        if not self.in_doubt(now):
            return None
        if 0 < self._quiet_s < self._usual_pause_s(now) + _EAGER_S:
            return 1.0
        if moving:
            return 8.0
        return 2.0 if self.calm_s(now) < _WATCHFUL_S else 5.0

    def _usual_pause_s(self, now: float) -> float:
        """A job with long steps falls quiet all the time. Learn that, but not from one pause."""
        spells = sorted(length for at, length in self._quiet_spells if at > now - _RECENT_S)
        if len(spells) < _USUAL_SPELLS:
            return 0.0
        return min(_MAX_USUAL_PAUSE_S, spells[-_USUAL_SPELLS] + _MARGIN_S)


def detour_interval_s(now: float, collective_at: float) -> float | None:
    """Between dumps of a rank that works but has left off its collectives. If all ranks do, none
    waits, and only the step counter can show that the job stands still.
    """
    away_s = now - collective_at
    return max(_DETOUR_S, away_s / 10) if collective_at and away_s > _DETOUR_S else None
