"""When --kill-on ends a job, and when it must not."""

import time

import pytest

from hangwatch_coordinator.incidents.adoption import UnownedIncidents
from hangwatch_coordinator.incidents.publisher import Publisher
from hangwatch_coordinator.incidents.store import Store
from hangwatch_coordinator.model.terms import Kind
from hangwatch_coordinator.tracking.engine import Engine
from hangwatch_coordinator.tracking.policy import Policy
from hangwatch_proto import watch_pb2 as pb

_STDLIB = "/usr/lib/python3.11"
_STACKS = {
    "barrier": [("/env/site-packages/torch/distributed/distributed_c10d.py", "barrier")],
    "queue": [(f"{_STDLIB}/queue.py", "get")],
    "pdb": [(f"{_STDLIB}/cmd.py", "cmdloop"), (f"{_STDLIB}/pdb.py", "interaction")],
    "PyCharm": [("/home/u/.pycharm_helpers/pydev/pydevd.py", "do_wait_suspend")],
    "typed into pdb": [
        (f"{_STDLIB}/queue.py", "get"),
        ("/job/model.py", "inspect"),
        (f"{_STDLIB}/pdb.py", "default"),
    ],
}


class Scene:
    """Two nodes of two ranks each. All wait at a barrier but the last, which is at `place`."""

    def __init__(self, state_dir, listeners=()):
        self.now = self.still_since = 1000.0
        self.place, self.states, self.silent_nodes, self.commands = "queue", "SSSS", (), []
        store = Store(state_dir)
        self.publisher = Publisher(store, listeners)
        policy = Policy(kill_on=Kind.STALL, kill_after_s=10)
        self.engine = Engine(policy, self.publisher, UnownedIncidents(store, state_dir), self.now)
        self._streams = [self.engine.connect(self.commands.append) for _ in range(2)]

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for node, stream in enumerate(self._streams):
                if node not in self.silent_nodes:
                    self.engine.receive(stream, self._heartbeat(node), self.now)
            self.engine.tick(self.now)
            while not self.publisher.is_idle:
                time.sleep(0.001)
        return self

    @property
    def monitor(self):
        return next(iter(self.engine.monitors.values()))

    @property
    def was_killed(self):
        return any(command.HasField("kill") for command in self.commands)

    def _heartbeat(self, node):
        heartbeat = pb.Heartbeat(node=f"node{node}", clock=self.now, allows_kill=True)
        part = heartbeat.parts.add(key="job", identity="job", world_size=4, master_names=["node0"])
        since = dict.fromkeys(("ran_at", "frozen_since", "place_since"), self.still_since)
        for number in (2 * node, 2 * node + 1):
            stack = heartbeat.stacks.add(id=number + 1)
            for file, function in _STACKS[self.place if number == 3 else "barrier"]:
                stack.frames.add(file=file, line=1, function=function)
            stack.frames.add(file="/job/train.py", line=1, function="<module>")
            rank = part.ranks.add(rank=number, uid=str(number), observed_at=self.now)
            rank.process.threads.add(
                id=1, stack=stack.id, state=self.states[number], confirmed_at=self.now, **since
            )
        return heartbeat


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.mark.parametrize("states", ["SSSS", "SSST"], ids=["on a queue", "one rank is stopped"])
def test_a_stall_is_ended_after_its_report_and_not_before(scene, states):
    scene.states = states
    assert not scene.run(38).was_killed
    assert scene.run(4).was_killed


@pytest.mark.parametrize("silent_nodes", [(), (0,)], ids=["", "with one of its agents"])
def test_a_suspension_is_no_incident_and_does_not_count_afterwards(scene, silent_nodes):
    scene.run(3)
    scene.states, scene.silent_nodes = "TTTT", silent_nodes
    assert scene.run(100).monitor.diagnosis.state == "suspended"
    scene.states, scene.silent_nodes = "SSSS", ()
    assert not scene.run(25).monitor.incidents.ids
    assert not scene.was_killed
    assert scene.run(20).was_killed


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"place": "pdb"}, "in a debugger"),
        ({"place": "typed into pdb"}, "in a debugger"),
        ({"place": "PyCharm"}, "in a debugger"),
        ({"states": "SSSt"}, "in a debugger"),
        ({"states": "SSTT"}, "on a node are stopped"),
        ({"silent_nodes": (1,)}, "cannot be seen"),
    ],
    ids=[
        "at pdb's prompt",
        "in a command",
        "in PyCharm",
        "under gdb",
        "a suspended node",
        "a dead agent",
    ],
)
def test_a_job_that_may_be_healthy_is_reported_but_not_ended(scene, change, reason, caplog):
    vars(scene.run(3)).update(change)
    assert scene.run(100).monitor.incidents.ids
    assert not scene.was_killed
    assert [reason in record.message for record in caplog.records] == [True]


def test_the_wait_starts_anew_when_a_debugger_is_left(scene):
    scene.place = "pdb"
    scene.run(100).place = "queue"
    assert not scene.run(8).was_killed
    assert scene.run(4).was_killed


def test_a_state_folder_that_cannot_be_written_does_not_keep_a_job_hung(tmp_path):
    (tmp_path / "incidents").touch()
    events = []
    scene = Scene(tmp_path, [events.append])
    assert scene.run(45).was_killed
    assert (events[0].change, events[0].folder) == ("opened", None)
