"""Profiles that cannot be taken, against a real coordinator on loopback."""

import contextlib
import queue
import time
from dataclasses import replace

import grpc
import pytest
from click.testing import CliRunner

from hangwatch.commands.profile import command
from hangwatch.profiling import find_job, sample
from hangwatch_coordinator.model.profile import Gap
from hangwatch_coordinator.rpc import profiles
from hangwatch_coordinator.service.coordinator import Coordinator
from hangwatch_coordinator.service.settings import Settings
from hangwatch_proto import profile_pb2, profiling
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.address import Address
from hangwatch_proto.channel import SERVICE, Endpoint
from hangwatch_proto.errors import HangwatchError
from support.heartbeats import SimulatedJob
from support.programs import until


@pytest.fixture
def coordinator(tmp_path):
    coordinator = Coordinator(Settings(Address("127.0.0.1", 0), tmp_path))
    coordinator.endpoint = Endpoint(coordinator.address, tmp_path, token=coordinator.tokens.full)
    yield coordinator
    coordinator.stop()


@contextlib.contextmanager
def unresponsive_agent(coordinator, name, *, hangs=False):
    """It reports a job, and does nothing about profiles."""

    async def names(engine):
        return [job.name for job in engine.monitors]

    outbox, now, endpoint = queue.SimpleQueue(), time.monotonic(), coordinator.endpoint
    job = SimulatedJob(name, 8, now - 60)
    if hangs:
        job.deadlock(now - 40, 3)
    outbox.put(job.agents()[0].heartbeat(now).SerializeToString())
    with endpoint.open() as (channel, metadata):
        watch = channel.stream_stream(f"/{SERVICE}/Watch", None, pb.Command.FromString)
        call = watch(iter(outbox.get, None), metadata=metadata)
        until(lambda: name in coordinator.ask(names, 10))
        yield call
        outbox.put(None)


def test_an_agent_that_never_begins_is_given_up_on_early(coordinator, monkeypatch):
    monkeypatch.setattr(profiles, "_BEGINNING_S", 0.1)
    with unresponsive_agent(coordinator, "a.py"):
        sampled = sample(*find_job([coordinator.endpoint], ""), profiling.LONGEST_S)
    assert [rank.gap for rank in sampled.ranks] == [Gap.NOT_BEGUN] * 8


def test_a_jobs_name_counts_before_the_start_of_another_jobs_id(coordinator):
    with unresponsive_agent(coordinator, "train.py"):
        name = find_job([coordinator.endpoint], "")[1].id[:3]
        with unresponsive_agent(coordinator, name):
            assert find_job([coordinator.endpoint], name)[1].name == name


def test_a_job_is_found_with_its_open_hang(coordinator):
    with unresponsive_agent(coordinator, "a.py"), unresponsive_agent(coordinator, "b", hangs=True):
        until(lambda: "open deadlock" in find_job([coordinator.endpoint], "b")[1].open_hang)
        assert not find_job([coordinator.endpoint], "a.py")[1].open_hang


def test_the_job_must_be_named_if_there_are_several(coordinator):
    endpoints = [coordinator.endpoint]
    with pytest.raises(HangwatchError, match="no job is running"):
        find_job(endpoints, "")
    with unresponsive_agent(coordinator, "a.py"), unresponsive_agent(coordinator, "b.py"):
        with pytest.raises(HangwatchError, match=r"2 jobs .*\(a\.py\) and \w+ \(b\.py\)"):
            find_job(endpoints, "")
        endpoint, job = find_job(endpoints, "b.py")
        assert job.name == "b.py"
        with pytest.raises(HangwatchError, match="cannot last"):
            sample(endpoint, job, profiling.LONGEST_S + 1)


def test_every_call_needs_the_full_token(coordinator):
    reader = replace(coordinator.endpoint, token=coordinator.tokens.read_only)
    with pytest.raises(HangwatchError, match=r"read-only.*HANGWATCH_TOKEN"):
        find_job([reader], "")
    with reader.open() as (channel, read_only):
        for name in profile_pb2.DESCRIPTOR.services_by_name["Profiler"].methods_by_name:
            call = channel.stream_stream(f"/{profiling.SERVICE}/{name}")
            for metadata, code in ((), "UNAUTHENTICATED"), (read_only, "PERMISSION_DENIED"):
                with pytest.raises(grpc.RpcError) as error:
                    next(call(iter([b""]), metadata=metadata))
                assert error.value.code().name == code


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--for soon", "is not a time"),
        ("--for 0", "between 1s and 10m"),
        ("--for 2h", "between 1s and 10m"),
        ("--output {}/flame.svg", "must end in .html"),
        ("--output {}/missing/flame.html", "No such file"),
        ("--output {}/folder.json", "Is a directory"),
        (
            "--output {}/flame.html --pid 4194305 --coordinator 127.0.0.1:1",
            "takes no --coordinator",
        ),
    ],
)
def test_bad_options_are_refused_before_any_sampling(tmp_path, arguments, complaint):
    (tmp_path / "folder.json").mkdir()
    result = CliRunner().invoke(command, arguments.format(tmp_path).split())
    assert result.exit_code == 2 and complaint in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["folder.json"]
