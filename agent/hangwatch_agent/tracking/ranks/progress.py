"""Tells from cheap signals whether a rank is getting anywhere, or is in an unusual pause."""

from collections.abc import Callable, Iterable

from hangwatch_agent.probe.facts import Counts, Pause
from hangwatch_agent.tracking.processes.thread import postponed
from hangwatch_proto.pauses import UsualPause

_STANDING_S = 0.3
"""The counts of a job without pauses must stand for this long before that is unusual."""
_COUNTED_PAUSE_FACTOR = 1.5
"""Counts may stand for this multiple of their usual pause on top of that."""
_READ_PAUSE_MARGIN_S = 1.5
"""A pause that only readings measure may outlast the usual one by this much: a round, and slack."""
_MAX_TRUSTED_S = 10.0
"""A pause longer than this counts as unusual, however often the job makes it."""
_UNBROKEN_S = 4.5
"""After readings have shown no pause for this long, earlier pauses were not the job's rhythm."""
_SPARSE_S = 1.8
"""Readings this far apart may have a pause between them."""


class Progress:
    """Follows a rank's counts of calls and its signs of work, and knows its usual pause.

    That is learned from the counts once they have moved, and until then from the readings.
    """

    def __init__(self, now: float, is_silent: Callable[[float], bool]) -> None:
        """`is_silent` tells whether the probe owes a message, so that its counts tell nothing."""
        self._is_silent = is_silent
        self.counts: Counts | None = None
        self.works = True
        """Whether the last reading showed work."""
        self.worked_at = now
        self.quiet_s = 0.0
        """For how long the main thread has not run at all, or its GPU has only spun."""
        self.usual_pause_s = 0.0
        self._usual = UsualPause()
        self._stirred_at = self._read_at = now
        self._unbroken_s = self._fault_at = 0.0

    @property
    def counted_at(self) -> float:
        """When its counts last changed. 0 if they never did."""
        return self.counts.changed_at if self.counts else 0.0

    @property
    def counts_stand(self) -> bool:
        """Whether its latest counts of calls have stood still for longer than is usual."""
        return self.is_standstill(self.counts)

    def is_standstill(self, counts: Counts | None) -> bool:
        """Tell whether these counts have moved before, and now stand for longer than is usual."""
        trusted_s = min(_MAX_TRUSTED_S, _STANDING_S + _COUNTED_PAUSE_FACTOR * self.usual_pause_s)
        return counts is not None and counts.changes > 0 and counts.still_s >= trusted_s

    def counts_advance(self, now: float) -> bool:
        """Tell whether the counts are fresh, and move or are in a usual pause."""
        return bool(self.counted_at) and not (self._is_silent(now) or self.counts_stand)

    def idle_s(self, now: float) -> float:
        """Return for how long it has shown no work."""
        return now - self.worked_at

    def is_in_unusual_pause(self, now: float) -> bool:
        """Tell whether it shows no work, in a pause that is longer than usual."""
        if self.works or self.counts_advance(now):
            return False
        return self.counts_stand or self.idle_s(now) >= self.longest_usual_idle_s

    @property
    def longest_usual_idle_s(self) -> float:
        """For how long its readings may show no work before the pause is unusual."""
        return self.usual_pause_s and min(_MAX_TRUSTED_S, self.usual_pause_s + _READ_PAUSE_MARGIN_S)

    def take_counts(self, counts: Counts | None, pauses: Iterable[Pause]) -> None:
        """Take the probe's latest counts of calls, and learn from the pauses that have ended."""
        last = self.counts
        if counts and last and (counts.issued, counts.changes) == (last.issued, last.changes):
            counts = counts._replace(since=max(counts.since, last.since))  # Keeps a discount.
        had_counted, self.counts = self.counted_at, counts
        if not (counts and counts.changes):
            return
        if not had_counted:
            self._usual = UsualPause()
        for pause in pauses:
            if pause.length_s >= _STANDING_S:
                self._note_pause(pause.ended_at, pause.length_s)
        self._usual.note_progress(counts.since)
        self.usual_pause_s = self._usual.length_s(counts.since)

    def take_reading(self, now: float, *, works: bool, is_quiet: bool) -> None:
        """Take in a reading. It is quiet if the main thread did not run, or its GPU only spins."""
        gap_s, self._read_at, self.works = now - self._read_at, now, works
        if works:
            self.worked_at = now
        if works or not is_quiet:
            self._stirred_at = now
            if not self.counted_at:
                self._learn_from_reading(gap_s, now)
        self.quiet_s = now - self._stirred_at

    def note_fault(self, now: float) -> None:
        """Note that the present pause has been reported as a fault, so it never becomes usual."""
        self._fault_at = now

    def discount(self, gap_s: float, until: float) -> None:
        """Take a suspension out of the present pause."""
        self.worked_at = postponed(self.worked_at, gap_s, until)
        self._stirred_at = postponed(self._stirred_at, gap_s, until)
        if counts := self.counts:
            since = postponed(counts.since, gap_s, until)
            self.counts = counts._replace(since=since, read_at=max(since, counts.read_at))

    def _note_pause(self, ended_at: float, length_s: float) -> None:
        if not ended_at - length_s < self._fault_at <= ended_at:
            self._usual.note_pause(ended_at, length_s)

    def _learn_from_reading(self, gap_s: float, now: float) -> None:
        self._unbroken_s += gap_s if gap_s < _SPARSE_S else 0
        if self.quiet_s:
            self._note_pause(now, self.quiet_s)
            self._unbroken_s = 0.0
        elif self._unbroken_s > _UNBROKEN_S:
            self._usual, self._unbroken_s = UsualPause(), 0.0
        self.usual_pause_s = self._usual.length_s(now)
