"""Ray's actors and the workers of servers, on built evidence. tests/replay has real ones."""

import signal

import pytest

from hangwatch_coordinator.model.records import CallCounts
from hangwatch_coordinator.model.stacks import Stack
from support.evidence import (
    NOW,
    alarm,
    child,
    exited,
    installed,
    job,
    judge,
    library,
    own,
    rank,
    thread,
    words,
)

DAYS = 3 * 86400


def frames(*places):
    return Stack(
        installed(*place.split(":")) if isinstance(place, str) else place for place in places
    )


C10D = "torch/distributed/distributed_c10d.py"
RAY = ("ray/_private/worker.py:main_loop", "ray/_private/workers/default_worker.py:<module>")
TASK = "ray/_private/function_manager.py:actor_method_executor"
IDLE_ACTOR = frames(*RAY)
REDUCING = frames(f"{C10D}:all_reduce", own(20, "dist.all_reduce(x)"), TASK, *RAY)
COMPUTING = frames(own(30, "scores = evaluate(model)"), TASK, *RAY)
GETTING = frames("ray/_private/worker.py:get", own(40, "ray.get(rollouts)"), TASK, *RAY)
SLEEPING = frames(own(50, "time.sleep(delay)"), TASK, *RAY)

BOOT = library("multiprocessing/process.py", "_bootstrap")
DEQUEUE = "vllm/distributed/device_communicators/shm_broadcast.py:dequeue"
EXECUTOR, CORE = "vllm/v1/executor/multiproc_executor.py", "vllm/v1/engine/core.py"
IDLE_WORKER = frames(DEQUEUE, f"{EXECUTOR}:worker_busy_loop", BOOT)
ENGINE_LOOP = (f"{CORE}:run_busy_loop", BOOT)
IDLE_ENGINE = frames(library("queue.py", "get"), f"{CORE}:_process_input_queue", *ENGINE_LOOP)
ASKING_ENGINE = frames(DEQUEUE, f"{EXECUTOR}:get_response", f"{CORE}:step", *ENGINE_LOOP)
STARTING_ENGINE = frames("zmq/sugar/poll.py:poll", f"{CORE}:startup_handshake", BOOT)

SCHEDULER = "sglang/srt/managers/scheduler.py"
EVENT_LOOP = (f"{SCHEDULER}:event_loop_overlap", BOOT)
POLLING = frames(f"{SCHEDULER}:get_next_batch_to_run", *EVENT_LOOP)
ASLEEP = frames("zmq/sugar/poll.py:poll", f"{SCHEDULER}:maybe_sleep", *EVENT_LOOP)
RECEIVING = frames(f"{C10D}:broadcast", f"{SCHEDULER}:recv_requests", *EVENT_LOOP)
IN_BATCH = frames(f"{C10D}:all_reduce", f"{SCHEDULER}:run_batch", *EVENT_LOOP)

BUSY = {"busy": True}


def outcome(*ranks):
    evidence = job(*ranks)
    return judge(evidence).state, alarm(evidence)


def vllm(engine, still_s, *, spins=False, **fields):
    main = BUSY if spins else {}
    children = [child(engine, still_s, busy=spins and engine is ASKING_ENGINE)]
    first = rank(
        IDLE_WORKER, still_s, main=main, children=children, process={"parent_pid": 77}, **fields
    )
    return first, rank(IDLE_WORKER, still_s, main=main)


def counts_that_stopped(ago_s):
    return CallCounts(read_at=NOW, changed_at=NOW - ago_s)


def test_idle_actors_raise_nothing_for_days():
    assert outcome(rank(IDLE_ACTOR, DAYS), rank(IDLE_ACTOR, DAYS, on="idle")) == ("idle", None)


def test_an_idle_actors_background_thread_is_not_taken_for_its_work():
    beat = thread(frames(own(9, "time.sleep(600)", function="beat")), 500, id=2)
    actors = [rank(IDLE_ACTOR, DAYS, threads=[beat], collective_at=NOW - 100) for _ in range(2)]
    assert outcome(*actors) == ("idle", None)


