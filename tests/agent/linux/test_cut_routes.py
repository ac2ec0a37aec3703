"""What the agent sees of a network that drops packets: real sockets, and built ports."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.linux import ports, sockets
from hangwatch_agent.linux.sockets import Connection
from hangwatch_agent.tracking.jobs.network import JobNetwork
from hangwatch_agent.tracking.processes.routes import Route, RouteTracker, merged
from support.programs import until

HERE, THERE = "192.0.2.1", "192.0.2.2"
DROP = "table ip cut {{ chain c {{ type filter hook {} priority 0; ip daddr 192.0.2.2 drop; }}; }}"
CUT_AND_MEND = """
import json, socket, subprocess, sys, time
from hangwatch_agent.linux import sockets
from hangwatch_agent.tracking.processes.routes import RouteTracker

def read():
    time.sleep(0.1)
    tracker.observe(sockets.connections(), time.monotonic())
    return [(r.local, r.peer) for r in tracker.routes() if r.unanswered_since]

tracker, server = RouteTracker(), socket.create_server(("192.0.2.2", 0))
link = socket.create_connection(server.getsockname(), source_address=("192.0.2.1", 0))
subprocess.run(["nft", sys.argv[1]], check=True)
link.sendall(b"gradients")
while not (unanswered := read()):
    pass
subprocess.run(["nft", "flush ruleset"], check=True)
while read():
    pass
print(json.dumps(unanswered))
"""


def in_own_network(set_up, program, *arguments):
    """What a Python program prints as JSON, in a network namespace of its own."""
    command = ["unshare", "-rn", "sh", "-ec", f'{set_up}; exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*command, "nft", "list tables"]).returncode:
        pytest.skip("needs user namespaces, iproute2 and nftables")
    command += [sys.executable, "-c", program, *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=60).stdout)


@pytest.mark.parametrize("hook", ["input", "output"], ids=["on the way", "by our own firewall"])
def test_dropped_data_is_unanswered_until_it_gets_through(hook):
    set_up = f"ip link set lo up; ip address add {HERE} dev lo; ip address add {THERE} dev lo"
    assert in_own_network(set_up, CUT_AND_MEND, DROP.format(hook)) == [[HERE, THERE]]


def test_only_an_interface_without_a_carrier_is_named():
    set_up = f"""
        ip link add loose up type veth peer far; ip address add {HERE} dev loose
        ip link set lo up; ip address add {THERE} dev lo"""
    program = """
import json, sys
from hangwatch_agent.linux.ports import interfaces_without_link
print(json.dumps(interfaces_without_link(sys.argv[1:])))"""
    assert in_own_network(set_up, program, HERE, THERE) == ["loose"]


def test_a_peer_that_does_not_read_owes_no_answer():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as link,
    ):
        link.setblocking(False)
        inode = os.fstat(link.fileno()).st_ino

        def is_full_and_settled():
            try:
                link.send(bytes(1 << 20))
            except BlockingIOError:
                connection = sockets.connections()[inode]
                return time.monotonic() - connection.sent_at > 1 and not connection.awaits_answer
            return False

        until(is_full_and_settled)


def connection(acked_bytes, *, waits=False, peer=THERE):
    return {7: Connection(HERE, peer, acked_bytes, acked_bytes, waits, 100.0, False)}


def test_data_that_keeps_being_acknowledged_is_never_unanswered():
    tracker = RouteTracker()
    for second in range(101, 110):
        assert not tracker.observe(connection(second, waits=True), second)
    assert list(tracker.routes()) == [Route(HERE, THERE, answered_at=108)]


def test_the_first_answer_ends_an_outage():
    tracker = RouteTracker()
    for second in range(101, 110):
        assert not tracker.observe(connection(5, waits=True), second)
    assert list(tracker.routes()) == [Route(HERE, THERE, 101, 100)]
    assert tracker.observe(connection(6), 110)
    assert not tracker.observe(connection(7), 111)


def test_one_unanswered_connection_outweighs_the_others_to_that_address():
    other = Route(HERE, "192.0.2.3", answered_at=9)
    routes = [other, Route(HERE, THERE, answered_at=9), Route(HERE, THERE, 5, 8)]
    assert merged([*routes, Route(HERE, THERE, 3, 6)]) == [Route(HERE, THERE, 3, 8), other]


def test_ports_are_read_only_in_a_pause_and_only_those_that_were_active_count(
    tmp_path, monkeypatch
):
    def set_state(device, state):
        (tmp_path / device / "ports/1").mkdir(parents=True, exist_ok=True)
        (tmp_path / device / "ports/1/state").write_text(f"{state}\n")

    def down_ports(*, is_paused):
        progress = SimpleNamespace(
            is_in_unusual_pause=lambda now: is_paused, idle_s=lambda now: 9, counts_stand=False
        )
        rank = SimpleNamespace(progress=progress, process=SimpleNamespace(routes=RouteTracker()))
        network.observe([rank], 100)
        return network.down_ports

    read, readings = ports.infiniband_ports, []
    monkeypatch.setattr(ports, "infiniband_ports", lambda: readings.append(1) or read(tmp_path))
    for device, state in {"mlx5_0": "4: ACTIVE", "mlx5_1": "4: ACTIVE", "spare": "1: DOWN"}.items():
        set_state(device, state)
    network = JobNetwork(ReaderPool())
    set_state("mlx5_1", "1: DOWN")
    assert (down_ports(is_paused=False), len(readings)) == ([], 1)
    assert down_ports(is_paused=True) == ["mlx5_1:1"]
