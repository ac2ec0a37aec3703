"""A coordinator whose agents report rarely asks for the heartbeats that decide a verdict."""

import itertools
from functools import partial

import pytest

from hangwatch_coordinator.tracking import engine, heartbeat_rate
from hangwatch_proto import pacing
from support.heartbeats import DrivenCoordinator, SimulatedJob

START, CULPRIT, NODES = 1000.0, 77, 24


class Cluster:
    """Agents that report every 25 s, one after another, and at the next tick when asked."""

    def __init__(self, folder, *, probe, **engine_options):
        self.job = SimulatedJob("train.py", 8 * NODES, 1.0, probe=probe)
        self.coordinator = DrivenCoordinator(folder, START, **engine_options)
        self.now, self.asked, self.deaf, self.due_at = START, 0, set(), {}
        self.agents, self.has_asked_for_records = self.job.agents(), False
        self.streams = {
            agent: self.coordinator.engine.connect(partial(self._obey, agent))
            for agent in self.agents
        }
        self.run(1)
        self.due_at = {agent: self.now + n for n, agent in enumerate(self.streams)}
        self.asked = 0

    def _obey(self, agent, command):
        self.has_asked_for_records |= bool(command.records)
        if agent.node in self.deaf:
            return
        if command.needs_no_heartbeat:
            self.due_at[agent] = self.now + command.heartbeat_interval_s
        elif agent.obey(command) or command.heartbeat_interval_s:
            self.due_at[agent] = self.now
            self.asked += 1

    def run(self, seconds):
        """Gives the incidents so far."""
        real = self.coordinator.engine
        for _ in range(int(seconds / engine.TICK_S)):
            self.now += engine.TICK_S
            for agent, stream in self.streams.items():
                if self.due_at[agent] <= self.now:
                    self.due_at[agent] = self.now + real.interval_s
                    real.receive(stream, agent.heartbeat(self.now), self.now)
            real.tick(self.now)
        return self.coordinator.incidents()


@pytest.fixture(autouse=True)
def few_heartbeats(monkeypatch):
    monkeypatch.setattr(heartbeat_rate, "RATES", (1,))


@pytest.mark.parametrize(("probe", "within_s", "requests"), [(False, 9, 1), (True, 6, 2)])
def test_a_deadlock_is_reported_long_before_all_agents_are_due(tmp_path, probe, within_s, requests):
    cluster = Cluster(tmp_path, probe=probe)
    cluster.job.deadlock(cluster.now, CULPRIT)
    (incident,) = cluster.run(within_s)
    assert (incident["kind"], incident["culprits"][0]["rank"]) == ("deadlock", CULPRIT)
    assert bool(incident["origin"]) == probe
    cluster.run(40)
    assert cluster.asked <= requests * NODES


def test_a_large_job_that_waits_in_calls_is_asked_for_its_records_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "PROMPTED_WORLD_SIZE", 8)
    cluster = Cluster(tmp_path, probe=True)
    cluster.job.deadlock(cluster.now, CULPRIT)
    (incident,) = cluster.run(5)
    assert (incident["origin"]["ranks"], cluster.asked) == ([CULPRIT], NODES)


