"""Tokens, TLS, limits and bad agents, against a real coordinator on loopback."""

import contextlib
import itertools
import json
import os
import queue
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hangwatch.client import ask
from hangwatch_coordinator.service.coordinator import Coordinator
from hangwatch_coordinator.service.settings import Settings
from hangwatch_proto import limits, stacks_pb2
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.address import DEFAULT_PORT, Address
from hangwatch_proto.channel import OPTIONS, SERVICE, Endpoint
from hangwatch_proto.errors import HangwatchError
from support.heartbeats import FAULT, SimulatedJob

BIN = Path(sys.executable).parent
LOOPBACK = Address("127.0.0.1", 0)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("HANGWATCH_")]:
        monkeypatch.delenv(name)


def wait_for(look, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@contextlib.contextmanager
def watching(endpoint, messages=None):
    """A function that sends heartbeats or bytes, and the commands that come back."""
    outbox = queue.SimpleQueue()
    with endpoint.open() as (channel, metadata):
        yield (
            outbox.put,
            channel.stream_stream(
                f"/{SERVICE}/Watch",
                lambda sent: sent if isinstance(sent, bytes) else sent.SerializeToString(),
                pb.Command.FromString,
            )(messages or iter(outbox.get, None), metadata=metadata, timeout=30),
        )
        outbox.put(None)


def refusal(endpoint, *messages):
    with watching(endpoint, iter(messages)) as (_, commands), pytest.raises(grpc.RpcError) as error:
        list(commands)
    return str(endpoint.explain(error.value))


def states(endpoint, subject=""):
    return {job["name"]: job["state"] for job in ask(endpoint, "Status", subject)["jobs"]}


def heartbeat_of(*names, world_size=1, **rank):
    process = pb.Process(pid=1, threads=[pb.Thread(id=1)])
    parts = [
        pb.JobPart(
            key=name,
            name=name,
            identity=name,
            world_size=world_size,
            ranks=[pb.Rank(**{"uid": name, "process": process, "observed_at": 1000} | rank)],
        )
        for name in names
    ]
    return pb.Heartbeat(node="bad", clock=1000, parts=parts)


def assert_a_deadlock_is_still_caught(endpoint):
    now = time.monotonic()
    job = SimulatedJob("good", 8, now - 60)
    job.deadlock(now - 10, 5)
    with watching(endpoint) as (send, commands):
        send(job.agents()[0].heartbeat(now))
        report = next(command.report for command in commands if command.report)
        assert states(endpoint, "good") == {"good": "deadlocked"}
    assert "Rank 5 " in report and f"model.py:{FAULT[1]}" in report
    assert time.monotonic() - now < 5


@pytest.mark.parametrize("header", [None, "", "Bearer ", "Bearer wrong"])
def test_only_the_health_check_answers_without_the_token(endpoint, header):
    metadata = [] if header is None else [("authorization", header)]
    methods = pb.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name
    with endpoint.open() as (channel, _):
        for name in methods:
            call = channel.stream_stream(f"/{SERVICE}/{name}")(iter([b""]), metadata=metadata)
            with pytest.raises(grpc.RpcError) as error:
                next(call)
            assert error.value.code() is grpc.StatusCode.UNAUTHENTICATED
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_the_health_check_knows_its_own_service_only(endpoint):
    request, response = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse
    with endpoint.open() as (channel, _):
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(request(service=SERVICE)).status == response.SERVING
        assert next(health.Watch(request(service=SERVICE))).status == response.SERVING
        assert next(health.Watch(request(service="other"))).status == response.SERVICE_UNKNOWN
        with pytest.raises(grpc.RpcError) as error:
            health.Check(request(service="other"))
    assert error.value.code() is grpc.StatusCode.NOT_FOUND


def test_a_wrong_token_is_told_where_the_right_one_is(endpoint):
    with pytest.raises(HangwatchError, match=r"refused the token\. Set HANGWATCH_TOKEN"):
        ask(replace(endpoint, token="wrong"), "Status")


def test_the_read_only_token_reads_but_neither_watches_nor_dumps(endpoint):
    reader = replace(endpoint, token=(endpoint.state_dir / "read-token").read_text())
    assert refusal(reader, heartbeat_of("intruder")) == "this token is read-only"
    with pytest.raises(HangwatchError, match="this token is read-only"):
        ask(reader, "Dump")
    assert ask(reader, "Status")["jobs"] == []
    assert ask(reader, "Incidents")["incidents"] == []


@pytest.mark.parametrize(
    ("options", "bound"), [([], "0100007F"), (["--listen", "0.0.0.0"], "00000000")]
)
def test_it_listens_on_loopback_unless_told(tmp_path, options, bound):
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = [*isolated, BIN / "hangwatch-coordinator", "--state-dir", tmp_path, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "with state in" in line)
            tables = "".join(map(Path.read_text, Path(f"/proc/{process.pid}/net").glob("tcp*")))
        finally:
            process.terminate()
    rows = map(str.split, tables.splitlines())
    assert {row[1][-13:] for row in rows if row[3] == "0A"} == {f"{bound}:{DEFAULT_PORT:04X}"}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("pems")
    for name in ("ours", "other"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "
            f"/CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def test_tls_serves_only_those_who_trust_its_certificate(pems, tmp_path):
    command = [BIN / "hangwatch-coordinator", "--listen", ":0", "--state-dir", tmp_path]
    command += ["--tls-cert", pems / "ours.crt", "--tls-key", pems / "ours.key"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(x for x in process.stderr if "with state in" in x).split()[3][:-1]
            endpoint = Endpoint(Address.parse(address), tmp_path, pems / "ours.crt")
            assert_a_deadlock_is_still_caught(endpoint)
            status = [BIN / "hangwatch", "status", "--json", "--state-dir", tmp_path, "--tls-ca"]
            answer = subprocess.run([*status, endpoint.tls_ca], capture_output=True).stdout
            assert [job["name"] for job in json.loads(answer)["jobs"]] == ["good"]
            for trusted, problem in [
                (pems / "other.crt", r"TLS handshake with \S+ failed\. Check --tls-ca"),
                (None, "with --tls-cert, give --tls-ca"),
                (pems / "ours.key", "ours.key holds no certificate"),
                (pems / "absent", "cannot read .*absent"),
            ]:
                with pytest.raises(HangwatchError, match=problem):
                    ask(replace(endpoint, tls_ca=trusted), "Status")
        finally:
            process.terminate()


def test_a_tls_client_does_not_fall_back_to_plaintext(pems, endpoint):
    with pytest.raises(HangwatchError, match=r"serves no TLS.*it needs --tls-cert"):
        ask(replace(endpoint, tls_ca=pems / "ours.crt"), "Status")


def test_a_key_of_another_certificate_is_refused_at_start(pems, tmp_path):
    settings = Settings(LOOPBACK, tmp_path, tls_cert=pems / "ours.crt", tls_key=pems / "other.key")
    with pytest.raises(HangwatchError, match="are not a certificate and its unencrypted key"):
        Coordinator(settings)


def with_ranks(count, threads=1):
    heartbeat = heartbeat_of("job", world_size=count)
    process = pb.Process(threads=[pb.Thread()] * threads)
    heartbeat.parts[0].ranks.extend(pb.Rank(rank=n, process=process) for n in range(1, count))
    return [heartbeat]


def with_stacks(count, frames=0):
    stacks = [
        stacks_pb2.Stack(id=n + 1, frames=[stacks_pb2.Frame()] * frames) for n in range(count)
    ]
    return [pb.Heartbeat(clock=1, stacks=stacks)]


def with_family(threads=1, children=0):
    process = pb.Process(threads=[pb.Thread()] * threads)
    return [heartbeat_of("job", process=process, children=[process] * children)]


COUNTED = {
    "ranks in one job": (limits.WORLD_SIZE, lambda n: [heartbeat_of("job", world_size=n)]),
    "ranks on one node": (limits.RANKS_PER_AGENT, with_ranks),
    "jobs on one node": (limits.PARTS_PER_AGENT, lambda n: [heartbeat_of(*map(str, range(n)))]),
    "children of a rank": (limits.CHILDREN_PER_RANK, lambda n: with_family(children=n)),
    "threads in a process": (limits.THREADS_PER_PROCESS, with_family),
    "frames in a stack": (limits.FRAMES_PER_STACK, lambda n: with_stacks(1, n)),
    "stacks": (limits.STACKS_PER_STREAM, with_stacks),
}


@pytest.mark.parametrize("what", COUNTED)
def test_a_limit_can_be_reached_but_not_passed(endpoint, what):
    limit, build = COUNTED[what]
    with watching(endpoint, iter(build(limit))) as (_, commands):
        assert list(commands)
    assert refusal(endpoint, *build(limit + 1)) == (
        f"the coordinator refused a heartbeat: {limit + 1} {what} is over the limit of {limit}"
    )


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (lambda: [b"\xff" * 1000], "it is not a heartbeat"),
        (lambda: [bytes(limits.HEARTBEAT_BYTES + 1)], "over the size limit"),
        (lambda: [pb.Heartbeat(clock=float("nan"))], "nan is not a time"),
        (lambda: [heartbeat_of("job", rank=7)], "[7] are not ranks of a job of 1"),
        (lambda: with_family(threads=0), "process 0 has no threads"),
        (lambda: with_ranks(500, 256), f"limit of {limits.RECORDS_PER_HEARTBEAT} threads, frames"),
    ],
)
def test_a_bad_heartbeat_is_refused_and_leaves_no_trace(endpoint, messages, reason):
    assert reason in refusal(endpoint, *messages())
    assert states(endpoint) == {}
    assert_a_deadlock_is_still_caught(endpoint)


def test_stacks_are_limited_in_bytes_until_they_are_forgotten(endpoint, monkeypatch):
    monkeypatch.setattr(limits, "STACK_BYTES_PER_STREAM", 1500)
    (first,), (second,) = with_stacks(1, 512), with_stacks(1, 512)
    assert "bytes of stacks is over the limit of 1500" in refusal(endpoint, first, second)
    second.forget_stacks = True
    with watching(endpoint, iter([first, second])) as (_, commands):
        assert list(commands)


def test_junk_for_a_query_is_refused(endpoint):
    with endpoint.open() as (channel, metadata), pytest.raises(grpc.RpcError) as error:
        channel.unary_unary(f"/{SERVICE}/Status")(b"\xff", metadata=metadata)
    assert str(endpoint.explain(error.value)) == "that is not a query"


def test_long_text_is_cut(endpoint):
    process = pb.Process(threads=[pb.Thread()], stack_error="x" * 100_000)
    with watching(endpoint) as (send, _):
        send(heartbeat_of("job", process=process))
        (job,) = wait_for(lambda: ask(endpoint, "Status")["jobs"])
    assert job["ranks"][0]["stack_error"] == "x" * limits.TEXT_CHARS


def test_only_live_jobs_keep_a_new_one_out(endpoint, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", 8)
    with watching(endpoint) as (send, _):
        send(heartbeat_of(*"abcdefgh"))
        wait_for(lambda: len(states(endpoint)) == 8)
        assert "a new job is over the limit of 8" in refusal(endpoint, heartbeat_of("ninth"))

    def is_admitted():
        messages = iter([heartbeat_of("ninth")])
        with contextlib.suppress(grpc.RpcError), watching(endpoint, messages) as (_, commands):
            return list(commands)

    wait_for(is_admitted)


def test_jobs_that_claim_huge_sizes_disturb_no_other(endpoint):
    stopped = pb.Process(threads=[pb.Thread(state="T", ran_at=990)])
    names = map(str, range(limits.PARTS_PER_AGENT - 1))
    heartbeat = heartbeat_of(*names, world_size=limits.WORLD_SIZE, process=stopped)
    heartbeat.MergeFrom(heartbeat_of("neighbour"))
    with watching(endpoint) as (send, commands):
        send(heartbeat)
        assert "The largest are not watched" in next(c.notice for c in commands if c.notice)
        assert_a_deadlock_is_still_caught(endpoint)
        assert states(endpoint).keys() == {"0", "neighbour", "good"}


def test_a_flood_is_read_slowly_and_disturbs_no_other_job(endpoint):
    def flood():
        for count in itertools.count():
            process = pb.Process(pid=count, threads=[pb.Thread()])
            yield heartbeat_of("flood", process=process)

    def read():
        jobs = ask(endpoint, "Status", "flood")["jobs"]
        return jobs[0]["ranks"][0]["pid"] if jobs else 0

    began = time.monotonic()
    with watching(endpoint, flood()) as (_, commands):
        wait_for(lambda: read() > 200)
        assert_a_deadlock_is_still_caught(endpoint)
        assert read() <= 201 + 20 * (time.monotonic() - began)
        assert commands.is_active()


def test_an_agent_that_reads_no_commands_disturbs_no_other_job(endpoint, monkeypatch):
    """Each of its deaths earns it a report, and the first of them fills its window."""
    window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    monkeypatch.setattr("hangwatch_proto.channel.OPTIONS", [*OPTIONS, *window])
    failure = pb.Failure(text="x" * limits.TEXT_CHARS, at=990)
    heartbeat = heartbeat_of(*map(str, range(24)), exit=pb.Exit(code=1, at=990), failure=failure)
    with watching(endpoint) as (send, _):
        send(heartbeat)
        wait_for(lambda: list(states(endpoint).values()) == ["failed"] * 24)
        assert_a_deadlock_is_still_caught(endpoint)


def test_threads_that_all_wait_for_one_another_disturb_no_other_job(endpoint):
    ids = range(1, limits.THREADS_PER_PROCESS + 1)
    still = {"confirmed_at": 1000, "frozen_since": 990, "place_since": 990, "system_call": "futex"}
    threads = [pb.Thread(id=number, stack=1, awaits=ids, **still) for number in ids]
    heartbeat = heartbeat_of("tangle", process=pb.Process(pid=1, threads=threads))
    heartbeat.stacks.add(
        id=1, frames=[stacks_pb2.Frame(file="/srv/pool.py", line=3, function="take")]
    )
    with watching(endpoint) as (send, _):
        send(heartbeat)
        wait_for(lambda: states(endpoint) == {"tangle": "waiting"})
        assert_a_deadlock_is_still_caught(endpoint)
