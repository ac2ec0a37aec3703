"""Whatever an agent sends is refused or understood, and only the evidence decides a verdict."""

import asyncio
import gzip
import json
import math
import random
import tempfile
from pathlib import Path

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.explain.findings import explain
from hangwatch_coordinator.export.groups import group_documents
from hangwatch_coordinator.incidents.adoption import UnownedIncidents
from hangwatch_coordinator.incidents.evidence_file import decode
from hangwatch_coordinator.incidents.publisher import incident_files
from hangwatch_coordinator.incidents.store import DOCUMENT, EVIDENCE, Store
from hangwatch_coordinator.ingest.decoding import HeartbeatRefused
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.status_text import status_lines
from hangwatch_coordinator.render.text import incident_lines
from hangwatch_coordinator.render.tree_text import tree_lines
from hangwatch_coordinator.rpc.queries import Queries
from hangwatch_coordinator.tracking.engine import Engine
from hangwatch_coordinator.tracking.policy import Policy
from hangwatch_proto import watch_pb2 as pb
from support.heartbeats import FAULT, DrivenCoordinator, SimulatedAgent, SimulatedJob
from support.probed_agent import ProbedAgent

START = 100_000.0
SEEDS = st.integers(0, 1 << 32)
TEXTS = [
    *("", " ", "\x1b[2J\n", "<b>&", "../..", "é\u202e", "{0}%s", "x" * 2000, "(", "/", "host"),
    *("S", "D", "T", "R", "futex", "sleep", "read", "wait4", "stdin", "pt_data_worker", "step"),
    *("threading.py", "queue.py", "get", "join", "_shutdown", "all_reduce", "if x: y.wait()"),
    *("Connection reset by peer", "timed out", "/srv/a.py", "torch/utils/data/dataloader.py"),
]
NUMBERS = {
    Field.CPPTYPE_UINT32: [0, 1, 2, 3, 4, 5, 79, 4000, 4001, 5000, (1 << 32) - 1],
    Field.CPPTYPE_INT32: [0, 1, -6, -7, -9, -11, -15, -2, 255, -(1 << 31), (1 << 31) - 1],
    Field.CPPTYPE_UINT64: [0, 1, 1 << 30, 100 << 30, 1 << 40, (1 << 64) - 1],
    Field.CPPTYPE_INT64: [0, 1, -1, 10, -(1 << 63), (1 << 63) - 1],
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_ENUM: [0, 1, 2, 3, 4, 99],
    Field.CPPTYPE_STRING: TEXTS,
}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class Recorder:
    """Stands where the publisher does, so that a failure is raised in the test's own thread."""

    is_idle = True

    def __init__(self, store):
        self.store, self.published = store, []

    def publish(self, change, document, replay=None):
        self.published.append((document, replay))

    def save_error(self, incident_id):
        return None


def new_engine():
    nowhere = Path(tempfile.gettempdir(), "hangwatch-test-absent")
    store = Store(nowhere)
    return Engine(Policy(), Recorder(store), UnownedIncidents(store, nowhere), START)


def verdict(finding):
    blamed = sorted(culprit.rank.rank for culprit in finding.culprits)
    return finding.kind, finding.cause, finding.confidence, blamed


def mangle(message, chance, now, rate):
    """Led by the schema, so that a new field is covered from the day it is added."""
    times = [0, -1, 1e-300, -9e9, 1e300, math.inf, -math.inf, math.nan]
    times += [now - age for age in (0, 0.5, 2, 6, 40, 600)] * 2 + [START + 3]
    for field in message.DESCRIPTOR.fields:
        value, is_struck = getattr(message, field.name), chance.random() < rate
        is_list = hasattr(value, "extend")
        if field.message_type is None:
            if is_struck:
                odd = chance.choice(NUMBERS.get(field.cpp_type, times))
                value.append(odd) if is_list else setattr(message, field.name, odd)
        elif field.message_type.GetOptions().map_entry:
            if is_struck:
                key, odd = (chance.choice(NUMBERS[f.cpp_type]) for f in field.message_type.fields)
                value[key] = odd
        elif is_list:
            if is_struck and value and chance.random() < 0.3:
                del value[chance.randrange(len(value))]
            elif is_struck:
                added = value.add()
                if field.message_type.name == "Process":
                    added.threads.add()
                mangle(added, chance, now, 0.5)
            for item in value[:3] if field.name == "frames" else value:
                mangle(item, chance, now, rate)
        elif message.HasField(field.name):
            mangle(value, chance, now, rate)
        elif is_struck:
            mangle(value, chance, now, 0.6)


