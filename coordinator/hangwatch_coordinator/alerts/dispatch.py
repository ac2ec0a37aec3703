"""Turns the publisher's events into alerts, and hands them to a queue for each receiver."""

import threading
import time
from collections.abc import Sequence

from hangwatch_coordinator.alerts.alert import Alert
from hangwatch_coordinator.alerts.delivery import DeliveryQueue
from hangwatch_coordinator.alerts.receiver import Receiver
from hangwatch_coordinator.alerts.throttle import Throttle
from hangwatch_coordinator.incidents.publisher import Event

SHUTDOWN_S = 5.0
_RELEASE_EVERY_S = 5.0


class Dispatcher:
    """Turns changes to incidents into alerts, and queues them for every receiver."""

    def __init__(self, receivers: Sequence[Receiver]) -> None:
        self.site_url = ""
        """Where reports are served, if they are."""
        self._queues = [DeliveryQueue(receiver) for receiver in receivers]
        self._throttle = Throttle()
        self._lock = threading.Lock()  # Over the throttle, and so the order of alerts.
        self._stopping = threading.Event()
        threading.Thread(target=self._release_held, name="held alerts", daemon=True).start()

    def outcomes(self) -> dict[str, int]:
        """Count the suppressed alerts, and for each receiver the delivered and the failed ones."""
        return {
            name: sum(each.outcomes[name] for each in self._queues)
            for name in ("delivered", "failed")
        } | {"suppressed": self._throttle.suppressed}

    def on_event(self, event: Event) -> None:
        """Take a change to an incident, without waiting for any receiver."""
        alert = Alert(
            "closed" if event.change == "closed" else "opened",
            event.document,
            str(event.folder) if event.folder else None,
            f"{self.site_url}/incidents/{event.document['id']}" if self.site_url else None,
        )
        with self._lock:
            if event.change in ("opened", "closed"):
                self._post(self._throttle.admit(alert, time.monotonic()))
            else:
                self._throttle.revise(alert)

    def stop(self, within_s: float = SHUTDOWN_S) -> None:
        deadline = time.monotonic() + within_s
        self._stopping.set()
        with self._lock:
            self._post(self._throttle.release(time.monotonic(), is_last=True))
        for each in self._queues:
            each.hurry()
        for each in self._queues:
            each.finish(deadline)

    def _release_held(self) -> None:
        while not self._stopping.wait(_RELEASE_EVERY_S):
            with self._lock:
                self._post(self._throttle.release(time.monotonic()))

    def _post(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            for each in self._queues:
                each.post(alert)
