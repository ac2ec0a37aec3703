"""hangwatch's own parts fail, with real processes."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from support.cluster import marked, verdict, wait_for

pytestmark = pytest.mark.mostly_waits

DEADLOCK = ("deadlock", "divergent_call", [1])


@pytest.fixture
def network(cluster):
    """A namespace of our own, with a switch for the traffic to and from 127.0.0.2."""
    name = f"hangwatch-test-{os.getpid()}"
    if not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs iproute2 and nftables")
    if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        pytest.skip("may not create a network namespace")
    cluster.prefix = ["ip", "netns", "exec", name]
    cluster.run("ip", "link", "set", "lo", "up", check=True)

    def switch(*, on):
        drop = (
            "type filter hook input priority 0; ip saddr 127.0.0.2 drop; ip daddr 127.0.0.2 drop;"
        )
        rules = "flush ruleset" if on else f"table ip cut {{ chain input {{ {drop} }}; }}"
        cluster.run("nft", "-f", "-", input=rules, check=True)

    yield switch
    subprocess.run(["ip", "netns", "delete", name], check=True)


def hung_for(cluster, seconds):
    return wait_for(lambda: [job for job in cluster.jobs() if (job["paused_s"] or 0) > seconds])[0]


def test_restarts_and_a_freeze_around_a_hang_leave_exactly_one_incident(cluster):
    coordinator, job = cluster.coordinator(), cluster.lockstep()
    agent = cluster.agent(job.process.pid)
    cluster.training()
    coordinator.kill()
    job.order(1, "diverge")
    coordinator.wait()
    coordinator = cluster.coordinator()
    first = cluster.incident()
    assert verdict(first) == DEADLOCK

    coordinator.kill()
    coordinator.wait()
    coordinator = cluster.coordinator()
    seen = cluster.job_in("deadlocked")
    assert (seen["id"], seen["incidents"]) == (first["job"], [first["id"]])

    coordinator.send_signal(signal.SIGSTOP)
    for _ in range(2):  # Each gives up after 3 s, so the agent comes to look silent.
        assert "cannot reach" in cluster.run("hangwatch", "status").stderr
    coordinator.send_signal(signal.SIGCONT)
    hung_for(cluster, seen["paused_s"] + 10)

    agent.kill()
    cluster.job_in("unknown")
    cluster.agent(job.process.pid)
    cluster.job_in("deadlocked")
    assert cluster.incident()["closed_at"] is None

    job.process.terminate()
    last = cluster.incident(closed=True)
    assert (last["id"], verdict(last), last["resolution"]) == (first["id"], DEADLOCK, "ended")


@pytest.mark.heavy
def test_with_no_coordinator_an_agent_keeps_a_death_and_writes_stacks_itself(cluster):
    dying, hanging = cluster.lockstep(), cluster.lockstep()
    agents = [cluster.agent(job.process.pid) for job in (dying, hanging)]
    wait_for(lambda: all("watching lockstep.py" in agent.log for agent in agents))
    hanging.order(1, "diverge")
    wait_for(lambda: "Still trying" in agents[0].log)
    os.kill(dying.pid(2), signal.SIGKILL)
    wait_for(lambda: "hangwatch analyze" in agents[1].log, 60)
    (dump,) = (cluster.state_dir / "local").iterdir()
    (analysed,) = json.loads(cluster.run("hangwatch", "analyze", dump, "--json").stdout)[
        "incidents"
    ]
    assert [1] in [group["ranks"] for group in analysed["groups"]]

    agents[1].kill()
    cluster.coordinator()
    incident = cluster.incident()
    assert verdict(incident) == ("death", "signal", [2])
    assert agents[0].wait(30) == 0


@pytest.mark.heavy
def test_an_agent_that_is_cut_off_raises_no_alarm_until_its_node_is_waited_for(cluster, network):
    port = cluster.address.partition(":")[2]
    cluster.coordinator("--listen", f"0.0.0.0:{port}", "--stall-after=5")
    cluster.env["HANGWATCH_COORDINATOR"] = cluster.address
    job = cluster.lockstep(2)
    cluster.agent(job.pid(0), "--node=near")
    cluster.agent(job.pid(1), "--node=far", "--coordinator", f"127.0.0.2:{port}")
    cluster.training()

    def silence():
        return {node["name"]: node["silent_for_s"] for node in cluster.jobs()[0]["nodes"]}

    network(on=False)
    wait_for(lambda: (silence()["far"] or 0) > 8)
    status = cluster.run("hangwatch", "status")
    assert (status.returncode, status.stdout.split()[0]) == (0, "RUNNING")
    assert "No word from the agent on far" in status.stdout
    assert cluster.incidents() == []

    os.kill(job.pid(1), signal.SIGSTOP)
    incident = cluster.incident()
    assert verdict(incident) == ("stall", "node_lost", [1])
    assert "node far" in incident["summary"]

    os.kill(job.pid(1), signal.SIGCONT)
    network(on=True)
    wait_for(lambda: silence() == {"near": None, "far": None})
    assert cluster.incident(closed=True)["resolution"] == "recovered"


@pytest.mark.heavy
def test_a_py_spy_that_never_answers_does_not_stop_the_heartbeats(cluster):
    stuck = cluster.folder / "py-spy"
    stuck.write_text("#!/bin/sh\nexec sleep 100\n")
    stuck.chmod(0o755)
    cluster.coordinator("--stall-after=4")
    job = cluster.lockstep(2)
    cluster.agent(job.process.pid, env={"HANGWATCH_PY_SPY": str(stuck)})
    wait_for(lambda: [len(job["ranks"]) for job in cluster.jobs()] == [2])
    os.kill(job.pid(1), signal.SIGSTOP)
    assert verdict(cluster.incident()) == ("stall", "stopped", [1])


@pytest.mark.heavy
def test_a_full_disk_loses_neither_the_report_nor_earlier_incidents(cluster):
    cluster.state_dir.mkdir()
    if cluster.run("mount", "-t", "tmpfs", "-o", "size=1m", "none", cluster.state_dir).returncode:
        pytest.skip("may not mount a file system")
    try:
        coordinator = cluster.coordinator()
        jobs = [cluster.lockstep(2) for _ in range(2)]
        for job in jobs:
            cluster.agent(job.process.pid)
        cluster.training(jobs=2)
        jobs[0].order(0, "exit 3")
        earlier = cluster.incident(closed=True)
        cluster.run("dd", "if=/dev/zero", f"of={cluster.state_dir}/filler")
        jobs[1].order(1, "exit 4")
        wait_for(lambda: "with exit code 4" in coordinator.log)
        assert "No space left on device" in coordinator.log
        assert cluster.incidents() == [earlier]
        live = cluster.run("hangwatch", "incidents", "--json", "--coordinator", cluster.address)
        assert len(json.loads(live.stdout)["incidents"]) == 2

        (cluster.state_dir / "filler").unlink()
        wait_for(lambda: len(cluster.incidents()) == 2)
    finally:
        cluster.run("umount", "--lazy", cluster.state_dir)


@pytest.mark.heavy
def test_a_stall_closes_when_the_job_goes_on_and_a_clean_end_adds_nothing(cluster):
    job = cluster.lockstep(under=["hangwatch", "run", "--stall-after=4", "--"])
    cluster.training()
    job.order(2, "sleep")
    incident = cluster.incident()
    assert verdict(incident) == ("stall", "sleep", [2])
    assert incident["culprits"][0]["line"] in marked("lockstep.py", "sleep")
    job.order(2, "train")
    assert cluster.incident(closed=True)["resolution"] == "recovered"
    job.order(0, "finish")
    assert job.process.wait(30) == 0
    assert len(cluster.incidents()) == 1