def test_actors_whose_tasks_fall_between_the_dumps_are_running():
    actors = [rank(IDLE_ACTOR, DAYS, collective_at=NOW) for _ in range(2)]
    assert outcome(*actors) == ("running", None)


def test_one_actor_may_work_for_long_while_the_others_are_idle():
    assert outcome(rank(COMPUTING, 3000, main=BUSY), rank(IDLE_ACTOR, 3000)) == ("running", None)


def test_tasks_without_collectives_are_no_endless_loop():
    def actors(same_stack_s):
        return [
            rank(COMPUTING, same_stack_s, main=BUSY, call_counts=counts_that_stopped(DAYS))
            for _ in range(2)
        ]

    assert outcome(*actors(5)) == ("running", None)
    assert outcome(*actors(500)) == ("stalled", ("stall", "busy", [0, 1]))


def test_an_idle_actor_is_blamed_when_others_have_long_waited_for_it():
    assert outcome(rank(REDUCING, 10), rank(IDLE_ACTOR, DAYS)) == ("waiting", None)
    evidence = job(rank(REDUCING, 40), rank(IDLE_ACTOR, DAYS))
    assert alarm(evidence) == ("stall", "no_task", [1])
    assert judge(evidence).fault.confidence == "likely"
    assert words(evidence).summary.endswith("is idle, with no task. Rank 0 waits for it.")


def test_a_blocked_actor_is_blamed_before_an_idle_one():
    ranks = rank(REDUCING, 40), rank(IDLE_ACTOR, 40), rank(SLEEPING, 40)
    assert outcome(*ranks) == ("stalled", ("stall", "sleep", [2]))


def test_a_wait_for_another_actors_result_is_given_as_long_as_work():
    assert outcome(rank(GETTING, 100), rank(REDUCING, 100)) == ("waiting", None)
    assert outcome(rank(GETTING, 500), rank(REDUCING, 500)) == ("stalled", ("stall", "busy", [0]))


def test_a_stopped_actor_is_not_idle():
    ranks = rank(IDLE_ACTOR, 40, main={"state": "T"}), rank(IDLE_ACTOR, 40)
    assert outcome(*ranks) == ("stalled", ("stall", "stopped", [0]))


@pytest.mark.parametrize("spins", [False, True])
def test_vllms_engine_tells_idleness_from_a_lost_request(spins):
    assert outcome(*vllm(IDLE_ENGINE, DAYS, spins=spins)) == ("idle", None)
    assert outcome(*vllm(ASKING_ENGINE, 10, spins=spins)) == ("waiting", None)
    assert outcome(*vllm(ASKING_ENGINE, 40, spins=spins)) == ("stalled", ("stall", "engine", [0]))


def test_a_server_whose_gpu_computes_is_running_wherever_its_dumps_fell():
    assert outcome(*vllm(ASKING_ENGINE, 40, on="computing")) == ("running", None)


@pytest.mark.parametrize(("busy_ago_s", "state"), [(100, "idle"), (0, "running")])
def test_an_engines_old_stack_does_not_keep_an_idle_server_running(busy_ago_s, state):
    ranks = vllm(ASKING_ENGINE, 130)
    engine = ranks[0].children[0].main_thread
    engine.confirmed_at, engine.busy_at = NOW - 130, NOW - busy_ago_s
    assert outcome(*ranks) == (state, None)


def test_an_engine_may_take_long_to_start():
    assert outcome(*vllm(STARTING_ENGINE, 300)) == ("running", None)


def test_sglang_is_idle_whether_it_spins_or_sleeps():
    spinning = [rank(at, 1, main=BUSY, collective_at=NOW) for at in (POLLING, RECEIVING)]
    assert outcome(*spinning) == ("idle", None)
    assert outcome(rank(ASLEEP, DAYS), rank(RECEIVING, DAYS)) == ("idle", None)


def test_schedulers_that_are_stuck_in_their_loop_are_not_idle():
    assert outcome(rank(RECEIVING, 40), rank(RECEIVING, 40))[1] == ("stall", "communication", [])
    assert outcome(rank(RECEIVING, 10), rank(IN_BATCH, 10))[0] == "deadlocked"
    assert outcome(rank(POLLING, 40), rank(RECEIVING, 40))[0] == "stalled"
    assert outcome(rank(POLLING, 40, main=BUSY), rank(RECEIVING, 40))[0] == "waiting"


