"""Who waits for whom, in recordings of real jobs."""

from hangwatch.recordings.format import load
from hangwatch_coordinator.tracking.policy import Policy
from support.paths import TESTS
from support.replay import replay


def waits_in(name, tmp_path):
    """Between ranks, each with whether it is recorded."""
    published, _ = replay(load(TESTS / "replay" / "recordings" / f"{name}.xz"), Policy(), tmp_path)
    groups, waits = (published[-1].document[field] for field in ("groups", "waits"))
    return {
        (waiter, other): wait["is_recorded"]
        for wait in waits
        for waiter in groups[wait["group"]]["ranks"]
        for other in groups[wait["for_group"]]["ranks"]
    }


def test_in_a_mismatch_the_sides_wait_for_each_other(tmp_path):
    expected = dict.fromkeys([(0, 1), (2, 1), (1, 0), (1, 2)], True)
    assert waits_in("nccl/torch-2.14/nccl_skipped_collective", tmp_path) == expected


def test_a_rank_does_not_wait_for_one_that_made_the_same_call(tmp_path):
    waits = waits_in("origin_lightning_epoch_log", tmp_path)
    assert {other for waiter, other in waits if waiter == 0} == {1}


def test_a_wait_in_recv_leads_to_its_peer(tmp_path):
    assert waits_in("deadlock_pipeline_recv", tmp_path) == {(1, 0): False, (2, 1): False}
