"""A real agent process, talking to a coordinator that only listens and passes on commands."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from hangwatch_agent.stacks import pyspy
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.channel import SERVICE
from support.nodes import ASLEEP, rank_environment
from support.probes import probed
from support.programs import until


class Listener:
    def __init__(self):
        self.heartbeats, self.commands = queue.SimpleQueue(), queue.SimpleQueue()
        self.server = grpc.server(ThreadPoolExecutor(2))
        watch = grpc.stream_stream_rpc_method_handler(
            self._watch, pb.Heartbeat.FromString, pb.Command.SerializeToString
        )
        handler = grpc.method_handlers_generic_handler(SERVICE, {"Watch": watch})
        self.server.add_generic_rpc_handlers([handler])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def _watch(self, heartbeats, _context):
        threading.Thread(target=self._receive, args=(heartbeats,), daemon=True).start()
        yield pb.Command(heartbeat_interval_s=1)
        yield from iter(self.commands.get, None)

    def _receive(self, heartbeats):
        try:
            for heartbeat in heartbeats:
                self.heartbeats.put(heartbeat)
        except grpc.RpcError:
            return

    def next(self, condition=lambda heartbeat: True):
        return until(lambda: condition(beat := self.heartbeats.get(timeout=20)) and beat)


def main_thread(heartbeat):
    return heartbeat.parts[0].ranks[0].process.threads[0]


def still_s(heartbeat):
    main = heartbeat.parts and main_thread(heartbeat)
    return main.confirmed_at - main.place_since if main and main.stack else 0


@pytest.fixture
def watching(start, tmp_path):
    """The agent's py-spy takes native stacks only once the file `go` exists."""
    wrapper = tmp_path / "py-spy"
    wrapper.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *--native*) until [ -e {tmp_path}/go ]; do sleep 0.05; done; esac\n'
        f'exec {pyspy.executable()} "$@"\n'
    )
    wrapper.chmod(0o755)
    listener = Listener()
    listener.rank = start(ASLEEP, env=probed(**rank_environment()))
    command = [Path(sys.executable).with_name("hangwatch-agent"), "--allow-native", "--allow-kill"]
    command += ["--coordinator", listener.address, "--pid", str(listener.rank.pid)]
    variables = {
        "HANGWATCH_TOKEN": "t",
        "HANGWATCH_STATE_DIR": tmp_path,
        "HANGWATCH_PY_SPY": wrapper,
    }
    with subprocess.Popen(command, env=os.environ | variables) as listener.agent:
        try:
            yield listener
        finally:
            (tmp_path / "go").touch()
            listener.agent.kill()
            listener.commands.put(None)
            listener.server.stop(0)


def test_heartbeats_go_on_during_a_native_dump_and_one_answers_it(watching, tmp_path):
    key = watching.next(still_s).parts[0].key
    watching.commands.put(pb.Command(dump=pb.DumpRequest(id=7, parts=[key], native=True)))
    assert [watching.next().answers_dump for _ in range(2)] == [0, 0]
    (tmp_path / "go").touch()
    answer = watching.next(lambda heartbeat: heartbeat.answers_dump)
    assert (answer.answers_dump, bool(answer.parts[0].ranks[0].native_stack)) == (7, True)


def test_a_shorter_interval_holds_although_it_asks_for_no_heartbeat(watching):
    key = watching.next(lambda heartbeat: still_s(heartbeat) > 2).parts[0].key
    dump = pb.DumpRequest(id=7, parts=[key])
    watching.commands.put(pb.Command(heartbeat_interval_s=3600, dump=dump))
    last = watching.next(lambda heartbeat: heartbeat.answers_dump)
    watching.commands.put(pb.Command(heartbeat_interval_s=1, needs_no_heartbeat=True))
    assert watching.next(lambda heartbeat: heartbeat.sequence > last.sequence + 1)


def test_an_agent_finds_the_probe_of_a_running_job_and_answers_a_record_request(watching):
    part = watching.next(still_s).parts[0]
    assert part.ranks[0].has_probe
    watching.commands.put(pb.Command(records=[pb.RecordRequest(part=part.key, ranks=[0])]))
    answer = watching.next(lambda heartbeat: heartbeat.records)
    assert answer.parts[0].ranks[0].record == answer.records[0].id


def test_a_kill_request_ends_a_rank_that_has_stood_still(watching):
    key = watching.next(lambda heartbeat: still_s(heartbeat) > 2).parts[0].key
    watching.commands.put(pb.Command(kill=pb.KillRequest(part=key, still_for_s=1)))
    assert watching.next(lambda heartbeat: heartbeat.parts[0].killed)
    assert watching.rank.wait(20) == -signal.SIGKILL


def test_the_time_that_the_agent_was_suspended_does_not_count_as_standing_still(watching):
    before = main_thread(watching.next(still_s))
    watching.agent.send_signal(signal.SIGSTOP)
    time.sleep(3.5)  # The suspension itself.
    resumed_at = time.monotonic()
    watching.agent.send_signal(signal.SIGCONT)
    after = main_thread(watching.next(lambda heartbeat: heartbeat.clock > resumed_at))
    assert after.place_since >= before.place_since + 3.4