def show_everything(engine, now):
    jobs = asyncio.run(Queries(engine).status(pb.Query()))["jobs"]
    texts = [plain(status_lines(json.loads(json.dumps(jobs, allow_nan=False))))]
    for monitor in engine.monitors.values():
        diagnosis = monitor.diagnose(now)
        groups = group_documents(diagnosis, diagnosis.fault, native=True)
        texts.append(plain(tree_lines(groups, diagnosis.job.world_size, full=True)))
    for document, replay in engine.publisher.published:
        json.dumps(document, allow_nan=False)
        files = incident_files(document, replay)
        texts.append(plain(incident_lines(json.loads(files[DOCUMENT]), full=True)))
        if replay:
            again = diagnose(*decode(gzip.decompress(files[EVIDENCE])))
            finding = again.growth if document["kind"] == "memory" else again.fault
            assert (finding.kind, explain(finding, again.job).summary) == (
                document["kind"],
                document["summary"],
            )
    assert "".join(texts).replace("\n", "").isprintable()


@seeded(50)
@given(SEEDS)
def test_any_heartbeat_is_refused_or_can_be_shown_and_replayed(caplog, seed):
    chance, engine = random.Random(seed), new_engine()
    job = SimulatedJob("job", chance.choice([1, 2, 3]), START - 100, workers=chance.choice([0, 1]))
    fate, rate = chance.choice(["trains", "hangs", "hangs", "dies"]), chance.choice([0.02, 0.1])
    if fate == "hangs":
        job.deadlock(START - 40, 0)
    elif fate == "dies":
        job.end(START + 3, culprit=0, code=chance.choice([0, 1, -9]))
    (agent,), stream = job.agents(), engine.connect(lambda command: command.SerializeToString())
    for now in (START + 2.0 * turn for turn in range(7)):
        heartbeat = agent.heartbeat(now)
        (part,) = heartbeat.parts
        # The same fields are struck each time, or nothing would last long enough to be reported.
        mangle(part, random.Random(seed), now, rate)
        part.world_size = min(part.world_size, 50)
        for stack in heartbeat.stacks:
            mangle(stack, chance, now, rate)
        try:
            engine.receive(stream, heartbeat, now)
        except HeartbeatRefused:
            engine.disconnect(stream)
            stream = engine.connect(stream.send)
        engine.tick(now)
    show_everything(engine, now)
    assert not caplog.records, caplog.text


@seeded(50)
@given(SEEDS)
def test_any_record_is_dropped_or_can_be_shown_and_replayed(caplog, seed):
    chance, engine = random.Random(seed), new_engine()
    agent = ProbedAgent(lambda record: mangle(record, chance, 1000, chance.choice([0, 0.05, 0.2])))
    engine.receive(engine.connect(lambda command: None), agent.heartbeat(1000), START)
    engine.tick(START)
    show_everything(engine, START)
    assert not caplog.records, caplog.text


def verdicts(engine):
    return [
        (d["kind"], d["cause"], d["confidence"], [culprit["rank"] for culprit in d["culprits"]])
        for d in {document["id"]: document for document, _ in engine.publisher.published}.values()
    ]


def play(agents, seconds, *, order=list, each_second=lambda second: None):
    """The engine, and how many seconds had passed at its first incident."""
    engine, reported_at = new_engine(), None
    streams = {agent: engine.connect(lambda command: None) for agent in agents}
    for second in range(seconds):
        each_second(second)
        for place, agent in enumerate(order(agents)):
            now = START + second + place / len(agents)
            engine.receive(streams[agent], agent.heartbeat(now), now)
            engine.tick(now)
        if reported_at is None and engine.publisher.published:
            reported_at = second
    return engine, reported_at


@seeded(20)
@given(st.permutations(range(9)), st.randoms(use_true_random=True), st.booleans())
def test_neither_numbering_nor_order_nor_clocks_change_a_verdict(numbers, chance, dies):
    job, culprit = SimulatedJob("job", 9, START - 100, workers=1), numbers[0]
    if dies:
        job.end(START + 2, culprit=culprit, code=-11)
    else:
        job.deadlock(START + 2, culprit)
    agents = [
        SimulatedAgent(job, numbers[at : at + 3], skew_s=chance.randint(-24, 24) * 3600)
        for at in range(0, 9, 3)
    ]
    engine, _ = play(agents, 12, order=lambda agents: chance.sample(agents, len(agents)))
    expected = ("death", "signal") if dies else ("deadlock", "divergent_call")
    assert verdicts(engine) == [(*expected, "certain", [culprit])]


