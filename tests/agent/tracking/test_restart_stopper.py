"""Which process is signalled after a hopeless failure, and when."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hangwatch_agent.discovery.model import Inspection, ProcessEntry
from hangwatch_agent.linux import procfs
from hangwatch_agent.tracking.jobs.restart_stopper import RestartStopper

NOW = 1000.0
ECHOES_SIGTERM = """
import signal, sys
signal.signal(signal.SIGTERM, lambda *_: print("told to stop"))
print("ready")
for line in sys.stdin: print("alive")
"""


@pytest.fixture
def parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-u", "-c", ECHOES_SIGTERM], **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
        process.kill()


def failed_job(parent, *living, is_launcher=True, program="torchrun"):
    facts = Inspection(is_python=True, program=program, is_launcher=is_launcher)
    launcher = ProcessEntry(parent.pid, procfs.stat(parent.pid), 0.0, info=facts)
    key = SimpleNamespace(launcher=launcher)
    return SimpleNamespace(key=key, living=list(living), is_hopeless=True)


def rank(no_progress_since):
    process = SimpleNamespace(is_stopped=False, debugger_at=0, terminal_at=0, io_at=0)
    role = SimpleNamespace(rank=0)
    return SimpleNamespace(
        role=role, process=process, processes=[process], no_progress_since=no_progress_since
    )


def was_signalled(parent):
    parent.stdin.write("\n")
    return parent.stdout.readline() != "alive\n"


def test_a_launcher_is_stopped_once_its_ranks_stand_still_and_killed_once_they_are_gone(parent):
    stopper, job = RestartStopper(), failed_job(parent, rank(NOW))
    stopper.request(job)
    stopper.review(NOW + 1)
    assert not was_signalled(parent)
    stopper.review(NOW + 4)
    assert parent.stdout.readline() == "told to stop\n"
    stopper.review(NOW + 60)
    assert not was_signalled(parent)
    job.living.clear()
    stopper.review(NOW + 61)
    assert parent.wait(30) == -signal.SIGKILL


@pytest.mark.parametrize("facts", [{"is_launcher": False}, {"program": "/env/bin/hangwatch"}])
def test_a_parent_that_is_no_launcher_is_never_signalled(parent, facts):
    stopper, job = RestartStopper(), failed_job(parent, **facts)
    stopper.note_failure(job, NOW)
    stopper.request(job)
    stopper.review(NOW)
    assert not was_signalled(parent)
    assert not stopper.may_be_stopped(job.key.launcher, NOW)


def test_a_launcher_is_spared_if_the_verdict_is_revised_while_its_ranks_still_work(parent):
    stopper, job = RestartStopper(), failed_job(parent, rank(NOW))
    stopper.request(job)
    stopper.review(NOW + 1)
    job.is_hopeless = False
    stopper.review(NOW + 60)
    assert not was_signalled(parent)
    assert not stopper.may_be_stopped(job.key.launcher, NOW + 60)


def test_restarted_ranks_are_watched_again_unless_their_launcher_is_stopped(parent):
    stopper, job = RestartStopper(), failed_job(parent)
    stopper.note_failure(job, NOW)
    assert stopper.may_be_stopped(job.key.launcher, NOW + 1)
    assert not stopper.may_be_stopped(job.key.launcher, NOW + 6)
    stopper.request(job)
    assert stopper.may_be_stopped(job.key.launcher, NOW + 6)
