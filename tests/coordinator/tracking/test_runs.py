"""What the real engine stores of simulated jobs, through attempts and through its own restart."""

import copy

import pytest

from hangwatch_coordinator.runs.saver import RunSaver
from hangwatch_coordinator.runs.store import RunStore
from hangwatch_coordinator.tracking.runs import Runs
from support.heartbeats import DrivenCoordinator, SimulatedAgent, SimulatedJob

START = 1000.0


class LaunchedAgent(SimulatedAgent):
    """Each job has processes of its own, and a master port of its own too."""

    def heartbeat(self, now):
        heartbeat = super().heartbeat(now)
        part = heartbeat.parts[0]
        part.name, part.launcher.id = "train.py", f"{self.job.launcher}@{self.node}"
        if self.job.asked_at:
            part.launcher.interrupted, part.launcher.interrupted_at = True, self.job.asked_at
        return heartbeat


class Cluster:
    def __init__(self, state_dir):
        self.state_dir, self.now, self.agents = state_dir, START, []
        self.restart_coordinator()

    def restart_coordinator(self):
        """The old one is dropped as if it were killed, and its agents connect anew."""
        self.saver = RunSaver(RunStore(self.state_dir))
        runs = Runs(self.saver.put, self.saver.store.resumable())
        self.coordinator = DrivenCoordinator(self.state_dir, self.now, runs=runs)
        self.agents = [LaunchedAgent(each.job, each.numbers) for each in self.agents]

    def launch(self, launcher="torchrun", world_size=2):
        job = SimulatedJob(f"job-{self.now}-{launcher}", world_size, self.now, probe=True)
        job.launcher, job.asked_at = launcher, None
        self.agents += [LaunchedAgent(job, each.numbers) for each in job.agents()]
        return job

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for agent in self.agents:
                self.coordinator.hear(agent, self.now)
            self.coordinator.engine.tick(self.now)
        self.coordinator.publisher.drain(30)
        self.saver.drain(30)

    def end(self, job, *, code=0):
        """The ranks exit now, and their agents tell of that for 3 s."""
        job.end(self.now, culprit=1 if code else None, code=code)
        self.run(3)
        self.agents = [each for each in self.agents if each.job is not job]

    def records(self):
        store = self.saver.store
        records = [store.record(each["id"]) for each in store.listing().runs]
        for each in records:
            assert sum(each["time_s"].values()) == pytest.approx(each["duration_s"], abs=0.02)
        return records


@pytest.fixture
def simulated(tmp_path):
    return Cluster(tmp_path)


@pytest.mark.parametrize(("code", "outcome"), [(0, "finished"), (3, "failed")])
def test_a_run_is_stored_with_how_it_ended(simulated, code, outcome):
    job = simulated.launch()
    simulated.run(20)
    simulated.end(job, code=code)
    (run,) = simulated.records()
    assert (run["name"], run["outcome"], run["attempts"]) == ("train.py", outcome, 1)
    assert (run["duration_s"], run["steps"]) == (pytest.approx(20, abs=0.3), pytest.approx(40, 0.2))
    assert run["incidents"] == [each["id"] for each in simulated.coordinator.incidents()]
    assert len(run["incidents"]) == bool(code)


@pytest.mark.parametrize(
    ("code", "ending"),
    [(0, ("finished", "recovered", "finished")), (-9, ("failed", "ended", "hung"))],
)
def test_a_hung_jobs_state_its_incident_and_its_run_agree_on_its_end(simulated, code, ending):
    job = simulated.launch()
    simulated.run(10)
    job.deadlock(simulated.now, 1)
    simulated.run(15)
    simulated.end(job, code=code)
    (run,), (incident,) = simulated.records(), simulated.coordinator.incidents()
    (state,) = (each.diagnosis.state for each in simulated.coordinator.engine.monitors.values())
    assert (state, incident["resolution"], run["outcome"]) == ending