class JumpingAgent(SimulatedAgent):
    """Its clock jumps, but the times that it had noted before stay as they were."""

    jumped_at, jump_s = math.inf, 0

    def heartbeat(self, now):
        heartbeat = super().heartbeat(now)
        self._shift(heartbeat)
        return heartbeat

    def _shift(self, message):
        for field, value in message.ListFields():
            if field.message_type:
                for item in value if hasattr(value, "extend") else [value]:
                    self._shift(item)
            elif field.cpp_type == Field.CPPTYPE_DOUBLE and value > self.jumped_at:
                setattr(message, field.name, value + self.jump_s)


@pytest.mark.parametrize("jump_s", [0, 7200, -7200])
@pytest.mark.parametrize("jumping", [1, 2])
def test_a_clock_that_jumps_does_not_move_the_report(jump_s, jumping):
    """A leap comes while the ranks wait, where it would make that wait look long."""
    job = SimulatedJob("job", 2, START - 100)
    job.deadlock(START + 4, 1)
    agents = [JumpingAgent(job, [number]) for number in range(2)]
    for agent in agents[:jumping]:
        agent.jumped_at, agent.jump_s = START + (6.9 if jump_s > 0 else 1.9), jump_s
    engine, reported_at = play(agents, 13)
    assert verdicts(engine) == [("deadlock", "divergent_call", "likely", [1])]
    assert reported_at in (10, 11)


def test_a_clock_that_stood_still_delays_no_later_report():
    job = SimulatedJob("job", 2, START - 100)
    job.deadlock(START + 50, 1)
    agents = [SimulatedAgent(job, [number]) for number in range(2)]

    def lose_time(second):
        agents[0].skew_s = -0.9 * min(second, 30)

    _, reported_at = play(agents, 60, each_second=lose_time)
    assert reported_at in (56, 57, 58)


def test_an_agent_that_keeps_restarting_leaves_few_parts_behind():
    engine, (agent,) = new_engine(), SimulatedJob("job", 2, START).agents()
    for restart in range(30):
        stream, heartbeat = engine.connect(lambda command: None), agent.heartbeat(START + restart)
        heartbeat.parts[0].key = str(restart)
        engine.receive(stream, heartbeat, START + restart)
        engine.disconnect(stream)
    (job,) = engine.monitors
    assert [live.key for live in job.nodes] == ["25", "26", "27", "28", "29"]


def test_the_abridged_evidence_of_a_large_job_replays_to_the_same_verdict(tmp_path):
    coordinator = DrivenCoordinator(tmp_path, START)
    job = SimulatedJob("job", 1032, START - 100, workers=1)
    job.deadlock(START - 10, 777)
    for agent in job.agents():
        coordinator.hear(agent, START)
    coordinator.engine.tick(START)
    (incident,) = coordinator.incidents()
    saved = (coordinator.store.folder(incident["id"]) / EVIDENCE).read_bytes()
    replay = decode(gzip.decompress(saved))
    finding = diagnose(*replay).fault
    assert verdict(finding) == ("deadlock", "divergent_call", "certain", [777])
    assert finding.culprits[0].frame[:2] == FAULT
    assert [rank.rank for rank in replay.job.ranks if rank.children] == [0, 777]
    assert sum(bool(part.history) for part in replay.job.nodes) == 64


def test_a_job_whose_diagnosis_fails_hides_no_other(caplog):
    jobs = [SimulatedJob(name, 2, START - 100) for name in ("odd", "good")]
    jobs[1].deadlock(START - 10, 1)
    engine = new_engine()
    for job in jobs:
        engine.receive(
            engine.connect(lambda command: None), job.agents()[0].heartbeat(START), START
        )
    next(iter(engine.monitors)).nodes[0].ranks[0].process.threads = ()
    engine.tick(START)
    shown = asyncio.run(Queries(engine).status(pb.Query()))["jobs"]
    assert [(job["name"], job["state"]) for job in shown] == [("good", "deadlocked")]
    assert caplog.text.count("could not diagnose job") == 1
