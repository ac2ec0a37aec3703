"""The rate, the steps and the loss of a real job, with nobody calling `status`."""

import re
import sys
import urllib.request

import pytest

from support.cluster import JOBS, free_port, wait_for

STEPS, STEPS_PER_S = 120, 4.9


def test_a_steady_job_has_its_true_rate_at_every_reading_and_its_true_steps(cluster):
    address = f"127.0.0.1:{free_port()}"
    cluster.coordinator("--http", address)
    token = (cluster.state_dir / "token").read_text().strip()
    request = urllib.request.Request(
        f"http://{address}/metrics", headers={"Authorization": f"Bearer {token}"}
    )
    job = cluster.start(
        *("hangwatch", "run", "--coordinator", cluster.address, "--"),
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
        *(JOBS / "steady.py", STEPS, STEPS_PER_S),
    )
    rates, steps = [], []

    def read_until_it_ends():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            metrics = dict(re.findall(r"^hangwatch_(\w+){.*} (\S+)$", answer.read().decode(), re.M))
        # After the last step the job is no longer steady.
        if "job_steps_per_second" in metrics and float(metrics["job_step"]) < STEPS - 1:
            rates.append(float(metrics["job_steps_per_second"]))
            steps.append(float(metrics["job_step"]))
        return job.poll() is not None

    wait_for(read_until_it_ends, 120)
    assert job.returncode == 0
    assert len(set(steps)) >= 4
    assert rates == pytest.approx([STEPS_PER_S] * len(rates), rel=0.05)
    counted = re.search(r"and about (\d+) steps(.*)", job.log)
    assert int(counted[1]) == pytest.approx(STEPS, rel=0.02)
    # Its line has a collective too, but the time goes to the sleep.
    assert all(int(percent) < 25 for percent in re.findall(r"(\d+)%", counted[2]))