@pytest.mark.parametrize(
    ("goes_on_s", "runs"), [(5, [["cancelled", "finished"]]), (180, [["finished"], ["finished"]])]
)
def test_a_restart_continues_a_run_that_obeyed_sigterm_with_0(tmp_path, goes_on_s, runs):
    simulated = Cluster(tmp_path)
    first = simulated.launch()
    simulated.run(10 + goes_on_s)
    first.asked_at = simulated.now - goes_on_s  # An agent tells of a request once the ranks end.
    simulated.end(first)
    second = simulated.launch()
    simulated.run(10)
    simulated.end(second)
    assert [[each["outcome"] for each in run["history"]] for run in simulated.records()] == runs


def test_a_hang_that_is_reported_only_as_its_timeout_ends_it_is_the_outcome_at_once(tmp_path):
    simulated = Cluster(tmp_path)
    job = simulated.launch()
    simulated.run(10)
    (monitor,) = simulated.coordinator.engine.monitors.values()
    job.end(simulated.now, culprit=1, code=1)
    simulated.coordinator.hear(simulated.agents[0], simulated.now + 1)
    assert monitor.diagnose(simulated.now + 1).outcome == "failed"
    monitor.incidents.has_ended_hung = True
    simulated.coordinator.engine.runs.follow(monitor, simulated.now + 1)
    assert monitor.totals.run_totals()["outcome"] == "hung"


def test_a_run_that_ended_hung_stays_so_when_a_new_coordinator_hears_of_its_end(tmp_path):
    simulated = Cluster(tmp_path)
    job = simulated.launch()
    simulated.run(10)
    job.deadlock(simulated.now, 1)
    simulated.run(15)
    job.end(simulated.now, culprit=1, code=-9)
    simulated.run(3)
    simulated.restart_coordinator()
    simulated.run(3)
    assert [run["outcome"] for run in simulated.records()] == ["hung"]


@pytest.mark.parametrize(("code", "told"), [(0, "running"), (3, "failed")])
def test_a_node_that_ends_first_is_told_if_the_run_has_failed(tmp_path, code, told):
    simulated = Cluster(tmp_path)
    job = simulated.launch(world_size=16)
    simulated.run(10)
    simulated.agents[0].job = first_node = copy.copy(job)
    first_node._templates = {}
    first_node.end(simulated.now, culprit=1, code=code)
    simulated.run(3)
    engine = simulated.coordinator.engine
    (monitor,), (run,) = engine.monitors.values(), engine.runs.as_last_saved().values()
    assert (run["outcome"], monitor.totals.run_totals()["outcome"]) == ("running", told)


def test_a_run_is_on_disk_while_it_runs_so_that_a_kill_loses_little(simulated):
    simulated.launch()
    simulated.run(1)
    assert len(simulated.records()) == 1
    simulated.run(199)
    (run,) = simulated.records()
    assert 190 <= run["duration_s"] <= 200


def test_attempts_of_one_launch_are_one_run_with_the_time_between_them(simulated):
    first = simulated.launch()
    simulated.run(10)
    first.deadlock(simulated.now, 1)
    simulated.run(15)
    simulated.end(first, code=-9)
    simulated.run(4)
    second = simulated.launch()
    simulated.run(10)
    simulated.end(second)
    (run,) = simulated.records()
    assert [each["outcome"] for each in run["history"]] == ["hung", "finished"]
    assert (run["attempts"], run["outcome"]) == (2, "finished")
    assert run["time_s"]["restarts"] == pytest.approx(7, abs=0.3)
    assert run["duration_s"] == pytest.approx(42, abs=0.3)
    (incident,) = run["history"][0]["incidents"]
    assert incident["kind"] == "deadlock" and 10 < incident["at_s"] < 25


@pytest.mark.parametrize(
    ("code", "launcher"),
    [(1, "another torchrun"), (0, "torchrun"), (None, "torchrun")],
    ids=["started again by hand", "after one that finished", "beside one that still runs"],
)
def test_a_job_that_is_no_retry_is_a_run_of_its_own(simulated, code, launcher):
    first = simulated.launch()
    simulated.run(5)
    if code is not None:
        simulated.end(first, code=code)
    simulated.launch(launcher)
    simulated.run(5)
    assert [run["attempts"] for run in simulated.records()] == [1, 1]


