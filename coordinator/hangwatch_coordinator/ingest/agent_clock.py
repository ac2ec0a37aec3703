"""Translates the times of one agent's clock into ours."""

import math

from hangwatch_coordinator.model.evidence import NEVER

MOST_S = 1e10
"""A reading of a clock beyond this is not a time."""
_DRIFT = 1e-3
"""Two clocks are taken to drift apart by at most this many seconds a second."""
_JUMP_S = 2.0
"""A larger change between two clocks is a jump, and not a delay on the network."""
_STEADY_S, _STEADY_HEARTBEATS = 10.0, 4
"""A lag is the agent's clock's own once it has lasted this long and for this many heartbeats.

Where heartbeats are rare, a busy coordinator may hold up two in a row alike.
"""


class Times(dict[float, float]):
    """Maps the agent's times in one heartbeat to ours. It has many, but few that differ."""

    def __init__(self, clock: float, offset: float, jumped_at: float, jump_s: float) -> None:
        self._clock, self._offset, self._jumped_at, self._jump_s = clock, offset, jumped_at, jump_s

    def __missing__(self, at: float) -> float:
        if at > self._clock:  # Nothing has happened after the heartbeat.
            ours = self._clock + self._offset
        elif at and at > -MOST_S:  # NaN fails both tests.
            ours = at + self._offset + (self._jump_s if at <= self._jumped_at else 0)
        else:
            ours = NEVER
        self[at] = ours
        return ours


class AgentClock:
    """Estimates how one agent's clock differs from ours, from when its heartbeats arrive."""

    def __init__(self) -> None:
        self._offset, self._clock, self._heard_at = math.inf, math.inf, 0.0
        self._jumped_at, self._jump_s = -math.inf, 0.0
        self._lagging_since, self._lag_offset, self._lagging_heartbeats = 0.0, math.inf, 0

    def read(self, clock: float, now: float) -> Times:
        """Return the translation for a heartbeat that shows `clock` and has arrived `now`."""
        offset = now - clock
        if clock < self._clock:
            self._jumped_at = -math.inf
        elif offset < self._offset - _JUMP_S:
            # It has leapt ahead, which must not make a moment's wait look like hours.
            self._jumped_at, self._jump_s = self._clock, self._offset - offset
        elif not self._has_fallen_behind(offset, now):
            # The heartbeat that travelled fastest tells best how the two clocks differ.
            offset = min(offset, self._offset + _DRIFT * (now - self._heard_at))
        self._offset, self._clock, self._heard_at = offset, clock, now
        return Times(clock, offset, self._jumped_at, self._jump_s)

    def _has_fallen_behind(self, offset: float, now: float) -> bool:
        """Return whether the agent's clock has stood still for a while, as in a paused VM.

        Delays come and go, so only a lag that stays shows that.
        """
        if offset <= self._offset + _JUMP_S:
            self._lag_offset = math.inf
            return False
        if abs(offset - self._lag_offset) > _JUMP_S:
            self._lagging_since, self._lag_offset, self._lagging_heartbeats = now, offset, 0
        self._lagging_heartbeats += 1
        lagged_s = now - self._lagging_since
        return lagged_s >= _STEADY_S and self._lagging_heartbeats >= _STEADY_HEARTBEATS
