"""`--http`, on a coordinator in this process that hears simulated agents."""

import base64
import contextlib
import functools
import http.client
import json
import operator
import re
import socket
import ssl
import subprocess
import sys
import threading
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hangwatch_coordinator.tracking import engine
from hangwatch_coordinator.web import overview
from hangwatch_coordinator.web.server import MOST_CONNECTIONS
from hangwatch_proto.channel import OPTIONS
from support import simulated_incidents
from support.cluster import wait_for
from support.heartbeats import SimulatedAgent
from support.paths import TESTS
from support.simulated_incidents import show
from support.site import serving

HOSTILE = '<img src=x>"} 1\nfake_metric{a="\\'


@pytest.fixture
def site(tmp_path):
    with serving(tmp_path) as client:
        yield client


@pytest.fixture(scope="module")
def busy_site(tmp_path_factory):
    """With a healthy job, and one that is hung."""
    with serving(tmp_path_factory.mktemp("state")) as client:
        show(client.coordinator, HOSTILE, 2)
        hung = show(client.coordinator, "train.py", 16, culprit=9)
        client.job, client.incident = hung.job.id, hung.incidents.ids[0]
        wait_for(lambda: client.value("hangwatch_incidents_total", kind="deadlock"))
        yield client


def basic(password):
    return f"Basic {base64.b64encode(f'anyone:{password}'.encode()).decode()}"


def test_only_the_health_check_answers_without_a_token(busy_site):
    assert busy_site.request("/healthz").text == "ok\n"
    report, token = f"/incidents/{busy_site.incident}", busy_site.token
    wrong = [None, "Bearer ", "Bearer x", basic(""), basic("é"), "Basic %é", f"Digest {token}"]
    job = f"/jobs/{busy_site.job}"
    reports = [report, f"{report}.json", f"{report}.html", "/incidents"]
    jobs = [job, f"{job}/stacks", f"{job}/ranks/0", f"{job}/ranks?find=0"]
    for path in ("/", "/metrics", *reports, *jobs, "/nothing", f"/?token={token}"):
        for authorization in wrong:
            response = busy_site.request(path, authorization)
            assert response.status == 401
            assert response.headers["WWW-Authenticate"].startswith("Basic")


def test_either_token_is_accepted_in_either_form(busy_site):
    for token in (busy_site.coordinator.tokens.full, busy_site.token):
        for authorization in (f"Bearer {token}", basic(token)):
            assert busy_site.request("/", authorization).status == 200


def test_an_incident_is_served_as_json_and_no_other_file_is(busy_site):
    document = json.loads(busy_site.get(f"/incidents/{busy_site.incident}.json").text)
    assert [culprit["rank"] for culprit in document["culprits"]] == [9]
    for name in ("..", "../token", "..%2Ftoken", f"{busy_site.incident}/../../token"):
        assert busy_site.get(f"/incidents/{name}").status == 404


def test_metrics_tell_of_the_hang(busy_site):
    value, hung = busy_site.value, {"job_name": "train.py"}
    assert value("hangwatch_agents") == 3
    assert value("hangwatch_jobs", state="deadlocked") == 1
    assert value("hangwatch_jobs", state="stalled") == 0
    assert value("hangwatch_job_state", state="deadlocked", **hung) == 1
    assert value("hangwatch_job_ranks", activity="waiting", **hung) == 16
    assert value("hangwatch_job_step", **hung) == 26
    assert value("hangwatch_job_paused_seconds", **hung) > 4
    assert value("hangwatch_job_memory_headroom_bytes", **hung) == 924 << 30
    assert value("hangwatch_incident_open", incident=busy_site.incident, kind="deadlock") == 1


def test_a_job_name_cannot_forge_a_metric(busy_site):
    assert busy_site.value("fake_metric") is None
    name = HOSTILE.replace("\n", "\\n")
    assert busy_site.value("hangwatch_job_state", job_name=name, state="running") == 1


def test_a_job_of_16384_ranks_has_no_more_series_than_one_of_two(site):
    show(site.coordinator, "huge.py", 16384)
    show(site.coordinator, "tiny.py", 2)
    wait_for(lambda: site.value("hangwatch_job_ranks", job_name="huge.py", activity="working"))
    names = [sample.labels.get("job_name") for sample in site.samples()]
    assert names.count("huge.py") == names.count("tiny.py") == 20