@pytest.mark.parametrize("code", [1, -signal.SIGKILL])
def test_workers_that_are_ended_together_have_finished(code):
    assert outcome(exited(code, 5, IDLE_ACTOR), exited(code, 5.5, IDLE_ACTOR)) == ("finished", None)


def test_a_worker_that_crashes_or_is_killed_alone_has_failed():
    killed = exited(-signal.SIGKILL, 9, POLLING)
    assert outcome(killed, rank(RECEIVING)) == ("failed", ("death", "signal", [0]))
    assert outcome(killed, exited(-signal.SIGKILL, 4, RECEIVING))[0] == "failed"
    assert outcome(exited(-signal.SIGSEGV, 5, POLLING), exited(1, 5, RECEIVING))[0] == "failed"
    assert (
        outcome(exited(-signal.SIGKILL, 5, POLLING, oom="certain"), exited(1, 5, RECEIVING))[0]
        == "failed"
    )


def test_an_engine_that_exits_with_an_error_has_failed():
    assert outcome(exited(1, 5, IDLE_ENGINE))[0] == "failed"
    assert outcome(exited(0, 5, IDLE_ENGINE)) == ("finished", None)


def forked(*functions):
    """The same functions in files of other names, as in a fork of a server or another release."""
    return frames(*(own(7, "", function=f) if ":" not in f else f for f in functions), BOOT)


@pytest.mark.parametrize("spins", [False, True])
@pytest.mark.parametrize("inner", [[], ["recv_requests"], ["maybe_sleep_on_idle"], ["on_idle"]])
def test_sglangs_first_rank_may_wait_for_requests_anywhere_outside_a_batch(inner, spins):
    first = rank(forked(*inner, "event_loop_normal"), DAYS, main=BUSY if spins else {})
    other = rank(forked(f"{C10D}:broadcast", "recv_requests", "event_loop_normal"), DAYS)
    assert outcome(first, other) == ("idle", None)


def test_schedulers_that_are_always_sampled_in_the_same_broadcast_are_idle_while_it_returns():
    ranks = [rank(RECEIVING, 600, main=BUSY, collective_at=NOW) for _ in range(2)]
    assert outcome(*ranks) == ("idle", None)


def test_schedulers_whose_first_rank_is_on_another_node_may_wait_for_it():
    evidence = job(*(rank(RECEIVING, DAYS) for _ in range(4)))
    del evidence.ranks[:2]
    assert (judge(evidence).state, alarm(evidence)) == ("idle", None)


def test_a_sleeping_scheduler_excuses_only_a_wait_for_its_requests():
    reducing = frames(f"{C10D}:all_reduce", f"{SCHEDULER}:forward", *EVENT_LOOP)
    assert outcome(rank(ASLEEP, 40), rank(reducing, 40))[1] == ("stall", "no_task", [0])
    assert outcome(rank(RECEIVING, 40), rank(ASLEEP, 40))[1] == ("stall", "no_task", [1])


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (["_process_input_queue"], ("idle", None)),
        (["get_response"], ("stalled", ("stall", "engine", [0]))),
        (
            ["get_response", "_handle_client_request", "_process_input_queue"],
            ("stalled", ("stall", "engine", [0])),
        ),
    ],
)
def test_vllm_is_known_by_its_functions_wherever_they_lie(engine, expected):
    worker, children = forked("dequeue", "worker_busy_loop"), [child(forked(*engine), 40)]
    first = rank(worker, 40, children=children, process={"parent_pid": 77})
    assert outcome(first, rank(worker, 40)) == expected


@pytest.mark.parametrize("function", ["_process_input_queue", "get_response", "recv_requests"])
def test_a_training_job_is_not_idle_in_a_function_named_like_a_servers(function):
    ranks = [rank(frames(own(7, "time.sleep(9)", function=function), BOOT), 40) for _ in range(2)]
    assert outcome(*ranks) == ("stalled", ("stall", "sleep", [0, 1]))
