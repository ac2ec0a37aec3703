"""Learns how long a job usually pauses. The agent and the coordinator both ask this one learner."""

from collections import deque
from typing import NamedTuple

_REMEMBERED_LENGTHS = 10
"""A pause is remembered for at least this multiple of its own length, as long ones come rarely."""
_MOST_PAUSES = 64
_STEADY_S = 3.0
"""The first stretch of progress of this length ends the start-up."""


class Pause(NamedTuple):
    """A time without progress that is over."""

    ended_at: float
    length_s: float


class UsualPause:
    """Remembers the recent pauses that ended well, and tells which length is usual.

    A length is usual once `repeats` remembered pauses have reached it. A pause is forgotten after
    `remembered_s`. The caller must not note a pause that it knows was reported as a fault.
    """

    def __init__(self, *, repeats: int = 3, remembered_s: float = 300.0) -> None:
        self._repeats, self._remembered_s = repeats, remembered_s
        self._pauses: deque[Pause] = deque(maxlen=_MOST_PAUSES)
        self._steady_since: float | None = None
        self._is_starting = True

    def note_pause(self, ended_at: float, length_s: float) -> None:
        self._pauses.append(Pause(ended_at, length_s))
        self._steady_since = ended_at

    def note_progress(self, at: float) -> None:
        """Note that there has been no pause since the last one that was noted.

        The first steady stretch erases the pauses before it, since a start-up happens only once.
        """
        if self._steady_since is None:
            self._steady_since = at
        if self._is_starting and at - self._steady_since >= _STEADY_S:
            self._is_starting = False
            self._pauses.clear()

    def length_s(self, now: float) -> float:
        """Return the longest usual pause, or 0 if there is none."""
        lengths = sorted(
            length_s
            for ended_at, length_s in self._pauses
            if now - ended_at < max(self._remembered_s, _REMEMBERED_LENGTHS * length_s)
        )
        return lengths[-self._repeats] if len(lengths) >= self._repeats else 0.0
