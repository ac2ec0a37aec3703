"""Defines what every receiver of alerts must do, and the error for a failure to reach one."""

import email.utils
import time
from abc import ABC, abstractmethod
from datetime import timezone

from hangwatch_coordinator.alerts.alert import Alert

SILENCE_S = 10.0
"""How long a receiver on the network may take to answer."""
_TRY_LATER = (408, 425, 429)


class Undelivered(Exception):
    """An alert did not reach its receiver."""

    def __init__(self, reason: str, *, is_final: bool = False, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.is_final, self.retry_after_s = is_final, retry_after_s

    @classmethod
    def for_status(cls, status: int, retry_after: str | None) -> "Undelivered":
        """Return the error for an HTTP status, given the answer's Retry-After header."""
        is_final = status < 500 and status not in _TRY_LATER
        wait_s = 0.0 if is_final else _seconds_until(retry_after or "")
        return cls(f"it answered HTTP {status}", is_final=is_final, retry_after_s=wait_s)


class Receiver(ABC):
    """A place to which alerts are sent."""

    name: str
    keeps_state = False
    """It holds an alert open until it is closed, and drops a closing that had no opening."""

    @abstractmethod
    def send(self, alert: Alert) -> None:
        """Deliver one alert, or raise Undelivered."""

    def abandon(self) -> None:  # noqa: B027
        """End whatever `send` has left running. Another thread calls this as the process ends."""


def _seconds_until(retry_after: str) -> float:
    """Read a Retry-After header, which holds seconds or a date. Anything else counts as 0."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        when = email.utils.parsedate_to_datetime(retry_after)
        return max(0.0, when.replace(tzinfo=when.tzinfo or timezone.utc).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0
