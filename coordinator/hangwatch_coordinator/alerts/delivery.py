"""Takes alerts to one receiver, in order, on a thread of its own."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.alerts.alert import Alert
from hangwatch_coordinator.alerts.receiver import Receiver, Undelivered

log = logging.getLogger(__name__)

RETRY_WAITS_S = (1.0, 5.0, 20.0, 60.0)
MOST_QUEUED = 100
_HURRIED_WAIT_S = 0.3
_LONGEST_PAUSE_S = 3600.0
"""A receiver that asks for a longer pause with Retry-After gets one of this length."""


class DeliveryQueue:
    """The alerts that wait for one receiver. It retries those that fail."""

    def __init__(self, receiver: Receiver, retry_waits_s: Sequence[float] = RETRY_WAITS_S) -> None:
        self.outcomes = Counter(delivered=0, failed=0)
        self._receiver, self._retry_waits_s = receiver, retry_waits_s
        self._queue: deque[Alert] = deque()
        self._unopened: set[str] = set()
        """The incidents in the queue whose opening was dropped from it."""
        self._changed = threading.Condition()  # Over those two and `outcomes`.
        self._hurry, self._abandoned = threading.Event(), threading.Event()
        self._paused_until = 0.0
        self._thread = threading.Thread(target=self._run, name="alerts", daemon=True)
        self._thread.start()

    def post(self, alert: Alert) -> None:
        with self._changed:
            if self._receiver.keeps_state and not alert.was_announced:
                self._queue.append(replace(alert, event="opened"))
            self._queue.append(alert)
            while len(self._queue) > MOST_QUEUED:
                self._give_up(self._take_least_needed(), "too many newer ones are waiting")
            self._changed.notify()

    def hurry(self) -> None:
        """Shorten the waits between attempts, because the coordinator is stopping."""
        with self._changed:
            self._hurry.set()
            self._changed.notify()

    def finish(self, deadline: float) -> None:
        """Wait until the deadline for the queue to empty, and then abandon what is left."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            log.warning("stopping before %s has taken every alert", self._receiver.name)
            self._abandoned.set()
            self._receiver.abandon()
            self._thread.join(0.2)  # For a command's file to be removed.

    def _take_least_needed(self) -> Alert:
        """Remove and return the alert whose loss does the least harm.

        A lost closing would leave its alert open for ever, so it is the last to be dropped.
        """
        closed = {each.incident["id"] for each in self._queue if each.event == "closed"}
        opened = {each.incident["id"] for each in self._queue if each.event == "opened"}
        self._unopened &= closed | opened

        def need(alert: Alert) -> int:
            incident_id = alert.incident["id"]
            if alert.event == "opened":
                return 1 if incident_id in closed else 2
            return 0 if incident_id in self._unopened else 3

        alert = min(self._queue, key=need)
        self._queue.remove(alert)
        self._unopened.add(alert.incident["id"])
        return alert

    def _run(self) -> None:
        while not self._abandoned.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._hurry.is_set())
                if not self._queue:
                    return
                alert = self._queue.popleft()
            problem = self._deliver(alert)
            with self._changed:
                if problem is None:
                    self.outcomes["delivered"] += 1
                elif not self._abandoned.is_set():
                    self._give_up(alert, str(problem))

    def _deliver(self, alert: Alert) -> Undelivered | None:
        problem = self._attempt(alert)
        for wait_s in self._retry_waits_s:
            if problem is None or problem.is_final or self._abandoned.is_set():
                break
            if self._hurry.wait(wait_s) and self._abandoned.wait(_HURRIED_WAIT_S):
                break
            problem = self._attempt(alert)
        return problem

    def _attempt(self, alert: Alert) -> Undelivered | None:
        # The pause holds for the next alert too, and also when time is short.
        if self._abandoned.wait(max(0.0, self._paused_until - time.monotonic())):
            return Undelivered("the coordinator has stopped")
        try:
            self._receiver.send(alert)
        except Undelivered as problem:
            self._paused_until = time.monotonic() + min(problem.retry_after_s, _LONGEST_PAUSE_S)
            return problem
        except Exception as error:  # A library's own message may quote the URL.
            return Undelivered(type(error).__name__)
        return None

    def _give_up(self, alert: Alert, reason: str) -> None:
        self.outcomes["failed"] += 1
        log.warning(
            "could not tell %s that incident %s %s: %s",
            self._receiver.name,
            alert.incident["id"],
            alert.event,
            reason,
        )
