"""Jobs in which every rank waits, and the near misses that must stay quiet."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hangwatch_coordinator.model.evidence import Xid
from hangwatch_coordinator.model.network import NetworkView, Route
from hangwatch_coordinator.model.records import Call, CallHistory, Group, Record
from support.evidence import (
    BACKWARD,
    BARRIER,
    GUARDED,
    ITEM,
    LOADER,
    NOW,
    PLAIN,
    SLEEP,
    alarm,
    collective,
    exited,
    gpu,
    job,
    judge,
    library,
    own,
    rank,
    stack,
    words,
)


def waiters(count=2, where=BACKWARD, still_s=10, **fields):
    return [rank(where, still_s, **fields) for _ in range(count)]


def test_the_odd_rank_is_blamed_at_its_line():
    diagnosis = judge(job(*waiters(), rank(GUARDED)))
    assert (diagnosis.state, diagnosis.fault.confidence) == ("deadlocked", "certain")
    assert [(c.rank.rank, c.frame.line) for c in diagnosis.fault.culprits] == [(2, 24)]


def test_a_dtensor_gather_waits_inside_an_operator_call():
    where = stack(
        library("torch/_ops.py", "__call__"),
        library("torch/distributed/_functional_collectives.py", "wait_tensor"),
        own(24, "full = weight.full_tensor()", "if rank == 0:"),
    )
    evidence = job(rank(where, main={"system_call": "futex"}), *waiters())
    assert alarm(evidence) == ("deadlock", "divergent_call", [0])


def test_a_deadlock_needs_a_few_seconds_of_confirmation():
    assert alarm(job(*waiters(), rank(GUARDED, 3))) is None
    assert alarm(job(*waiters(), rank(GUARDED, 5))) == ("deadlock", "divergent_call", [2])


def test_history_outweighs_group_size():
    usual = rank(BARRIER, healthy_samples=20, visits=9)
    assert alarm(job(usual, *waiters(3, GUARDED, healthy_samples=20)))[2] == [1, 2, 3]


def test_ranks_at_several_steps_are_not_said_to_be_at_their_commonest():
    evidence = job(*(rank(BACKWARD, 40, step=n) for n in (30, 32, 32)), rank(GUARDED, 40, step=35))
    assert "Rank 3 is on step 35, and ranks 0-2 on steps 30 to 32." in words(evidence).observed


def test_a_rank_that_is_steps_ahead_is_blamed_in_the_same_call():
    evidence = job(*waiters(2, BARRIER, 40, step=7), rank(BARRIER, 40, step=19))
    assert alarm(evidence) == ("deadlock", "divergent_call", [2])


def test_two_sides_that_look_alike_are_both_shown():
    evidence = job(rank(BARRIER), rank(collective("all_reduce", 22)))
    assert alarm(evidence)[2] == [0, 1]
    assert judge(evidence).fault.confidence == "undecided"


@pytest.mark.parametrize("code", [0, None])
def test_a_rank_that_left_is_the_cause(code):
    assert alarm(job(*waiters(), exited(code, 9))) == ("deadlock", "rank_exited", [2])


def test_flight_recorder_shows_a_mismatch_on_one_line():
    def calling(elements):
        history = CallHistory((Call(0, "all_reduce", elements, "float"),), (0,), (21,))
        return rank(BARRIER, record=Record((Group("0", (0, 3, 1)),), history, [0]))

    evidence = job(calling(1024), calling(8), calling(1024))
    assert alarm(evidence) == ("deadlock", "mismatched_call", [1])
    assert words(evidence).observed == [
        "Flight Recorder, collective 21 on group 0: rank 1 called all_reduce of 8 floats; "
        "ranks 0,2 called all_reduce of 1024 floats."
    ]


def test_ranks_in_one_call_are_a_stall_with_no_culprit():
    assert alarm(job(*waiters(3, still_s=29))) is None
    assert alarm(job(*waiters(3, still_s=31))) == ("stall", "communication", [])


@pytest.mark.parametrize(
    "fields",
    [
        {"process": {"traffic_at": NOW}},
        {"on": "computing"},
        {"on": "spinning", "fabric_at": NOW},
        {"main": {"ran_at": NOW}},
        {"process": {"native_busy_at": NOW}},
    ],
    ids=["TCP traffic", "GPU computes", "InfiniBand traffic", "wakes up", "gloo reduces"],
)
def test_a_slow_collective_is_no_hang(fields):
    assert alarm(job(*waiters(still_s=100), rank(GUARDED, 100, **fields))) is None


def test_a_logger_threads_traffic_hides_no_gloo_deadlock():
    chatty = {"collective_at": NOW - 10, "process": {"traffic_at": NOW}}
    assert alarm(job(*waiters(**chatty), rank(GUARDED))) == ("deadlock", "divergent_call", [2])


def test_set_up_is_at_most_a_stall():
    def setting_up(still_s):
        return job(*waiters(still_s=still_s), rank(collective("new_group", 12), still_s))

    assert alarm(setting_up(20)) is None
    assert alarm(setting_up(40))[0] == "stall"


def test_a_slow_communicator_set_up_burns_cpu_on_an_idle_gpu():
    first_call = rank(GUARDED, 20, on="idle", main={"busy": True})
    assert alarm(job(*waiters(2, ITEM, 20, on="spinning"), first_call)) is None


def test_a_link_that_retransmits_is_no_deadlock_unless_the_ranks_have_parted():
    def with_sender(where):
        view = NetworkView(routes=(Route("10.0.0.1", "10.0.0.2", NOW - 40, NOW - 14),))
        return job(*waiters(still_s=40), rank(where, 40), network=view)

    assert alarm(with_sender(BARRIER)) == ("stall", "communication", [])
    assert alarm(with_sender(GUARDED)) == ("deadlock", "divergent_call", [2])


def test_a_condition_that_one_side_is_under_outweighs_group_size():
    evidence = job(rank(BARRIER), *waiters(3, GUARDED))
    assert (alarm(evidence)[2], judge(evidence).fault.confidence) == ([1, 2, 3], "likely")


def test_group_size_alone_is_never_certain():
    finding = judge(job(rank(collective("all_reduce", 22)), *waiters(7, BARRIER))).fault
    assert (finding.blamed, finding.confidence) == ([0], "likely")


def test_one_of_two_ranks_inside_a_condition_may_be_the_innocent_one():
    evidence = job(rank(GUARDED, healthy_samples=9), rank(BARRIER, healthy_samples=9, visits=4))
    assert judge(evidence).fault.confidence == "likely"


def test_a_rank_that_skips_a_sharded_submodule_is_blamed_and_not_its_peers():
    gathering = stack(
        library("torch/distributed/distributed_c10d.py", "all_gather_into_tensor"),
        library("torch/distributed/fsdp/_fully_shard/_fsdp_state.py", "_pre_forward"),
        own(15, "x = self.vision(image)", "if image is not None:"),
    )
    finding = judge(job(*waiters(3, gathering, healthy_samples=9), rank(BACKWARD))).fault
    assert (finding.blamed, finding.confidence) == ([3], "likely")


def test_a_whole_subgroup_in_one_call_on_gpus_may_only_be_slow():
    in_pair = stack(GUARDED.frames[0], own(21, "dist.all_reduce(x, group=pair)"))
    assert (
        alarm(job(*waiters(2, in_pair, 25, on="spinning"), *waiters(2, BARRIER, 25, on="idle")))
        is None
    )


def test_a_root_and_its_receivers_in_one_broadcast_have_not_parted():
    root = collective("broadcast", 41, "if rank == 0:")
    rest = collective("broadcast", 42, "if rank == 0:", "else:")
    assert alarm(job(rank(root, 40), *waiters(2, rest, 40))) == ("stall", "communication", [])


def test_an_idle_gpu_in_a_collective_among_spinning_ones():
    evidence = job(*waiters(2, PLAIN, on="spinning"), rank(GUARDED, on="idle"))
    assert alarm(evidence) == ("deadlock", "divergent_call", [2])


def test_when_every_gpu_spins_different_lines_prove_nothing():
    def spinning(still_s, visits):
        history = {"on": "spinning", "healthy_samples": 30}
        others = waiters(2, ITEM, still_s, visits=12, **history)
        return job(*others, rank(PLAIN, still_s, visits=visits, **history))

    assert alarm(spinning(20, visits=0)) is None
    assert alarm(spinning(40, visits=5)) == ("stall", "communication", [])
    assert alarm(spinning(40, visits=0)) == ("deadlock", "divergent_call", [2])
    assert judge(spinning(40, visits=0)).fault.confidence == "likely"


def test_a_gpu_without_readings_leaves_its_rank_unknown_and_still_dumped():
    assert alarm(job(*waiters(), rank(GUARDED, on="no_reading"))) is None
    late = job(*waiters(still_s=40), rank(GUARDED, 40, on="no_reading"))
    assert alarm(late) == ("stall", "unknown", [2])


def test_a_lost_gpu_quotes_its_xid():
    lost = rank(ITEM, 40, gpus=(gpu("lost", 40, xids=(Xid(79, NOW - 40),)),))
    evidence = job(*waiters(2, ITEM, 40, on="spinning"), lost)
    assert alarm(evidence) == ("stall", "gpu", [2])
    assert "Xid 79 (fell off the bus)" in words(evidence).observed[0]


def test_a_deadlock_needs_every_rank_exactly_once():
    assert alarm(job(*waiters(), rank(GUARDED), world_size=4)) is None
    doubled = job(*waiters(), rank(GUARDED))
    doubled.has_duplicates = True
    assert alarm(doubled) is None


any_rank = st.builds(
    rank,
    st.sampled_from([BACKWARD, BACKWARD, BARRIER, BARRIER, GUARDED, ITEM, SLEEP, LOADER]),
    st.sampled_from([3, 10, 40, 600]),
    step=st.sampled_from([None, 7, 7, 8, 30]),
    on=st.sampled_from([None, None, "idle", "spinning"]),
    healthy_samples=st.sampled_from([0, 20]),
    visits=st.sampled_from([0, 5]),
)
some_ranks = st.lists(any_rank, min_size=2, max_size=6)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@seeded
@given(some_ranks, st.randoms())
def test_renumbering_the_ranks_does_not_change_the_verdict(ranks, random):
    def verdict(order):
        evidence = job(*(copy.copy(ranks[number]) for number in order))
        random.shuffle(evidence.ranks)
        found = judge(evidence).fault
        blamed = found and {order[culprit.rank.rank] for culprit in found.culprits}
        return found and (found.kind, found.cause, found.confidence, found.is_due, blamed)

    numbers = list(range(len(ranks)))
    assert verdict(numbers) == verdict(random.sample(numbers, len(numbers)))


@seeded
@given(
    some_ranks,
    st.sampled_from(
        [
            lambda: rank(PLAIN, 600, main={"busy": True}),
            lambda: rank(ITEM, 600, on="computing"),
            lambda: rank(SLEEP, 600, main={"io_at": NOW}),
            lambda: rank(GUARDED, 600, silent=True),
            lambda: rank(GUARDED, 600, on="no_reading"),
            lambda: rank(None, 600, process={"stack_error": "ptrace denied"}),
        ]
    ),
)
def test_a_job_with_a_working_or_unknown_rank_is_never_deadlocked(ranks, make_exception):
    diagnosis = judge(job(*ranks, make_exception()))
    assert diagnosis.assessments[-1].activity in ("working", "unknown")
    assert diagnosis.state != "deadlocked"
    assert diagnosis.fault is None or diagnosis.fault.kind == "stall"