def test_series_go_with_their_job_and_the_hung_come_before_the_limit(site, monkeypatch):
    def names():
        return {sample.labels.get("job_name") for sample in site.samples()} - {None}

    async def withdraw(_):
        hung.job.nodes.clear()

    monkeypatch.setattr(overview, "MOST_JOBS", 2)
    show(site.coordinator, "first.py", 2)
    show(site.coordinator, "second.py", 2)
    hung = show(site.coordinator, "hung.py", 2, culprit=0)
    assert names() == {"hung.py", "first.py"}
    assert site.value("hangwatch_jobs", state="running") == 2
    site.coordinator.ask(withdraw, 5)
    wait_for(lambda: names() == {"first.py", "second.py"})


def test_the_list_is_paged_and_a_damaged_incident_hides_no_other(site, tmp_path):
    document = simulated_incidents.deadlock(tmp_path / "elsewhere", 2, culprit=0)
    ids = [f"20260101-0000{second:02}-abcdef" for second in range(52)]
    for name in ids:
        (folder := site.state_dir / "incidents" / name).mkdir(parents=True)
        (folder / "incident.json").write_text(json.dumps(document | {"id": name}))
    (folder / "incident.json").write_text("{")
    for path in ("/", "/incidents"):
        first = site.get(path).text
        assert first.count('href="./incidents/') == 50
        assert f"{ids[-1]}/incident.json is damaged" in first
        assert f'href="?before={ids[1]}"' in first
        assert site.get(f"{path}?before={ids[1]}").text.count('href="./incidents/') == 1
    assert "is damaged" in site.get(f"/incidents/{ids[-1]}").text


@pytest.mark.parametrize(
    "path",
    [["next"], ["paused_s"], ["groups", 0, "frames"], ["groups", 1, "steps"], ["nodes", 0, "name"]],
    ids=str,
)
def test_a_missing_field_gets_a_page_that_names_it_and_the_file(busy_site, path):
    document = json.loads(busy_site.get(f"/incidents/{busy_site.incident}.json").text)
    name = document["id"] = "20260101-000000-abcdef"
    del functools.reduce(operator.getitem, path[:-1], document)[path[-1]]
    (folder := busy_site.state_dir / "incidents" / name).mkdir(exist_ok=True)
    (folder / "incident.json").write_text(json.dumps(document))
    response = busy_site.get(f"/incidents/{name}")
    assert (response.status, response.headers.get_content_type()) == (500, "text/html")
    assert re.search(f"{name}/incident.json is damaged: .*{path[-1]}", response.text)
    for other in ("/", "/incidents", f"/incidents/{busy_site.incident}"):
        assert busy_site.get(other).status == 200


