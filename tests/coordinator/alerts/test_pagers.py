"""Paging services, played on loopback as their documentation describes them.

PagerDuty: "Events API v2 Overview" and "Send an Alert Event". Opsgenie: "Alert API".
"""

import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import requests

from hangwatch_coordinator.alerts import pagers
from hangwatch_coordinator.alerts.dispatch import Dispatcher
from hangwatch_coordinator.alerts.receivers import build_receivers
from hangwatch_coordinator.export.incident import timestamp
from hangwatch_coordinator.incidents.publisher import Event
from support import simulated_incidents
from support.cluster import free_port, wait_for

KEY = "0123456789abcdef0123456789abcdef"
PAGERDUTY, OPSGENIE, JIRA = f"pagerduty://{KEY}@apikey", f"opsgenie://{KEY}", f"jira://{KEY}"
each_service = pytest.mark.parametrize("url", [PAGERDUTY, OPSGENIE, JIRA])


class Service(ThreadingHTTPServer):
    """Both APIs, with the alerts that they hold. Each new alert pages someone."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.alerts, self.times = [], []
        self.refusals = []
        """Statuses for the next POSTs. A 429 is not carried out, and a 500 is."""
        self.creation_s = 0
        self._done_at = {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def states(self):
        return [alert.state for alert in self.alerts]

    def answer(self, method, url, headers, body):
        region, _, path = url.path[1:].partition("/")
        if path == "v2/enqueue":
            return self._pagerduty(region, body)
        if headers["Authorization"] != f"GenieKey {KEY}":
            return 401, {}
        match method, path.partition("v2/alerts")[2].split("/")[1:]:
            case "POST", []:
                if not 0 < len(body["message"]) <= 130 or len(body.get("alias", "")) > 512:
                    return 422, {}
                self._create(region, body.get("alias"), body)
            case "POST", [identifier, "close"]:
                if parse_qs(url.query).get("identifierType") == ["alias"]:
                    self._close(unquote(identifier))
            case "GET", ["requests", request_id]:
                return 200 if time.monotonic() >= self._done_at[request_id] else 404, {}
        request_id = str(uuid.uuid4())
        self._done_at[request_id] = time.monotonic() + self.creation_s
        return 202, {"result": "Request will be processed", "requestId": request_id}

    def _pagerduty(self, region, body):
        if body["routing_key"] != KEY:
            return 400, {}
        if body["event_action"] == "resolve":
            self._close(body["dedup_key"])
            return 202, {}
        payload = body["payload"]
        is_known = payload["severity"] in ("critical", "error", "warning", "info")
        if not (is_known and payload["source"] and 0 < len(payload["summary"]) <= 1024):
            return 400, {}
        self._create(region, body.get("dedup_key"), body)
        return 202, {}

    def _create(self, region, key, body):
        if not (key and self._open(key)):
            exists_at = time.monotonic() + self.creation_s
            fields = {"key": key, "region": region, "body": body, "exists_at": exists_at}
            self.alerts.append(SimpleNamespace(state="open", **fields))

    def _close(self, key):
        if (alert := self._open(key)) and time.monotonic() >= alert.exists_at:
            alert.state = "closed"

    def _open(self, key):
        return next((a for a in self.alerts if a.key == key and a.state == "open"), None)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        service, url = self.server, urlsplit(self.path)
        service.times.append(time.monotonic())
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        refusal = service.refusals.pop(0) if service.refusals else None
        answer = (429, {}) if refusal == 429 else service.answer("POST", url, self.headers, body)
        self._send(refusal or answer[0], answer[1])

    def do_GET(self):
        self._send(*self.server.answer("GET", urlsplit(self.path), self.headers, None))

    def _send(self, status, body):
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_real_service(monkeypatch):
    """Should a request for a real service slip through, it ends at a closed port on loopback."""
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def service(monkeypatch):
    with Service() as played:
        for (scheme, region), url in pagers.ENDPOINTS.items():
            local = f"http://127.0.0.1:{played.server_port}/{region}{urlsplit(url).path}"
            monkeypatch.setitem(pagers.ENDPOINTS, (scheme, region), local)
        yield played
        played.shutdown()


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    return simulated_incidents.deadlock(tmp_path_factory.mktemp("state"), 4, culprit=2)


def opened(incident, **changes):
    return Event("opened", incident | changes, None)


def closed(incident, resolution="killed", **changes):
    ending = {"closed_at": timestamp(), "resolution": resolution}
    return Event("closed", incident | ending | changes, None)


def tell(url, *events):
    """One coordinator's life."""
    dispatcher = Dispatcher(build_receivers([], None, [url]))
    for event in events:
        dispatcher.on_event(event)
    dispatcher.stop(within_s=30)
    return dispatcher.outcomes()


@each_service
@pytest.mark.parametrize("resolution", ["recovered", "killed", "ended"])
def test_an_alert_opens_once_and_closes_once(service, incident, url, resolution):
    revised = Event("revised", incident | {"kind": "stall"}, None)
    tell(url, opened(incident), revised, closed(revised.document, resolution))
    assert service.states == ["closed"]


