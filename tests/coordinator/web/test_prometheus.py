"""The metrics and deploy/prometheus/, against Prometheus itself."""

import json
import re
import shutil

import pytest

from support.cluster import free_port, wait_for
from support.network import two_hosts
from support.paths import ROOT

DEPLOY = ROOT / "deploy" / "prometheus"

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not on PATH"),
]


def get(cluster, url, *options):
    return cluster.run("curl", "-sf", "--noproxy", "*", url, *options, check=True).stdout


def start_prometheus(cluster):
    """With the shipped files, but for a faster pace."""
    path = cluster.folder / "prometheus.yml"
    path.write_text((DEPLOY / "prometheus.yml").read_text().replace("15s", "1s"))
    shutil.copy(cluster.state_dir / "https-cert.pem", cluster.folder)
    shutil.copy(DEPLOY / "rules.yml", cluster.folder)
    shutil.copy(cluster.state_dir / "read-token", cluster.folder)
    checked = cluster.run("promtool", "check", "config", path)
    assert checked.returncode == 0, checked.stderr
    assert "9 rules found" in checked.stdout
    address = f"127.0.0.1:{free_port()}"
    process = cluster.start(
        "prometheus", f"--config.file={path}", f"--web.listen-address={address}"
    )
    wait_for(lambda: "ready to receive web requests" in process.log)
    return lambda query: json.loads(get(cluster, f"http://{address}/api/v1/{query}"))["data"]


@pytest.fixture
def own_network(cluster):
    with two_hosts(cluster.folder) as on:
        cluster.prefix = on["gpu-01"]
        yield


def test_the_alert_fires_on_a_real_hang_and_ends_with_it(cluster, own_network):
    def firing():
        return [alert for alert in ask("alerts")["alerts"] if alert["state"] == "firing"]

    cluster.coordinator("--http", "0.0.0.0:7472", "--stall-after", "4", "--alert-command", "true")
    ask = start_prometheus(cluster)
    job = cluster.lockstep(2)
    cluster.agent(job.process.pid)
    wait_for(lambda: ask("query?query=hangwatch_job_step")["result"])
    assert firing() == []

    job.order(1, "sleep")
    (alert,) = wait_for(firing)
    incident = cluster.incident()
    assert alert["labels"]["alertname"] == "TrainingJobHung"
    assert alert["annotations"] == {
        "summary": f"Job {incident['job']} is hung: stall (sleep)",
        "description": f"Report: hangwatch incidents {incident['id']}",
    }

    token = (cluster.state_dir / "read-token").read_text()
    access = "--cacert", "https-cert.pem", "--oauth2-bearer", token
    metrics = get(cluster, "https://gpu-01:7472/metrics", *access)
    linted = cluster.run("promtool", "check", "metrics", input=metrics)
    assert (linted.returncode, linted.stderr.strip()) == (0, "")
    for name in re.findall(r"hangwatch_\w+", (DEPLOY / "rules.yml").read_text()):
        assert re.search(rf"^# TYPE {name}\b", metrics, re.MULTILINE), f"no metric is named {name}"

    job.order(1, "train")
    wait_for(lambda: not firing())
