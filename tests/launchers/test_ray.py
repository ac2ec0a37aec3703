"""Real Ray on CPU, under an agent that is told nothing about it."""

import subprocess
import time

import pytest

from hangwatch.recordings.expectation import Expectation
from launchers.isolated_host import JOBS, IsolatedHost, isolated, marked
from launchers.launch import interpreter
from launchers.observer import BIN

WITH_THE_PROBE = f'eval "$({BIN}/hangwatch env)"'


def deadlock(culprit, job, mark):
    return Expectation(3, "deadlock", ("divergent_call",), culprit, (marked(job, mark),), 15)


@pytest.mark.parametrize(
    ("fault", "culprit", "before"),
    [("barrier", 1, WITH_THE_PROBE), ("report", 0, ":")],
    ids=["barrier", "report"],
)
@isolated("ray")
def test_a_deadlock_in_ray_train_is_reported_with_rank_and_line(fault, culprit, before, tmp_path):
    expectation = deadlock(culprit, "ray_train.py", fault)
    with IsolatedHost(tmp_path, expectation.policy()) as host:
        host.start_agent()
        host.start_ray(before)
        driver = host.start("driver", interpreter("ray"), JOBS / "ray_train.py", fault, tmp_path)
        host.until_logged(driver, "driver", "at the fault")
        fault_at = float((tmp_path / "fault").read_text().split()[0])
        host.check(f"ray_train_{fault}", expectation, fault_at)
        # A job is named after its first rank's title when found, and Ray's follows the task.
        assert [job["name"] for job in host.jobs()] in (["ray::RayTrainWorker"], ["ray::execute"])
        # Only the probe's record gives an origin.
        assert bool(host.reports[-1].document["origin"]) == (before == WITH_THE_PROBE)


@isolated("ray")
def test_ray_train_raises_nothing_when_it_finishes_and_ray_ends_its_workers(tmp_path):
    expectation = Expectation(3)
    with IsolatedHost(tmp_path, expectation.policy()) as host:
        host.start_agent()
        host.start_ray()
        assert not host.start(
            "driver", interpreter("ray"), JOBS / "ray_train.py", "none", tmp_path
        ).wait()
        host.until(lambda: [job["state"] for job in host.jobs()] in (["finished"], ["failed"]))
        host.check("ray_train_finishes", expectation)
        assert [job["state"] for job in host.jobs()] == ["finished"]


@isolated("ray")
def test_an_agent_that_starts_after_the_hang_tells_a_deadlocked_world_from_an_idle_one(tmp_path):
    expectation = deadlock(2, "ray_actors.py", "barrier")
    with IsolatedHost(tmp_path, expectation.policy()) as host:
        host.start_ray()
        driver, pids = host.start_actors("variables")
        driver.stdin.write("train\nhang 0 1 2\n")
        host.until(lambda: "did hang" in host.log("variables"))
        host.start_agent()
        host.check("ray_actors_met_late", expectation, host.attached_at)
        host.until_state("deadlocked", pids[:3])
        host.until_state("idle", pids[3:])


@isolated("ray")
def test_an_idle_actor_is_blamed_only_while_others_wait_for_it(tmp_path):
    expectation = Expectation(3, "stall", ("no_task",), 0, within_s=20, stall_after_s=6)
    exports = subprocess.check_output([BIN / "hangwatch", "env"], text=True)
    with IsolatedHost(tmp_path, expectation.policy()) as host:
        host.start_agent()
        host.start_ray()
        driver, pids = host.start_actors("arguments", exports)
        driver.stdin.write("train\n")
        host.until(lambda: "did train" in host.log("arguments"))
        host.until_state("idle", pids)  # Nothing but the probe tells their numbers.
        fault_at = time.time()
        driver.stdin.write("step 1 2\n")
        host.until(lambda: host.reports, 25)
        driver.stdin.write("step 0\n")
        host.until_state("idle", pids)
        host.until(lambda: host.reports[-1].document["resolution"] == "recovered")
        driver.stdin.write("kill 0 1 2\n")
        host.until_state("finished", pids)
        host.check("ray_actor_without_its_task", expectation, fault_at)
