"""The last check before SIGKILL, on real ranks. They all stand still together, to save time."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from hangwatch_agent.discovery.model import ProcessEntry
from hangwatch_agent.linux import procfs
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.stacks.pyspy import Denied
from hangwatch_agent.tracking.jobs.descendants import descendants
from support.nodes import ASLEEP, WatchedNode
from support.probes import probed
from support.programs import until

STILL_S = 2
PTRACE_SEIZE = 0x4206
IN_PDB = "import pdb, threading; print('ready'); pdb.set_trace()\nthreading.Event().wait()"
POLLS = "import time; print('ready')\nwhile True: time.sleep(0.05)"
SAVES = """
import threading, time
def save():
    with open("/dev/null", "wb", buffering=0) as file:
        while file.write(bytes(1 << 16)): time.sleep(0.1)
threading.Thread(target=save).start(); print("ready"); threading.Event().wait()
"""


def reads_terminal(path):
    return f"import os; os.dup2(os.open({path!r}, os.O_RDONLY | os.O_NOCTTY), 0); print(1); input()"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with WatchedNode(tmp_path_factory.mktemp("jobs"), allow_kill=True) as watched:
        keyboard, terminal = os.openpty()
        watched.callback(os.close, keyboard)
        watched.callback(os.close, terminal)
        sources = {
            "hung": [ASLEEP, POLLS],
            "one_stopped": [ASLEEP, ASLEEP],
            "suspended": [ASLEEP, ASLEEP],
            "traced": [ASLEEP],
            "in_pdb": [ASLEEP, IN_PDB],
            "stepping": [IN_PDB],
            "at_a_terminal": [reads_terminal(os.ttyname(terminal))],
            "on_a_pipe": ["print('ready'); input()"],
            "working": [ASLEEP, "print('ready')\ninput()\nwhile True: pass"],
            "unreadable": [POLLS],
            "saving": [SAVES],
            "unread": [ASLEEP],
        }
        jobs = SimpleNamespace(watched=watched)
        vars(jobs).update({name: watched.start_job(*each) for name, each in sources.items()})
        watched.until(lambda: all(watched.still_s(getattr(jobs, n)[-1]) for n in sources))
        print("next\nnext", file=jobs.stepping[0].stdin, flush=True)
        for rank in (*jobs.suspended, jobs.one_stopped[1]):
            rank.send_signal(signal.SIGSTOP)
        watched.until(
            lambda: all(
                time.monotonic() - r.no_progress_since > STILL_S for r in watched.node.living()
            )
        )
        yield jobs


def ask_to_kill(watched, ranks, *, read=True, later_s=0):
    """Whether the guard killed."""
    job = watched.job(ranks[0])
    job.kill_guard.request(job.living, STILL_S, time.monotonic())

    def is_decided():
        if read:
            watched.round()
        others = watched.node.pids_of_other_jobs(job)
        job.kill_guard.review(job.living, time.monotonic() + later_s, others)
        return not job.kill_guard.requested_at

    until(is_decided)
    return job.kill_guard.has_killed


def assert_refused_and_told_once(watched, ranks, caplog, reason, **options):
    caplog.clear()
    assert [ask_to_kill(watched, ranks, **options) for _ in range(2)] == [False, False]
    [said] = [message for message in caplog.messages if "ending" in message]
    assert said.startswith("not ending") and reason in said
    assert [rank.poll() for rank in ranks] == [None] * len(ranks)


@pytest.mark.parametrize("name", ["hung", "one_stopped", "on_a_pipe"])
def test_a_job_that_stands_still_is_killed(jobs, name):
    ranks = getattr(jobs, name)
    assert ask_to_kill(jobs.watched, ranks)
    assert [rank.wait(20) for rank in ranks] == [-signal.SIGKILL] * len(ranks)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("suspended", "all its ranks on this node are stopped"),
        ("in_pdb", "rank 1 is in a debugger"),
        ("at_a_terminal", "rank 0 is reading a terminal"),
        ("saving", "may be saving a checkpoint"),
    ],
)
def test_a_suspension_a_person_or_a_save_is_no_reason_to_kill(jobs, caplog, name, reason):
    assert_refused_and_told_once(jobs.watched, getattr(jobs, name), caplog, reason)


def test_a_rank_is_still_in_its_debugger_while_a_typed_command_runs(jobs, caplog):
    main = jobs.watched.tracker(jobs.stepping[0]).process.main
    jobs.watched.until(lambda: not any("db.py" in frame.file for frame in main.stack))
    assert_refused_and_told_once(jobs.watched, jobs.stepping, caplog, "is in a debugger")


def test_a_rank_under_a_tracer_is_not_killed(jobs, caplog):
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, jobs.traced[0].pid, None, None):
        pytest.skip("this user may not trace its own child")
    assert_refused_and_told_once(jobs.watched, jobs.traced, caplog, "rank 0 is under a tracer")


def test_a_rank_that_has_begun_to_work_again_is_not_killed(jobs, caplog):
    print(file=jobs.working[1].stdin, flush=True)
    jobs.watched.until(lambda: jobs.watched.tracker(jobs.working[1]).progress.works)
    assert_refused_and_told_once(jobs.watched, jobs.working, caplog, "rank 1 may have moved")
    jobs.working[1].kill()


def test_readings_from_before_the_request_do_not_serve(jobs, caplog):
    reason = "rank 0 has not been read lately"
    assert_refused_and_told_once(jobs.watched, jobs.unread, caplog, reason, read=False, later_s=4)


def test_a_rank_whose_stack_can_no_longer_be_read_is_not_killed(jobs, caplog, monkeypatch):
    def denied(pid, **options):
        if pid == process.pid:
            raise Denied("ptrace denied")
        return dump(pid, **options)

    process = jobs.watched.tracker(jobs.unreadable[0]).process
    dump = pyspy.dump
    monkeypatch.setattr(pyspy, "dump", denied)
    jobs.watched.until(lambda: process.observed_at > process.main.confirmed_at + 1)
    reason = "the stack of rank 0 has not been read lately"
    assert_refused_and_told_once(jobs.watched, jobs.unreadable, caplog, reason, later_s=4)


def test_an_agent_without_the_permission_never_kills(watched):
    rank = watched.start(ASLEEP)
    watched.until(lambda: watched.still_s(rank))
    job = watched.job(rank)
    job.kill_guard.request(job.living, 0, time.monotonic() + 60)
    assert not job.kill_guard.requested_at


FAMILY = """
import json, multiprocessing.shared_memory, os, subprocess, threading

