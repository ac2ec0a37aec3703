"""What NCCL and GPUs add: run-ahead, misleading readings, and traffic that is not the job's.

The evidence follows a model of NCCL and NVML, and was not recorded on hardware.
"""

from dataclasses import replace

import pytest

from hangwatch_coordinator.catalog.xids import meaning_of_xid
from hangwatch_coordinator.model.evidence import LoopCounter, Xid
from hangwatch_coordinator.model.records import CallCounts
from support.evidence import (
    BACKWARD,
    BARRIER,
    ITEM,
    LOADER,
    NOW,
    SLEEP,
    alarm,
    child,
    collective,
    exited,
    gpu,
    job,
    judge,
    library,
    own,
    rank,
    stack,
    thread,
    words,
    worker_stack,
)
from support.programs_of_calls import Op, groups_of, loop, record_of, stuck_job


def spinning(still_s=40, count=2, **fields):
    return [rank(ITEM, still_s, on="spinning", **fields) for _ in range(count)]


@pytest.mark.parametrize("code", [46, 140, *range(144, 151)])
def test_a_newer_xid_is_named_and_blames_its_gpu_only_if_it_is_always_fatal(code):
    logged = rank(ITEM, 40, gpus=(gpu("spinning", 40, xids=(Xid(code, NOW - 40),)),))
    assert meaning_of_xid(code)
    assert alarm(job(*spinning(), logged))[2] == ([2] if code in (46, 140) else [])


@pytest.mark.parametrize(("size", "allowed_s"), [(8, 30), (32, 30), (128, 60), (512, 120)])
@pytest.mark.parametrize(
    ("where", "fields"),
    [(collective("new_group", 12), {}), (BARRIER, {"on": "idle", "main": {"busy": True}})],
    ids=["group", "communicator"],
)
def test_a_larger_job_gets_longer_to_set_up(size, allowed_s, where, fields):
    def after(still_s):
        return alarm(job(*(rank(where, still_s, **fields) for _ in range(size))))

    assert after(allowed_s - 1) is None
    assert after(allowed_s + 1) == ("stall", "communication", [])


def test_a_blocked_rank_gets_no_extra_time_from_its_peers_set_up():
    joining = [rank(collective("new_group", 12), 31) for _ in range(127)]
    assert alarm(job(*joining, rank(LOADER, 31))) == ("stall", "dataloader", [127])


def asleep_on(activity, where, **fields):
    """With an irecv posted, so that NCCL's proxy thread burns CPU."""
    proxy = {"busy_at": NOW, "native_busy_at": NOW}
    counts = CallCounts(NOW, NOW - 40, unfinished=1)
    return rank(
        where, 40, on=activity, main={"busy": False}, process=proxy, call_counts=counts, **fields
    )


@pytest.mark.parametrize("activity", ["spinning", "no_reading"])
@pytest.mark.parametrize(
    ("where", "cause"),
    [(LOADER, "dataloader"), (stack(library("socket.py", "readinto"), own(7, "fetch()")), "io")],
    ids=["loader", "socket"],
)
def test_a_posted_call_does_not_turn_a_blocked_rank_into_a_waiter(activity, where, cause):
    assert alarm(job(*spinning(), asleep_on(activity, where))) == ("stall", cause, [2])


def test_a_rank_with_a_posted_call_works_while_its_loader_does():
    worker = child(worker_stack(own(5, "decode()")), 40, name="pt_data_worker", busy=True)
    assert alarm(job(*spinning(), asleep_on("spinning", LOADER, children=(worker,)))) is None


def test_a_loader_whose_pinning_waits_for_the_gpu_is_not_blamed():
    pinning = thread(
        stack(library("torch/utils/data/_utils/pin_memory.py", "pin_memory")), 40, id=2
    )
    victim = asleep_on("spinning", LOADER, threads=[pinning])
    assert judge(job(*spinning(), victim)).assessments[2].activity == "waiting"


def test_the_nodes_fabric_traffic_is_not_that_of_a_rank_whose_gpu_is_idle():
    ranks = [rank(BARRIER, 40, on="idle", fabric_at=NOW) for _ in range(2)]
    assert alarm(job(*ranks)) == ("stall", "communication", [])


def test_the_proxy_threads_cpu_time_is_no_progress_of_a_collective():
    ranks = [asleep_on(None, BARRIER) for _ in range(2)]
    assert alarm(job(*ranks)) == ("stall", "communication", [])


TWO = (0, 1)
MISLEADING = ["computing", "no_reading", "fabric", "nvlink"]


def reading_as(reading, evidence, still_s, numbers=TWO):
    for each in (evidence.ranks[number] for number in numbers):
        each.gpus = (gpu("spinning" if reading in ("fabric", "nvlink") else reading, still_s),)
        if reading == "fabric":
            each.fabric_at = NOW
        if reading == "nvlink":
            each.gpus[0].active_at = NOW
    return evidence


def mismatch(still_s):
    programs = [loop([Op(TWO, 11), Op(TWO, 12, "barrier", 0)], 30) for _ in TWO]
    del programs[1][40]
    return stuck_job(programs, still_s, run_ahead=3)


def cycle(still_s):
    programs = [[*loop([Op(TWO, 11)], 30), Op(TWO, 12 + n, group="ab"[n])] for n in TWO]
    return stuck_job(programs, still_s, run_ahead=3)


def matched(still_s):
    return stuck_job([loop([Op(TWO, 11)], 30)] * 2, still_s, frozen={(0, 20)}, run_ahead=3)


