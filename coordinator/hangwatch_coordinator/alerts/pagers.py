"""Opens and closes alerts in PagerDuty and Opsgenie, under the incident's id.

apprise reads their URLs, but does not send to them. Most of its releases cannot resolve an alert in
PagerDuty, and it closes one in Opsgenie by the id of the request, which is not that of the alert.
"""

import contextlib
import time
from abc import abstractmethod
from typing import Any
from urllib.parse import quote

import requests

from hangwatch_coordinator.alerts.alert import Alert
from hangwatch_coordinator.alerts.receiver import SILENCE_S, Receiver, Undelivered

_Body = dict[str, Any]
"""The JSON of a request to a paging service."""

ENDPOINTS = {
    ("pagerduty", "us"): "https://events.pagerduty.com/v2/enqueue",
    ("pagerduty", "eu"): "https://events.eu.pagerduty.com/v2/enqueue",
    ("opsgenie", "us"): "https://api.opsgenie.com/v2/alerts",
    ("opsgenie", "eu"): "https://api.eu.opsgenie.com/v2/alerts",
    ("jira", "us"): "https://api.atlassian.com/jsm/ops/integration/v2/alerts",
    ("jira", "eu"): "https://api.atlassian.com/jsm/ops/integration/v2/alerts",
}
_SUMMARY_CHARS = 1024
_MESSAGE_CHARS, _MOST_RESPONDERS = 130, 50
_CREATION_S, _CREATION_POLL_S = 2.0, 0.2
"""How long a closing waits for Opsgenie to create the alert, and how often it asks."""


class _Pager(Receiver):
    """A service that knows an alert by a key, so that a repeated request pages nobody twice."""

    keeps_state = True

    def __init__(self, name: str, url: str, plugin: Any) -> None:
        """Set up the receiver. `plugin` is what apprise has made of the URL."""
        self.name, self._plugin, self._url_fields = name, plugin, plugin.parse_url(url)
        self._endpoint = ENDPOINTS[plugin.secure_protocol, plugin.region_name]
        self._headers = {"User-Agent": "hangwatch"}
        self._shared_key: str | None = None
        """A key that the URL gives. All incidents then share one alert, until the last closes."""
        self._open: set[str] = set()

    def send(self, alert: Alert) -> None:
        incident_id = alert.incident["id"]
        key = self._shared_key or f"hangwatch-{incident_id}"
        if alert.event == "opened":
            self._open_alert(alert, key)
            self._open.add(incident_id)
        else:
            self._open.discard(incident_id)
            if not (self._shared_key and self._open):
                self._close_alert(alert, key)

    @abstractmethod
    def _open_alert(self, alert: Alert, key: str) -> None: ...

    @abstractmethod
    def _close_alert(self, alert: Alert, key: str) -> None: ...

    def _post(self, path: str, fields: _Body) -> requests.Response:
        answer = self._request("POST", path, _without_blanks(fields))
        if not 200 <= answer.status_code < 300:
            raise Undelivered.for_status(answer.status_code, answer.headers.get("Retry-After"))
        return answer

    def _request(self, method: str, path: str, body: _Body | None = None) -> requests.Response:
        try:
            return requests.request(
                method,
                self._endpoint + path,
                json=body,
                headers=self._headers,
                timeout=SILENCE_S,
                verify=self._plugin.verify_certificate,
                allow_redirects=False,
            )
        except requests.Timeout:
            raise Undelivered(f"no answer in {SILENCE_S:g} s") from None
        except requests.exceptions.SSLError:
            raise Undelivered("TLS failed") from None
        except requests.RequestException:
            raise Undelivered("the connection failed") from None


class PagerDuty(_Pager):
    """Triggers and resolves alerts through the Events API v2."""

    def __init__(self, name: str, url: str, plugin: Any) -> None:
        super().__init__(name, url, plugin)
        self._shared_key = self._url_fields["qsd"].get("dedup")

    def _open_alert(self, alert: Alert, key: str) -> None:
        plugin = self._plugin
        # Older releases of apprise take no severity.
        severity = getattr(plugin, "severity", None)
        payload = {
            "summary": f"{alert.title}\n{alert.body}"[:_SUMMARY_CHARS],
            "severity": severity or ("warning" if alert.is_warning else "critical"),
            "source": plugin.source,
            "component": plugin.component,
            "group": plugin.group,
            "class": plugin.class_id,
            "custom_details": {"report": alert.body, **plugin.details},
        }
        links = [{"href": link} for link in (alert.report_url, plugin.click) if link]
        more = {"payload": _without_blanks(payload), "links": links, "client": "hangwatch"}
        self._post("", self._event("trigger", key) | more)

    def _close_alert(self, alert: Alert, key: str) -> None:
        self._post("", self._event("resolve", key))

    def _event(self, action: str, key: str) -> _Body:
        routing_key = self._plugin.integration_key
        return {"routing_key": routing_key, "event_action": action, "dedup_key": key}


class Opsgenie(_Pager):
    """Creates and closes alerts through the Alert API, which Jira Service Management has too."""

    def __init__(self, name: str, url: str, plugin: Any) -> None:
        super().__init__(name, url, plugin)
        self._shared_key = plugin.alias
        self._headers["Authorization"] = f"GenieKey {plugin.apikey}"
        self._creations: dict[str, str] = {}
        """For each open alert, the id of the request that created it."""

    def _open_alert(self, alert: Alert, key: str) -> None:
        plugin = self._plugin
        fields = {
            "message": alert.title[:_MESSAGE_CHARS],
            "alias": key,
            "description": alert.body,
            "responders": plugin.targets[:_MOST_RESPONDERS],
            "tags": self._url_fields.get("tags"),
            "details": {"type": "warning" if alert.is_warning else "failure", **plugin.details},
            "entity": plugin.entity,
            "priority": f"P{plugin.priority}",
            "source": "hangwatch",
            "user": plugin.user,
        }
        answer = self._post("", fields)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            self._creations[key] = str(answer.json()["requestId"])

    def _close_alert(self, alert: Alert, key: str) -> None:
        if request_id := self._creations.pop(key, None):
            self._await_creation(request_id)
        fields = {"source": "hangwatch", "user": self._plugin.user, "note": alert.body}
        self._post(f"/{quote(key, safe='')}/close?identifierType=alias", fields)

    def _await_creation(self, request_id: str) -> None:
        """Wait until Opsgenie has created an alert, or its closing could come first and be lost."""
        path, deadline = f"/requests/{quote(request_id, safe='')}", time.monotonic() + _CREATION_S
        while self._request("GET", path).status_code == 404 and time.monotonic() < deadline:
            time.sleep(_CREATION_POLL_S)


PAGERS: dict[str, type[PagerDuty | Opsgenie]] = {
    "pagerduty": PagerDuty,
    "opsgenie": Opsgenie,
    "jira": Opsgenie,
}
"""By the scheme of their URLs."""


def _without_blanks(fields: _Body) -> _Body:
    return {name: value for name, value in fields.items() if value}
