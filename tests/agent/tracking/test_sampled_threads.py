"""Which thread of a real rank the agent has its probe sample."""

import time

import pytest

from hangwatch_agent.tracking.jobs import sampled_threads
from hangwatch_agent.tracking.jobs.sampled_threads import sampled_thread
from support.nodes import rank_environment
from support.probes import TORCH_TABLES, probed

PARTS = """
import select, threading
from time import sleep as pause
def define(source, file): exec(compile(source, "/env/site-packages/" + file, "exec"), globals())
define("def forward(): time.sleep(0.02)", "torch/nn/modules/module.py")
define("def gather(): time.sleep(99)", "torch/distributed/distributed_c10d.py")
define("def main_loop(): time.sleep(99)", "ray/_private/worker.py")
def score():
    for _ in range(4): select.select([], [], [], 0.002); prepare()
def prepare(): pause(0.002)
def rest():
    time.sleep(0.05)
def train(step):
    while True:
        group.sequence += 1
        step()
def feed():
    while True: score()
def beside(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True)
    thread.start()
    return thread
print("ready")
"""


def start_job(watched, *programs):
    port = rank_environment()["MASTER_PORT"]
    environments = [rank_environment(at, len(programs), port) for at in range(len(programs))]
    ranks = [
        watched.start(TORCH_TABLES + PARTS + program, env=probed(**environment))
        for program, environment in zip(programs, environments, strict=True)
    ]
    watched.until(lambda: all(map(watched.tracker, ranks)))
    return list(map(watched.tracker, ranks))


def is_on_trainer(rank):
    thread = sampled_thread(rank)
    return thread is not None and thread.name == "train"


@pytest.mark.parametrize(
    "program",
    [
        "beside(train, forward); feed()",
        "beside(train, score).join()",
        "beside(train, score); main_loop()",
    ],
    ids=["beside a busy main thread", "never in torch", "in a worker of Ray"],
)
def test_a_second_thread_that_trains_is_sampled(watched, program):
    (rank,) = start_job(watched, program)
    watched.until(lambda: is_on_trainer(rank))


def test_a_thread_that_is_only_seen_asleep_is_sampled_if_its_namesake_trains(watched):
    ranks = start_job(watched, *(f"beside(train, {step}).join()" for step in ("forward", "rest")))
    watched.until(lambda: all(map(is_on_trainer, ranks)))


def test_an_idle_main_thread_that_was_left_does_not_count_for_its_namesake(watched):
    (rank,) = start_job(watched, "beside(train, score).join()")
    watched.until(lambda: is_on_trainer(rank), 60)
    evidence = sampled_threads._Evidence(rank, time.monotonic())
    assert evidence.pick_anew(frozenset(["MainThread"])).name == "train"


def test_a_thread_that_takes_over_from_a_steady_main_thread_is_found(watched, monkeypatch):
    monkeypatch.setattr(sampled_threads, "_TRAINED_LATELY_S", 2.0)
    monkeypatch.setattr(sampled_threads, "_MOST_MISSED", 10)
    program = """
def warm_up():
    while not select.select([sys.stdin], [], [], 0)[0]: group.sequence += 1; forward()
warm_up()
beside(train, score).join()
"""
    child = watched.start(TORCH_TABLES + PARTS + program, env=probed(**rank_environment()))
    rank = watched.until(lambda: watched.tracker(child))
    watched.until(lambda: rank.progress.counted_at and not rank.baseline.wants_samples)
    print(file=child.stdin, flush=True)
    watched.until(lambda: is_on_trainer(rank), 60)


@pytest.mark.parametrize(
    "programs",
    [
        ["beside(gather); train(score)"],
        ["beside(feed); train(forward)", "beside(feed); train(rest)"],
    ],
    ids=["beside a saver", "starved, where its peer's main thread trains"],
)
def test_a_main_thread_that_trains_stays_the_sampled_one(watched, programs):
    ranks = start_job(watched, *programs)
    facts = ranks[-1].probe.link.facts
    watched.until(lambda: facts.sampled_thread or (facts.counts and facts.counts.changes > 40))
    assert facts.sampled_thread == 0


def test_the_kernel_is_asked_about_the_sampled_thread(watched):
    (rank,) = start_job(watched, "beside(train, forward).join()")
    (job,) = watched.node.jobs
    watched.until(lambda: is_on_trainer(rank) and rank.timing.time_use(time.monotonic()))
    job.series.request([rank], [0], 1, time.monotonic(), with_kernel=[0])
    (answer,) = watched.until(lambda: [s for job in watched.heartbeat.timings for s in job.samples])
    assert answer.kernel[0].system_call == "sleep"
