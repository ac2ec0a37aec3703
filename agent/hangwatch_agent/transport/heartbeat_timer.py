"""Decides when the next heartbeat is sent."""

import random

BACKLOG_S = 0.1
"""Heartbeats are this far apart while records wait for room in one."""
_FULL_RATE_S = 1.0
"""Unless the coordinator asks for a longer interval than this, each round ends in a heartbeat."""


class HeartbeatTimer:
    """Keeps heartbeats to the interval that the coordinator has asked for, unless there is news."""

    def __init__(self) -> None:
        self.has_news = False
        """Something has happened that must not wait for the next heartbeat that is due."""
        self._interval_s, self._sent_at, self._due_at = _FULL_RATE_S, 0.0, 0.0

    def set_interval(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._due_at = self._sent_at + next_heartbeat_s(interval_s, was_due=False)

    def is_due(self, now: float, *, ends_round: bool, has_backlog: bool) -> bool:
        is_time = self._interval_s <= _FULL_RATE_S or now > self._due_at - _FULL_RATE_S / 2
        return (ends_round and is_time) or (has_backlog and now - self._sent_at >= BACKLOG_S)

    def note_sent(self, now: float, *, was_due: bool) -> None:
        self._sent_at, self.has_news = now, False
        self._due_at = now + next_heartbeat_s(self._interval_s, was_due=was_due)


def next_heartbeat_s(interval_s: float, *, was_due: bool) -> float:
    """Return the time from one heartbeat to the next.

    All agents of a job report out of turn at the same moment, so the time after such a heartbeat is
    random, which spreads them out again.
    """
    return interval_s if was_due or interval_s <= 1 else interval_s * random.uniform(0.5, 1.5)