@each_service
def test_a_later_coordinator_closes_the_right_one_of_two_alike(service, incident, url):
    tell(url, opened(incident, id="first"), opened(incident, id="second"))
    tell(url, closed(incident, id="second"))
    assert service.states == ["open", "closed"]


@each_service
def test_retries_page_nobody_twice_and_keep_to_retry_after(service, incident, url):
    service.refusals = [429, 500, None, 500]
    assert tell(url, opened(incident), closed(incident))["failed"] == 0
    assert service.states == ["closed"]
    assert service.times[1] - service.times[0] >= 0.9


@each_service
def test_an_incident_that_was_held_back_until_it_closed_still_opens_first(service, incident, url):
    tell(url, *(tells(incident, id=str(n)) for n in range(4) for tells in (opened, closed)))
    assert service.states == ["closed"] * 4


def test_opsgenie_is_asked_to_close_an_alert_only_once_it_exists(service, incident):
    service.creation_s = 0.5
    tell(OPSGENIE, opened(incident), closed(incident))
    assert service.states == ["closed"]


@each_service
def test_a_long_report_fits(service, incident, url):
    long = "x" * 2000
    tell(url, opened(incident, job_name=long, summary=long, likely=[long], next=[long]))
    assert service.states == ["open"]


@pytest.mark.parametrize("url", [f"{PAGERDUTY}?dedup=gpu/pool", f"{OPSGENIE}?alias=gpu/pool"])
def test_a_key_in_the_url_makes_one_alert_that_closes_with_the_last(service, incident, url):
    dispatcher = Dispatcher(build_receivers([], None, [url]))
    for event in opened(incident, id="a"), opened(incident, id="b"), closed(incident, id="a"):
        dispatcher.on_event(event)
    wait_for(lambda: dispatcher.outcomes()["delivered"] == 3)
    assert [(alert.key, alert.state) for alert in service.alerts] == [("gpu/pool", "open")]
    dispatcher.on_event(closed(incident, id="b"))
    dispatcher.stop(within_s=30)
    assert service.states == ["closed"]


def test_the_options_of_a_pagerduty_url_hold(service, incident):
    options = "region=eu&severity=error&group=a&class=b&click=https://wiki.example/gpu&+team=ml"
    tell(f"{PAGERDUTY}/cluster/trainer?{options}", opened(incident))
    (alert,) = service.alerts
    payload = alert.body["payload"]
    assert (alert.region, alert.body["links"]) == ("eu", [{"href": "https://wiki.example/gpu"}])
    assert [payload[name] for name in ("source", "component", "severity", "group", "class")] == [
        *("cluster", "trainer", "error", "a", "b")
    ]
    assert payload["custom_details"]["team"] == "ml"
    assert payload["summary"].startswith("DEADLOCK: ")


def test_the_options_of_an_opsgenie_url_hold(service, incident):
    options = "region=eu&priority=1&entity=pool&tags=a,b&+team=ml"
    tell(f"opsgenie://me@{KEY}/@ann/#gpus?{options}", opened(incident))
    (alert,) = service.alerts
    assert [alert.body[name] for name in ("priority", "entity", "tags", "user")] == [
        *("P1", "pool", ["a", "b"], "me")
    ]
    assert (alert.region, alert.body["details"]["team"]) == ("eu", "ml")
    assert sorted(each["type"] for each in alert.body["responders"]) == ["team", "user"]


@pytest.mark.parametrize("url", ["pagerduty://wrongkey@apikey", "opsgenie://wrongkey"])
def test_a_wrong_key_is_told_once_and_not_shown(service, incident, caplog, url):
    assert tell(url, opened(incident))["failed"] == len(service.times) == 1
    assert "it answered HTTP 40" in caplog.text and "wrongkey" not in caplog.text


@pytest.mark.parametrize(
    ("url", "key", "closing"),
    [
        ("splunk://route@apikey", "entity_id", ("message_type", "RECOVERY")),
        ("victorops://route@apikey?action=critical", "entity_id", ("message_type", "RECOVERY")),
        ("pagertree://int_abcdefghijkl", "id", ("event_type", "resolve")),
        ("signl4://secret", "X-S4-ExternalID", ("X-S4-Status", "resolved")),
    ],
)
def test_the_other_paging_services_get_a_key_and_a_closing(
    incident, monkeypatch, url, key, closing
):
    """apprise sends these, so only what it would send is checked."""
    sent = []

    def post(_, data, **options):
        sent.append(json.loads(data))
        return SimpleNamespace(status_code=200, content=b"{}")

    monkeypatch.setattr(requests, "post", post)
    tell(url, opened(incident), closed(incident))
    assert [body[key] for body in sent] == [f"hangwatch-{incident['id']}"] * 2
    assert [closing in body.items() for body in sent] == [False, True]