@pytest.mark.parametrize(
    ("path", "status", "reason"),
    [
        ("/incidents?kind=hang", 400, "must be one of deadlock, stall"),
        ("/incidents?state=new", 400, "must be one of open, closed"),
        ("/jobs/JOB?by=size", 400, "must be one of activity"),
        ("/jobs/nothing", 404, "no such job"),
        ("/jobs/nothing/stacks", 404, "no such job"),
        ("/jobs/JOB/ranks/16", 404, "No agent reports rank 16"),
        ("/jobs/JOB/ranks/" + "9" * 5000, 404, "no such page"),
        ("/jobs/JOB/ranks?find=gpu-9", 404, "no rank or node"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_address_gets_its_reason(busy_site, path, status, reason):
    response = busy_site.get(path.replace("JOB", busy_site.job))
    assert response.status == status
    assert reason in response.text


def test_an_incident_that_cannot_be_saved_is_served_all_the_same(site):
    (site.state_dir / "incidents").write_text("not a folder")
    (name,) = show(site.coordinator, "train.py", 2, culprit=1).incidents.ids
    assert site.value("hangwatch_unsaved_incidents") == 1
    front = site.get("/").text
    assert front.count(f'href="./incidents/{name}"') == 2
    assert "Not a directory" in front
    assert "dist.barrier()" in site.get(f"/incidents/{name}").text


def test_idle_clients_hold_up_neither_detection_nor_others(site, caplog):
    with contextlib.ExitStack() as stack:
        idle = []
        for _ in range(2 * MOST_CONNECTIONS):
            idle.append(stack.enter_context(socket.create_connection(("127.0.0.1", site.port), 20)))
            idle[-1].sendall(b"GET /metrics HTTP/1.1\r\nX-Slow")
        started = time.monotonic()
        show(site.coordinator, "train.py", 2, culprit=1)
        assert site.request("/healthz").status == 200
        assert time.monotonic() - started < 5
        with contextlib.suppress(ConnectionResetError):
            assert idle[0].recv(100) == b""
    assert "could not answer" not in caplog.text


def test_the_health_check_fails_while_the_engine_is_stuck(site, monkeypatch):
    async def stick(_):
        released.wait(30)

    monkeypatch.setattr(overview, "_ENGINE_WAIT_S", 0.2)
    released = threading.Event()
    threading.Thread(target=site.coordinator.ask, args=(stick, 30)).start()
    wait_for(lambda: site.request("/healthz").status == 503)
    released.set()
    wait_for(lambda: site.request("/healthz").status == 200)


def test_the_health_checks_fail_while_every_tick_does(site, monkeypatch, caplog):
    def grpc_status():
        with grpc.insecure_channel(str(site.coordinator.address), OPTIONS) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return answer.ServingStatus.Name(answer.status)

    monkeypatch.setattr(engine, "_STUCK_S", 1.0)
    with monkeypatch.context() as broken:
        broken.setattr(engine.Engine, "_review_due", lambda *_: 1 / 0)
        wait_for(lambda: site.request("/healthz").status == 503)
        assert grpc_status() == "NOT_SERVING"
    wait_for(lambda: site.request("/healthz").status == 200 and grpc_status() == "SERVING")
    assert 0 < caplog.text.count("a round of diagnosis failed") <= 2  # Once in each coordinator.


def test_tls_is_served_while_another_client_never_shakes_hands(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    with (
        serving(tmp_path, "--tls-cert", cert, "--tls-key", key) as site,
        socket.create_connection(("127.0.0.1", site.port)),
    ):
        trust = ssl.create_default_context(cafile=cert)
        link = http.client.HTTPSConnection("127.0.0.1", site.port, timeout=10, context=trust)
        link.request("GET", "/healthz")
        assert link.getresponse().read() == b"ok\n"
        refusal = site.get("/metrics")
        assert (refusal.status, "Use https://" in refusal.text) == (400, True)


def test_a_port_in_use_stops_a_coordinator_but_not_the_watching_of_a_job(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        daemon = cluster.run("hangwatch-coordinator", "--listen", ":0", "--http", address)
        job = cluster.run("hangwatch", "run", "--http", address, "--", "sh", "-c", "exit 7")
    problem = f"hangwatch: cannot listen on {address}: the port is in use"
    assert (daemon.returncode, daemon.stderr.partition(". ")[0]) == (1, problem)
    assert (job.returncode, job.stderr.partition(". ")[0]) == (7, problem)
    assert "The job is watched without --http." in job.stderr


def test_a_bare_port_is_refused(cluster):
    result = cluster.run("hangwatch-coordinator", env={"HANGWATCH_HTTP": "8080"})
    assert result.returncode == 2
    assert "8080" in result.stderr


def test_what_is_not_asked_for_is_not_loaded(tmp_path):
    program = (
        "import sys, pathlib, hangwatch.commands.status, hangwatch.commands.run\n"
        "from support.simulated_incidents import hosted\n"
        "with hosted(pathlib.Path(sys.argv[1])):\n"
        "    print(*{'rich', 'jinja2', 'prometheus_client', 'apprise'} & {*sys.modules})"
    )
    tests = str(TESTS)
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=tests)
    assert loaded == b"\n"


def test_the_pages_of_a_job_give_the_age_of_old_readings(site, monkeypatch):
    def read_long_ago(agent, now):
        heartbeat = fresh(agent, now)
        for rank in heartbeat.parts[0].ranks:
            rank.observed_at, rank.gpus[0].active_at = now - 12, now - 20
        return heartbeat

    fresh = SimulatedAgent.heartbeat
    monkeypatch.setattr(SimulatedAgent, "heartbeat", read_long_ago)
    job = show(site.coordinator, "train.py", 2).job.id
    wait_for(lambda: site.request(f"/jobs/{job}", basic(site.token)).status == 200)
    page = site.request(f"/jobs/{job}?by=gpu", basic(site.token)).text
    assert re.search(r"The GPUs were read up to 2\d s ago", page)
    assert re.search(r"computing \(2\d s ago\)", page) and re.search(r"iB \(1\d s ago\)", page)