def test_no_records_are_read_while_a_rank_of_a_large_job_works(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "PROMPTED_WORLD_SIZE", 8)
    cluster = Cluster(tmp_path, probe=True)
    cluster.job.deadlock(cluster.now, CULPRIT)
    saver = cluster.agents[CULPRIT // 8]
    simulated = saver.heartbeat

    def while_saving(now):
        heartbeat = simulated(now)
        rank = heartbeat.parts[0].ranks[CULPRIT % 8]
        rank.call_counts.finished, rank.gpus[0].active_at = rank.call_counts.issued, now
        return heartbeat

    saver.heartbeat = while_saving
    cluster.run(1)
    cluster.due_at[saver] = cluster.now
    assert (cluster.run(20), cluster.has_asked_for_records) == ([], False)


@pytest.mark.parametrize("prompted_above", [8, 4800])
def test_no_records_are_read_until_a_job_has_had_its_time_to_set_up(
    tmp_path, monkeypatch, prompted_above
):
    monkeypatch.setattr(pacing, "PROMPTED_WORLD_SIZE", prompted_above)
    cluster = Cluster(tmp_path, probe=True)
    cluster.job.deadlock(cluster.now, None)
    simulated = cluster.job.template

    def while_connecting(_, now, skew_s):
        """Each rank spins in a barrier with its GPU idle, as when NCCL makes a communicator."""
        rank = simulated(None, now, skew_s)
        main = rank.process.threads[0]
        main.state, main.ran_at, main.busy_at, main.slept_at = "R", now, now, START - 10
        return rank

    cluster.job.template = while_connecting
    assert (cluster.run(60), cluster.has_asked_for_records) == ([], False)
    cluster.run(50)
    assert cluster.has_asked_for_records


@pytest.mark.parametrize("probe", [False, True])
def test_the_agents_of_a_healthy_job_are_not_asked(tmp_path, probe):
    cluster = Cluster(tmp_path, probe=probe)
    assert (cluster.run(60), cluster.asked) == ([], 0)


def test_an_agent_that_does_not_answer_holds_up_no_review(tmp_path):
    cluster = Cluster(tmp_path, probe=True)
    cluster.deaf.add(f"gpu-{NODES - 1:05}")
    cluster.job.deadlock(cluster.now, CULPRIT)
    cluster.run(9)
    (monitor,) = cluster.coordinator.engine.monitors.values()
    assert (
        sum(each.activity == "waiting" for each in monitor.diagnosis.assessments) == 8 * NODES - 8
    )


def test_a_dear_job_is_reviewed_seldom_while_healthy_and_soon_after_an_exit(tmp_path):
    cluster = Cluster(tmp_path, probe=True, cpu_clock=itertools.count().__next__)
    (monitor,) = cluster.coordinator.engine.monitors.values()
    reviews = set()
    for _ in range(30):
        cluster.run(1)
        reviews.add(monitor.diagnosis.now)
    assert len(reviews) <= 4
    while monitor.diagnosis.now in reviews:
        cluster.run(engine.TICK_S)
    cluster.job.end(cluster.now, culprit=CULPRIT, code=1)
    cluster.run(4)
    assert monitor.diagnosis.fault.kind == "death"


def test_agents_learn_of_a_short_interval_although_answers_were_still_awaited(tmp_path):
    cluster = Cluster(tmp_path, probe=True)
    real = cluster.coordinator.engine
    cluster.deaf.update(agent.node for agent in cluster.agents)
    cluster.job.deadlock(cluster.now, CULPRIT)
    while not cluster.has_asked_for_records:
        cluster.run(engine.TICK_S)
    real._rate._per_s = 600
    cluster.run(26)
    assert {stream.interval_s for stream in real.streams} == {1}


def test_a_new_interval_brings_no_heartbeats_out_of_turn(tmp_path):
    cluster = Cluster(tmp_path, probe=True)
    real = cluster.coordinator.engine
    before_s, real._rate._per_s = real.interval_s, 2
    cluster.run(before_s + 1)
    assert {stream.interval_s for stream in real.streams} == {real.interval_s} != {before_s}
    assert cluster.asked == 0


@pytest.mark.parametrize(("trains_on", "cause"), [(False, "node_lost"), (True, "exit")])
def test_a_node_lost_long_after_its_last_heartbeat_is_blamed_if_the_job_stood_still(
    tmp_path, trains_on, cause
):
    cluster = Cluster(tmp_path, probe=False)
    lost, real = cluster.agents[0], cluster.coordinator.engine
    cluster.run(24)
    cluster.due_at[lost] = float("inf")
    real.disconnect(cluster.streams[lost])
    if not trains_on:
        cluster.job.deadlock(cluster.now, None)
    cluster.run(10)
    cluster.job.end(cluster.now, culprit=CULPRIT, code=1)
    incident = cluster.run(30)[-1]
    assert (incident["kind"], incident["cause"]) == ("death", cause)
