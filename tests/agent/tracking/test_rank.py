"""Real ranks that are stopped, frozen, or lose a child."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from hangwatch_agent.linux import freezer
from hangwatch_agent.linux.cgroup import Cgroup
from hangwatch_agent.tracking.schedule import Priority
from support.nodes import ASLEEP

TWO_THREADS = "import threading; threading.Thread(target=threading.Event().wait).start(); " + ASLEEP


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    yield
    os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def frozen(pid, version):
    own = Cgroup.of(pid, controller="freezer" if version == 1 else "")
    if own is None or own.version != version:
        pytest.skip(f"no cgroup v{version} freezer is mounted")
    folder = Path(own.folder, f"hangwatch-test-{pid}")
    name, on, off = (
        ("freezer.state", "FROZEN", "THAWED") if version == 1 else ("cgroup.freeze", 1, 0)
    )
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"may not create a cgroup: {error}")
    try:
        (folder / "cgroup.procs").write_text(str(pid))
        (folder / name).write_text(str(on))
        yield
    finally:
        (folder / name).write_text(str(off))
        Path(own.folder, "cgroup.procs").write_text(str(pid))
        folder.rmdir()


@pytest.mark.parametrize("version", [None, 1, 2], ids=["SIGSTOP", "cgroup v1", "cgroup v2"])
def test_a_suspended_rank_is_in_state_t_and_that_time_does_not_count(watched, version, monkeypatch):
    monkeypatch.setattr(freezer, "_FREEZER_CHANNELS", ())  # As for an agent that may not see them.
    monkeypatch.setattr(freezer, "_UNTELLING_CHANNELS", ("", "get_signal", "do_freezer_trap"))
    rank = watched.start(TWO_THREADS)

    def states():
        return [thread.state for thread in watched.sent(rank).process.threads]

    watched.until(lambda: watched.still_s(rank) and states() == ["S", "S"])
    with frozen(rank.pid, version) if version else stopped(rank.pid):
        watched.until(lambda: states() == ["T", "T"])
        stopped_at = watched.sent(rank).observed_at
        watched.until(lambda: watched.sent(rank).observed_at > stopped_at + 0.5)
        assert states() == ["T", "T"]
        stopped_s = watched.sent(rank).observed_at - stopped_at
        since = watched.sent(rank).process.threads[0].place_since
    watched.until(lambda: states() == ["S", "S"])
    assert watched.sent(rank).process.threads[0].place_since >= since + stopped_s
    assert watched.tracker(rank).no_progress_since >= since + stopped_s


@pytest.mark.parametrize("has_pidfds", [True, False])
def test_a_crashed_child_and_a_killed_rank_are_reported(watched, monkeypatch, has_pidfds):
    if not has_pidfds:
        monkeypatch.delattr(os, "pidfd_open")
    rank = watched.start("""
        import os, signal
        if child := os.fork():
            print(child)
        signal.pause()
    """)
    watched.until(lambda: watched.sent(rank) and watched.sent(rank).workers)
    os.kill(int(rank.said), signal.SIGKILL)
    watched.until(lambda: watched.sent(rank).child_exits)
    rank.kill()
    watched.until(lambda: watched.sent(rank).HasField("exit"))
    sent = watched.sent(rank)
    assert [(child.pid, child.code) for child in sent.child_exits] == [(int(rank.said), -9)]
    assert sent.exit.code == -9


SPINS = """
import ctypes, time
libc, lock = ctypes.CDLL(None), ctypes.c_int()
libc.pthread_spin_init(ctypes.byref(lock), 0)
def train():
    for step in range(60):
        time.sleep(0.05)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))
print("ready"); train()
"""


def test_the_place_where_a_rank_spins_does_not_become_one_of_its_healthy_places(watched):
    process = watched.start(SPINS)

    def has_spun_for_long():
        rank = watched.tracker(process)
        if rank:
            watched.collectors.sampler.request(rank.process, Priority.URGENT)
        main = rank and rank.process.main
        return main and main.stack and main.confirmed_at - main.frozen_since > 4

    watched.until(has_spun_for_long)
    assert watched.sent(process).visits == 0