def without_records(evidence):
    for each in evidence.ranks:
        each.record = None
    return evidence


@pytest.mark.parametrize("reading", MISLEADING)
@pytest.mark.parametrize("fault", [mismatch, cycle])
@pytest.mark.parametrize("numbers", [TWO, (1,)], ids=["all", "one"])
def test_records_are_read_and_prove_a_deadlock_whatever_the_gpus_read(reading, fault, numbers):
    unrecorded = judge(without_records(reading_as(reading, fault(2), 2, numbers)))
    assert unrecorded.wanted_records == [0, 1]
    assert not (unrecorded.fault and unrecorded.fault.is_due)
    assert alarm(reading_as(reading, fault(3), 3, numbers)) == alarm(fault(3))
    assert words(reading_as(reading, fault(3), 3, numbers)).summary == words(fault(3)).summary


@pytest.mark.parametrize("reading", MISLEADING)
@pytest.mark.parametrize("numbers", [TWO, (0,)], ids=["all", "one"])
def test_a_long_kernel_or_a_slow_transfer_raises_nothing_until_it_is_busy(reading, numbers):
    assert alarm(reading_as(reading, matched(60), 60, numbers)) is None
    if reading != "computing" and len(numbers) == 1:
        assert alarm(reading_as(reading, matched(500), 500, numbers))[0] == "stall"


def test_a_link_may_flap_for_25_s():
    assert alarm(matched(25)) is None
    assert alarm(matched(35)) == ("stall", "communication", [])


def test_calls_queued_in_another_order_behind_a_long_kernel_raise_nothing():
    first, second = (Op(TWO, 11, group=name) for name in "ab")
    programs = [loop([first, second], 30) for _ in TWO]
    programs[1][40:42] = second, first
    assert alarm(reading_as("computing", stuck_job(programs, 60, run_ahead=3), 60)) is None


def test_native_work_still_counts_in_backward_and_bytes_beside_a_posted_call():
    assert alarm(job(*(asleep_on(None, BACKWARD) for _ in TWO))) is None
    on_gloo = [asleep_on(None, BARRIER, collective_at=NOW - 40) for _ in TWO]
    on_gloo[0].process.traffic_at = NOW
    assert alarm(job(*on_gloo)) is None


def test_no_record_is_read_while_another_thread_of_the_rank_gets_on():
    evidence = without_records(reading_as("computing", matched(6), 6))
    evidence.ranks[0].process.threads += (thread(ITEM, 0, id=2, busy=True),)
    assert judge(evidence).fault is None


def test_no_record_is_read_in_a_usual_pause():
    evidence = without_records(reading_as("computing", matched(6), 6))
    for each in evidence.ranks:
        each.call_counts.usual_pause_s = 5
    assert judge(evidence).fault is None


@pytest.mark.parametrize("reading", ["computing", "no_reading", "spinning"])
def test_graph_replays_that_move_no_count_are_progress_by_their_steps(reading):
    evidence = without_records(reading_as(reading, matched(100), 100))
    for each in evidence.ranks:
        each.process.counters = (LoopCounter("train", "step", 900, NOW, True, True),)
    assert judge(evidence).fault is None


def awaiting(member, reading):
    programs = [[Op(TWO, 11)] * 5, [Op(TWO, 11)] * 4]
    waiter = rank(ITEM, 40, on="spinning", call_counts=CallCounts(NOW, NOW - 40, unfinished=1))
    waiter.record = record_of(programs[0], 4, 5, groups_of(programs, 0), "nccl")
    member.record = record_of(programs[1], 4, 4, groups_of(programs, 1), "nccl")
    return reading_as(reading, job(waiter, member), 40, [0])


@pytest.mark.parametrize("reading", MISLEADING)
def test_a_collective_that_lacks_a_blocked_or_exited_member_makes_no_progress(reading):
    evidence = awaiting(rank(LOADER, 40, on="idle"), reading)
    assert alarm(evidence) == ("stall", "dataloader", [1])
    assert judge(evidence).fault.confidence == "certain"
    assert alarm(awaiting(exited(0, 40), reading)) == ("deadlock", "rank_exited", [1])


def test_a_member_that_polls_may_be_waiting_for_a_long_kernel():
    assert alarm(awaiting(rank(SLEEP, 40, on="idle"), "computing")) is None


def test_the_two_backends_of_one_group_number_their_calls_apart():
    programs = [[Op(TWO, 11), Op(TWO, 12, "barrier", 0, group="cpu")]] * 2
    evidence = stuck_job(programs, 20, frozen={(0, 0)}, run_ahead=3)
    for each in evidence.ranks:
        nccl = each.record.groups[0]
        each.record.groups = (nccl, replace(nccl, backend="gloo"))
    assert alarm(evidence) is None
    assert judge(evidence).fault.cause == "communication"


def test_unequal_sizes_are_soon_a_deadlock_only_if_a_skipped_call_explains_them():
    def layers():
        return loop([Op(TWO, 11, "all_gather", 64), Op(TWO, 12, "all_gather", 8)], 30)

    skipping, resized = [layers(), layers()], [layers(), layers()]
    del skipping[1][40]
    resized[1][40] = Op(TWO, 11, "all_gather", 8)
    assert alarm(stuck_job(skipping, 2, run_ahead=3))[::2] == ("deadlock", [1])
    assert alarm(stuck_job(resized, 2, run_ahead=3)) is None
    assert alarm(stuck_job(resized, 5, run_ahead=3))[::2] == ("deadlock", [1])
