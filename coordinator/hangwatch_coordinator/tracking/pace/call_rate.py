"""Notices when a job's rate of calls falls from one steady level to another."""

import math
from collections import deque
from itertools import pairwise
from statistics import median

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.records import CallCounts

_WINDOW_CALLS = 8
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S, _WINDOW_SHARE = 0.8, 5.0, 0.1
"""A rate is measured over that share of the job's age, so a young job soon has a level too."""
_KEPT_LEVELS = 16
_LEAST_UNEVEN_WINDOWS = 3
"""The median of so many windows is a job's first level, though no two in a row agreed.

A young job's windows hold few calls, so one call more or less can make them differ.
"""


class CallRate:
    """Follows the counts of one rank, whose calls keep pace with the whole job's steps."""

    def __init__(self) -> None:
        self._window_start: CallCounts | None = None
        self._last_rate = self._age_s = 0.0
        self._levels: deque[float] = deque(maxlen=_KEPT_LEVELS)
        """Each is a rate that two windows in a row agreed on."""
        self._first_rates: deque[float] = deque(maxlen=_KEPT_LEVELS)
        """Those of the windows before the first level."""
        self._is_tentative = False
        """The last level is new, and no further window has agreed with it yet."""

    def follow(self, counts: CallCounts) -> None:
        start = self._window_start
        if start is None or counts.issued < start.issued or start.changed_at == NEVER:
            self._window_start = counts
            return
        calls, seconds = counts.issued - start.issued, counts.read_at - start.read_at
        window_s = min(_LONGEST_WINDOW_S, max(_SHORTEST_WINDOW_S, _WINDOW_SHARE * self._age_s))
        if calls < _WINDOW_CALLS or seconds < window_s:
            return
        self._age_s += seconds
        rate = calls / seconds
        if _are_same(rate, self._last_rate):
            uneven = [] if self._levels else list(self._first_rates)[:-1]
            if len(uneven) >= _LEAST_UNEVEN_WINDOWS:
                self._levels.append(median(uneven))
            has_held = bool(self._levels) and _are_same(rate, self._levels[-1])
            # A level follows a gradual change, which is thus no fall. One that did not hold came
            # from windows that had a part of the change in them.
            if has_held or self._is_tentative:
                self._levels.pop()
            self._is_tentative = bool(self._levels) and not has_held
            self._levels.append((rate + self._last_rate) / 2)
        elif not self._levels:
            self._first_rates.append(rate)
        self._window_start, self._last_rate = counts, rate

    def falls(self) -> tuple[float, ...]:
        """Return the share of the rate that was lost in each sudden fall to the present level."""
        return tuple(
            1 - after / before
            for before, after in pairwise(self._levels)
            if after < before and _are_same(after, self._levels[-1])
        )


def _are_same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=limits.SAME_RATE)
