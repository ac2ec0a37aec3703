"""Every page, as Chromium shows it, through the life of one real job."""

import contextlib

import pytest

from support.browser import Browser
from support.cluster import free_port, marked, wait_for
from support.site import check_layout

pytestmark = [pytest.mark.heavy, pytest.mark.mostly_waits]


def test_an_operator_follows_a_job_from_health_through_a_hang_to_its_end(cluster, tmp_path):
    port = free_port()
    coordinator, job = cluster.coordinator("--http", f":{port}"), cluster.lockstep()
    cluster.agent(job.process.pid)
    root = f"http://me:{(cluster.state_dir / 'read-token').read_text().strip()}@127.0.0.1:{port}"
    page = f"{root}/jobs/{cluster.training()['id']}"
    with contextlib.closing(Browser(tmp_path / "profile")) as browser:
        for url in (f"{root}/", page, f"{page}/stacks", f"{page}/ranks/2"):
            check_layout(browser, url)
        browser.open(f"{root}/")
        browser.follow("#jobs a.job")
        wait_for(lambda: browser.each("#speed"))
        assert browser.each(".plot", "e.ariaLabel")[0] == "Steps a second"
        browser.follow(".rank:last-child")
        assert f"pid {job.pid(2)} " in browser.each("#details")[0]
        assert "train lockstep.py:" in browser.each("#tree")[0]

        browser.open(f"{root}/")
        job.order(1, "diverge")
        wait_for(lambda: browser.each("#jobs a.report"))
        assert browser.evaluate("document.title") == "⚠ 1 deadlocked · hangwatch"
        browser.follow("#jobs a.report")
        (line,) = marked("lockstep.py", "diverge")
        assert str(line) in browser.each(".branch.culprit .own .here i")
        for url in (f"{root}/incidents/{cluster.incident()['id']}", f"{root}/incidents", page):
            check_layout(browser, url)

        browser.open(f"{root}/")
        job.process.terminate()
        wait_for(lambda: browser.each("#ended .badge") == ["ENDED HUNG"])
        assert browser.each("#ended a.report") == ["Deadlock report"]
        for url in (page, f"{root}/"):
            check_layout(browser, url)
        coordinator.kill()
        wait_for(lambda: browser.each("#stale", "e.hidden") == [False])