def sleeper(**options):
    return subprocess.Popen(["sleep", "100"], **options).pid

def through_shell(line):
    shell = subprocess.Popen(["sh", "-c", line], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return shell, int(shell.stdout.readline())

memory = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
parent, daemon = through_shell("setsid sleep 100 & echo $!; read line")
pids = {
    "worker": sleeper(),
    "in its own session": sleeper(start_new_session=True),
    "grandchild": through_shell("sleep 100 & echo $!; wait")[1],
    "orphan": through_shell("sleep 100 & echo $!")[1],
}
print(json.dumps([pids, daemon, memory.name]))
input()
parent.stdin.close()
parent.wait()
print("detached")
threading.Event().wait()
"""


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def ended_afterwards(*pids):
    processes = [psutil.Process(pid) for pid in pids]
    try:
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def kill_when_still(watched, rank):
    def is_killed():
        if job := watched.job(rank):
            job.kill_guard.request(job.living, STILL_S, time.monotonic())
            watched.round()
        return watched.node.review_kill_requests()

    watched.until(is_killed)


def test_a_kill_ends_all_that_a_rank_started_but_daemons_and_what_frees_its_memory(tmp_path):
    with WatchedNode(tmp_path, allow_kill=True) as watched:
        rank, neighbour = watched.start(FAMILY), watched.start(ASLEEP)
        pids, daemon_pid, memory = json.loads(rank.said)
        with ended_afterwards(daemon_pid, *pids.values()) as (daemon, *own):
            watched.until(lambda: watched.tracker(rank))
            print(file=rank.stdin, flush=True)
            assert rank.stdout.readline() == "detached\n"
            kill_when_still(watched, rank)
            until(lambda: all(map(is_gone, own)))
            until(lambda: not os.path.exists(f"/dev/shm/{memory}"))
            assert not is_gone(daemon) and neighbour.poll() is None


def test_a_kill_ends_the_worker_of_a_rank_that_has_already_exited(tmp_path):
    leaves = "import subprocess; print(subprocess.Popen(['sleep', '100']).pid); input()"
    with WatchedNode(tmp_path, allow_kill=True) as watched:
        stuck, finished = watched.start_job(ASLEEP, leaves)
        with ended_afterwards(int(finished.said)) as (worker,):
            watched.until(lambda: watched.tracker(finished))
            print(file=finished.stdin, flush=True)
            watched.until(lambda: not watched.tracker(finished))
            kill_when_still(watched, stuck)
            until(lambda: is_gone(worker))


def test_another_job_is_spared_though_a_rank_started_it(watched):
    starts_both = """
    import subprocess, threading
    launcher = subprocess.Popen("sleep 100 & echo; wait", shell=True, stdout=subprocess.PIPE)
    launcher.stdout.readline()
    print(subprocess.Popen(["sleep", "100"]).pid, launcher.pid)
    threading.Event().wait()
    """
    rank = watched.start(starts_both)
    worker, launcher = map(int, rank.said.split())
    entry = watched.until(lambda: watched.tracker(rank)).role.entry
    found = descendants([entry], {launcher}, watched.collectors.readers)
    assert [process.pid for process in found] == [worker]


STARTS_A_WORKER = """
import subprocess, sys
print(subprocess.Popen(sys.argv[1:] or ["sleep", "100"]).pid, flush=True)
input()
"""


@contextlib.contextmanager
def rank_after(shell_line, *worker, env=None):
    """Yields the entry of a rank that a shell has become, and the pid of the rank's own child."""

    def entry(pid):
        children = {child.pid: entry(child.pid) for child in psutil.Process(pid).children()}
        return ProcessEntry(pid, procfs.stat(pid), 0.0, children=children)

    script = f'{shell_line}\nexec "$@"'
    with subprocess.Popen(
        ["bash", "-c", script, "bash", sys.executable, "-c", STARTS_A_WORKER, *worker],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=env,
        preexec_fn=lambda: signal.signal(signal.SIGQUIT, signal.SIG_DFL),
    ) as shell:
        worker_pid, rank = int(shell.stdout.readline()), entry(shell.pid)
        with ended_afterwards(rank.pid, *(each.pid for each in rank.descendants())):
            yield rank, worker_pid


def to_be_killed(watched, rank):
    return [process.pid for process in descendants([rank], (), watched.collectors.readers)]


@pytest.mark.parametrize(
    ("shell_line", "has_probe"),
    [
        ("sleep 100 &", False),
        ("(sleep 100; true) &", False),
        ("exec > >(tee /dev/null)", False),
        ("exec 3< <(sleep 100)", True),
        ("trap '' QUIT; sleep 100 &", True),
    ],
)
def test_what_a_shell_started_before_it_became_the_rank_is_spared(watched, shell_line, has_probe):
    with rank_after(shell_line, env=probed() if has_probe else None) as (rank, worker):
        assert len(rank.children) == 2
        assert to_be_killed(watched, rank) == [worker]


def test_a_worker_is_not_spared_for_a_signal_that_its_rank_ignores_too(watched):
    with rank_after("trap '' QUIT") as (rank, worker):
        assert to_be_killed(watched, rank) == [worker]


def test_a_coordinator_is_spared_though_a_rank_started_it(watched, tmp_path):
    program = os.path.join(os.path.dirname(sys.executable), "hangwatch-coordinator")
    options = "--listen", "127.0.0.1:0", "--state-dir", tmp_path
    with rank_after("", program, *options) as (rank, coordinator):
        until(lambda: list(tmp_path.glob("coordinators/*.json")))
        assert coordinator in rank.children and to_be_killed(watched, rank) == []


def test_a_descendant_under_a_tracer_is_spared(watched):
    with rank_after("") as (rank, worker):
        assert to_be_killed(watched, rank) == [worker]
        if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, worker, None, None):
            pytest.skip("this user may not trace its own descendant")
        assert to_be_killed(watched, rank) == []
    os.waitpid(worker, 0)
