"""Which of its two sources the sampler takes a real rank's stacks from."""

import time

import pytest

from hangwatch_agent.base.frames import Place
from hangwatch_agent.linux import procfs
from hangwatch_agent.stacks import pyspy
from hangwatch_agent.stacks.recording import RecordedThread
from hangwatch_agent.tracking.sampling.series import training_thread
from hangwatch_agent.tracking.schedule import Priority
from hangwatch_proto.frames.waits import Wait
from support.nodes import WatchedNode, rank_environment
from support.probes import probed

WAITS_IN_A_LOOP = """
    import ctypes, queue, threading
    def feed(results):
        threading.Event().wait()
    def train(results):
        for step, name in enumerate(["a"], 7):
            print("ready"); input()
            ctypes.PyDLL(None).system(b"echo held; exec sleep 600")
    results = queue.Queue()
    threading.Thread(target=feed, args=(results,), name="feeder").start()
    train(results)
"""


def start_probed(watched):
    rank = watched.start(WAITS_IN_A_LOOP, env=probed(**rank_environment()))
    watched.until(lambda: watched.still_s(rank) and watched.sent(rank).has_probe)
    process = watched.tracker(rank).process
    watched.until(process.probe.has_answered.is_set)
    return rank, process


def dump(watched, process):
    asked_at = time.monotonic()
    watched.collectors.sampler.request(process, Priority.REQUESTED)
    watched.until(lambda: process.main.sampled_at > asked_at)
    counters = [(each.name, each.value) for each in process.counters.worth_sending()]
    return [(each.id, each.name, each.stack) for each in process.python_threads], counters


def deny(*_, **__):
    raise pyspy.Denied("ptrace denied")


def test_both_sources_show_the_same_so_a_change_of_source_is_no_move(watched, monkeypatch):
    _, process = start_probed(watched)
    with monkeypatch.context() as patch:
        patch.setattr(pyspy, "dump", deny)
        by_probe = dump(watched, process)
    still_since = process.main.place_since
    monkeypatch.setattr(process, "probe", None)
    assert dump(watched, process) == by_probe
    assert by_probe[1] == [("step", 7)] and len(by_probe[0]) == 2
    assert process.main.place_since == still_since


def test_py_spy_serves_a_rank_that_holds_the_gil(watched):
    rank, process = start_probed(watched)
    print(file=rank.stdin, flush=True)
    rank.stdout.readline()
    ((_, _, stack), _), _ = dump(watched, process)
    assert "PyDLL" in stack[0].source[-1][1]


@pytest.mark.parametrize("lacks", ["ptrace", "py-spy"])
def test_the_stacks_of_a_probe_alone_allow_no_kill(tmp_path, monkeypatch, caplog, lacks):
    with WatchedNode(tmp_path, allow_kill=True) as watched:
        rank, _ = start_probed(watched)
        watched.until(lambda: watched.still_s(rank) > 2.5)
        if lacks == "ptrace":
            monkeypatch.setattr(procfs, "may_trace", lambda pid: False)
        else:
            monkeypatch.setattr(pyspy, "executable", lambda: None)
        job = watched.job(rank)
        job.kill_guard.request(job.living, 2, time.monotonic())
        watched.until(lambda: watched.node.review_kill_requests() or "not ending" in caplog.text)
        assert rank.poll() is None and "cannot be read from outside" in caplog.text


def test_a_script_in_a_folder_named_torch_is_not_taken_for_autograd():
    def thread(name, *files):
        return RecordedThread(name, [tuple(Place(file, 1, "f") for file in files)])

    module = "/env/site-packages/torch/nn/modules/module.py"
    main = thread("MainThread", module, "/home/me/examples/torch/train.py")
    others = [thread("", module), thread("tqdm", "/usr/lib/python3.11/threading.py")]
    assert training_thread([*others, main], lambda _: Wait.NONE) is main