@pytest.mark.parametrize("world_size", [2, 160])
def test_a_run_stays_one_through_a_restart_of_its_coordinator(simulated, world_size):
    job = simulated.launch(world_size=world_size)
    simulated.run(30)
    (before,) = simulated.records()
    simulated.now += 20
    simulated.restart_coordinator()
    simulated.agents.reverse()
    simulated.run(30)
    simulated.end(job)
    (run,) = simulated.records()
    kept = ("id", "started_at", "jobs", "attempts")
    assert [run[name] for name in kept] == [before[name] for name in kept]
    assert (run["outcome"], run["duration_s"]) == ("finished", pytest.approx(80, abs=0.3))
    assert run["steps"] == pytest.approx(160, abs=8)
    assert run["time_s"]["other"] >= 19
    assert all(run["time_s"][part] >= seconds - 0.1 for part, seconds in before["time_s"].items())


def test_an_attempt_that_starts_while_the_coordinator_is_away_joins_its_run(simulated):
    simulated.launch()
    simulated.run(10)
    simulated.agents.clear()
    simulated.now += 5
    simulated.restart_coordinator()
    second = simulated.launch()
    simulated.run(10)
    simulated.end(second)
    (run,) = simulated.records()
    assert [each["outcome"] for each in run["history"]] == ["unknown", "finished"]


def test_a_job_that_falls_silent_for_long_and_returns_is_the_same_attempt(simulated):
    job = simulated.launch()
    simulated.run(10)
    simulated.coordinator.part_with(simulated.agents.pop())
    simulated.run(910)
    assert not simulated.coordinator.engine.monitors
    assert [run["outcome"] for run in simulated.records()] == ["unknown"]
    simulated.agents = [LaunchedAgent(job, range(2))]
    simulated.run(5)
    simulated.end(job)
    (run,) = simulated.records()
    assert (run["attempts"], run["duration_s"]) == (1, pytest.approx(925, abs=0.3))


def test_a_job_of_which_only_one_node_is_watched_is_stored_with_its_end(simulated):
    job = simulated.launch(world_size=16)
    simulated.agents.pop()
    simulated.run(5)
    simulated.end(job)
    assert [(run["outcome"], run["world_size"]) for run in simulated.records()] == [
        ("finished", 16)
    ]


def test_a_run_is_up_to_date_when_its_first_node_ends_before_the_rest(simulated):
    job = simulated.launch(world_size=16)
    simulated.agents[0].job = first_node = copy.copy(job)
    first_node._templates = {}
    simulated.run(400)
    first_node.end(simulated.now)
    simulated.run(1)
    assert [run["duration_s"] for run in simulated.records()] == [401]


def test_a_job_is_still_watched_if_its_stored_run_cannot_be_continued(simulated):
    job = simulated.launch()
    simulated.run(10)
    (record,) = simulated.records()
    record["history"][0]["time_s"] = {}
    simulated.saver.store.save_record(record)
    simulated.restart_coordinator()
    job.deadlock(simulated.now + 5, 1)
    simulated.run(25)
    assert [each["kind"] for each in simulated.coordinator.incidents()] == ["deadlock"]


def test_a_job_that_its_agent_takes_back_leaves_no_run(simulated):
    simulated.launch(world_size=1)
    simulated.run(3)
    assert len(simulated.records()) == 1
    (monitor,) = simulated.coordinator.engine.monitors.values()
    simulated.agents.clear()
    monitor.job.nodes.clear()
    simulated.run(2)
    assert simulated.records() == []
    simulated.launch()
    simulated.run(2)
    assert [(run["attempts"], run["world_size"]) for run in simulated.records()] == [(1, 2)]


@pytest.mark.parametrize(("jobs_are_over", "outcome"), [(False, "running"), (True, "unknown")])
def test_a_coordinator_that_stops_saves_the_last_of_each_run(simulated, jobs_are_over, outcome):
    simulated.launch()
    simulated.run(300)
    saved = []
    simulated.coordinator.engine.runs._save_run = lambda run_id, record: saved.append(record)
    simulated.coordinator.engine.stop(simulated.now, jobs_are_over=jobs_are_over)
    assert [(run["outcome"], run["duration_s"]) for run in saved] == [(outcome, 300)]
