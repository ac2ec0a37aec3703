"""Tells from a rank's counts of calls whether it is getting anywhere."""

from collections import deque

from hangwatch_agent.probe.facts import Counts, Pause
from hangwatch_agent.tracking.processes.thread import postponed

_STANDING_S = 0.3
"""For how long the counts of a job without pauses must stand before its progress is in doubt."""
_PAUSE_FACTOR = 1.5
_MAX_TRUSTED_S = 10.0
"""A pause longer than this is in doubt, however usual it is."""
_USUAL_PAUSES = 3
"""How many pauses of a length make it usual."""
_REMEMBERED_S, _REMEMBERED_LENGTHS = 300.0, 10
"""A pause is remembered for this long, or for so many times its own length."""
_STEADY_S = 3.0
"""Pauses before the first stretch of this long without one belong to start-up."""
_SILENT_S = 2.5
"""A probe that has said nothing for this long cannot get the GIL, and its counts tell nothing."""


class CallProgress:
    """A rank's latest counts, and the pauses that are usual for it."""

    def __init__(self) -> None:
        self.counts: Counts | None = None
        self.usual_pause_s = 0.0
        self._pauses: deque[Pause] = deque(maxlen=64)
        self._moving_since = 0.0
        self._has_started = False

    @property
    def changed_at(self) -> float:
        return self.counts.changed_at if self.counts else 0.0

    @property
    def stands(self) -> bool:
        """The counts have moved before, and now stand for longer than is usual."""
        return self.is_standstill(self.counts)

    def is_standstill(self, counts: Counts | None) -> bool:
        trusted_s = min(_MAX_TRUSTED_S, _STANDING_S + _PAUSE_FACTOR * self.usual_pause_s)
        return counts is not None and counts.changes > 0 and counts.still_s >= trusted_s

    def advances(self, now: float) -> bool:
        """The counts move, or are in a usual pause."""
        counts = self.counts
        is_fresh = counts is not None and counts.changes > 0 and now - counts.read_at < _SILENT_S
        return is_fresh and not self.stands

    def update(self, counts: Counts | None, pauses: list[Pause]) -> None:
        last = self.counts
        if counts and last and (counts.issued, counts.changes) == (last.issued, last.changes):
            counts = counts._replace(since=max(counts.since, last.since))  # Keeps a discount.
        self.counts = counts
        if not (counts and counts.changes):
            return
        self._pauses.extend(pause for pause in pauses if pause.length_s >= _STANDING_S)
        last_pause_at = self._pauses[-1].ended_at if self._pauses else counts.since
        self._moving_since = self._moving_since or counts.since
        if not self._has_started and counts.since - last_pause_at >= _STEADY_S:
            self._pauses.clear()
        self._has_started |= not self._pauses and counts.since - self._moving_since >= _STEADY_S
        lengths = sorted(
            length
            for ended_at, length in self._pauses
            if counts.since - ended_at < max(_REMEMBERED_S, _REMEMBERED_LENGTHS * length)
        )
        self.usual_pause_s = lengths[-_USUAL_PAUSES] if len(lengths) >= _USUAL_PAUSES else 0.0

    def discount(self, gap_s: float, until: float) -> None:
        """Take a suspension out of the present pause."""
        if counts := self.counts:
            since = postponed(counts.since, gap_s, until)
            self.counts = counts._replace(since=since, read_at=max(since, counts.read_at))
