"""Real kills by the kernel, in a cgroup of the test's own."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest

from hangwatch_agent.linux.cgroup import Cgroup
from support.cluster import verdict, wait_for

pytestmark = pytest.mark.mostly_waits

LIMIT_BYTES = 500 << 20


@pytest.fixture
def limited(cluster):
    """The start of a command line that runs the rest under a memory limit."""
    own = Cgroup.of(os.getpid())
    if own is None:
        pytest.skip("there is no memory cgroup")
    folder = Path(own.folder) / f"hangwatch-test-{os.getpid()}"
    limit, swap = ("limit_in_bytes", "swappiness") if own.version == 1 else ("max", "swap.max")

    def remove():
        with contextlib.suppress(OSError):
            folder.rmdir()
        return not folder.exists()

    try:
        folder.mkdir()
        (folder / f"memory.{limit}").write_text(str(LIMIT_BYTES))
    except OSError as error:
        remove()
        pytest.skip(f"may not create a memory cgroup: {error}")
    with contextlib.suppress(OSError):
        (folder / f"memory.{swap}").write_text("0")
    yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', folder / "cgroup.procs"]
    cluster.close()
    wait_for(remove)


def watched(cluster, under):
    cluster.coordinator()
    job = cluster.lockstep(2, under)
    cluster.agent(job.process.pid)
    cluster.training()
    return job


def death(cluster):
    found = wait_for(lambda: [i for i in cluster.incidents() if i["kind"] == "death"], 90)
    assert len(found) == 1
    return found[0]


@pytest.mark.heavy
def test_a_leak_is_forecast_and_its_kill_explained(cluster, limited):
    job = watched(cluster, limited)
    assert cluster.jobs()[0]["nodes"][0]["memory_limit_bytes"] == LIMIT_BYTES
    job.order(1, "leak 768")
    warning = cluster.incident()
    assert verdict(warning) == ("memory", "growth", [1])
    killed = death(cluster)
    assert verdict(killed) == ("death", "oom_kill", [1])
    assert killed["confidence"] == "certain"
    assert "500 MiB limit" in killed["summary"]
    assert "loss.item()" in killed["next"][0]


def test_a_killed_worker_is_named_with_its_rank(cluster, limited):
    job = watched(cluster, limited)
    job.order(0, "worker leaky")
    killed = death(cluster)
    assert verdict(killed) == ("death", "oom_kill", [0])
    assert "killed DataLoader worker" in killed["summary"]
    assert killed["culprits"][0]["pid"] != job.pid(0)


def test_someone_elses_oom_kill_is_not_pinned_on_a_kill_9(cluster, limited):
    job = watched(cluster, [])
    hog = cluster.start(*limited, sys.executable, "-c", f"b'x' * {2 * LIMIT_BYTES}")
    assert hog.wait(30) == -signal.SIGKILL
    os.kill(job.pid(1), signal.SIGKILL)
    killed = death(cluster)
    assert verdict(killed) == ("death", "signal", [1])
    assert "not the kernel's OOM killer" in killed["summary"]


def test_a_full_dev_shm_is_named(cluster):
    small_shm = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m none /dev/shm && exec "$@"',
        "-",
    ]
    if cluster.run(*small_shm, "true").returncode:
        pytest.skip("may not create a mount namespace")
    job = watched(cluster, small_shm)
    job.order(1, "worker shm")
    killed = death(cluster)
    assert verdict(killed) == ("death", "signal", [1])
    assert "SIGBUS" in killed["summary"]
    assert killed["likely"][0].startswith("/dev/shm is")
