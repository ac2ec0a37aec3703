"""The real diagnosis, on stacks that were taken of the real frameworks."""

import json
from pathlib import Path

import pytest

from hangwatch_coordinator.diagnosis.advice import Situation, advise
from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.evidence import Failure, Job, Process, Rank, Thread, Thresholds
from hangwatch_coordinator.stacks import Frame, Stack
from launchers.cases import CASES, WORLD_SIZE

STACKS = Path(__file__).parent / "data" / "stacks"
STUCK_AT, NOW = 1000.0, 1060.0

# What `likely` and `next` must say. {place} is the line that the job marks as its fault.
ADVICE = {
    "guarded_barrier": ("rank check", "Move the collective at {place} out of the rank check"),
    "ddp_uneven": ("it has more batches", "`model.join()`"),
    "ddp_forward": ("DDP wrapper broadcasts", "At {place}, call `model.module(...)`"),
    "new_group": ("`new_group` needs every rank", "{place} on every rank"),
    "fsdp_state_dict": ("FSDP's `state_dict` gathers", "keep only `torch.save`"),
    "fsdp2_forward": ("through FSDP gathers parameters", "Run {place} on every rank"),
    "distributed_checkpoint": ("`torch.distributed.checkpoint`", "`no_dist=True`"),
    "lightning_log": ("`self.log(..., sync_dist=True)`", "{place}, or log with `rank_zero_only"),
    "lightning_epoch_log": ("on no stack", "In `training_step` (with `on_epoch=True`)"),
    "lightning_validation_log": ("on no stack", "In `validation_step` and"),
    "lightning_uneven": ("it has more batches", "`limit_train_batches=N`"),
    "lightning_checkpoint": ("`trainer.save_checkpoint`", "{place} on every rank"),
    "fabric_save": ("`fabric.save`", "{place} on every rank"),
    "fabric_all_gather": ("Fabric's `all_gather`", "{place} on every rank"),
    "torchmetrics_compute": ("torchmetrics `compute()`", "`sync_on_compute=False`"),
    "accelerate_gather": ("`accelerator.gather`", "{place} on every rank"),
    "accelerate_wait": ("`wait_for_everyone` is a barrier", "Move {place} out of the condition"),
    "hf_trainer": ("`Trainer.evaluate`", "`control.should_evaluate = True`"),
    "deepspeed_checkpoint": ("DeepSpeed checkpoint", "{place} on every rank"),
    "lock_at_fork": ("held when the worker was forked", "`worker_init_fn`"),
    "build_lock": ("A build that was killed", "delete `lock`"),
    "filelock": ("Another rank holds the lock file", "`lslocks`"),
    "hidden_exception": ("An exception was raised", "skip {place} on errors"),
    "old_lightning_log": ("`self.log(..., sync_dist=True)`", "Make every rank reach {place}"),
    "old_lightning_epoch_log": ("on no stack", "In `training_step` (with `on_epoch=True`)"),
    "old_fairscale": ("`consolidate_state_dict`", "{place} on every rank"),
}


def groups_of(name):
    return json.loads((STACKS / f"{name}.json").read_text())["groups"]


def stack_of(reading):
    frames = []
    for file, line, function, *source in reading["frames"]:
        lines = (*map(tuple, source[1]), (line, source[0])) if source else ()
        frames.append(Frame(file, line, function.rpartition(".")[2], lines))
    return Stack(frames)


def process_of(reading, pid, parent_pid=0):
    still = {"ran_at": STUCK_AT, "frozen_since": STUCK_AT, "place_since": STUCK_AT}
    thread = Thread(
        pid, "MainThread", stack_of(reading), "S", reading["wchan"], confirmed_at=NOW, **still
    )
    return Process(pid, (thread,), parent_pid=parent_pid)


def rank_of(number, reading):
    pid = 100 + number
    workers = tuple(process_of(each, pid + 100, pid) for each in reading.get("workers", ()))
    return Rank(number, "node", process_of(reading, pid), NOW, children=workers)


def ranks_of(name):
    return [rank_of(number, group) for group in groups_of(name) for number in group["ranks"]]


def finding_of(ranks):
    job = Job("job", "train.py", len(ranks), sorted(ranks, key=lambda rank: rank.rank))
    return diagnose(job, Thresholds(), NOW).finding


def swapped(name):
    """The culprit's stack on two ranks, and that of the last of its peers on rank 2."""
    culprit, groups = CASES[name].culprit, groups_of(name)
    odd = next(group for group in groups if culprit in group["ranks"])
    usual = [group for group in groups if group is not odd][-1]
    return [rank_of(0, odd), rank_of(1, odd), rank_of(2, usual)]


@pytest.mark.parametrize("name", sorted(path.stem for path in STACKS.glob("*.json")))
def test_each_real_hang_gets_its_culprit_and_its_own_advice(name):
    case, ranks = CASES[name], ranks_of(name)
    assert len(ranks) == WORLD_SIZE
    finding = finding_of(ranks)

    assert finding.is_due
    # Setting up a group can take minutes, so waiting there is never called a deadlock.
    kind = "stall" if name == "new_group" else case.kind
    assert (finding.kind, finding.cause) == (kind, case.cause)
    [culprit] = finding.culprits
    assert culprit.rank.rank == case.culprit
    place = f"{case.script.name}:{case.line}"
    if case.line:
        assert culprit.frame.place == place
    else:
        assert culprit.frame.text == "trainer.fit(model)"
    likely, todo = ADVICE[name]
    assert likely in " ".join(finding.likely)
    assert todo.replace("{place}", place) in " ".join(finding.next)


def test_a_rank_that_ran_out_of_batches_is_told_so():
    finding = finding_of(swapped("ddp_uneven"))
    assert [culprit.rank.rank for culprit in finding.culprits] == [2]
    assert "it has fewer batches" in finding.likely[0]


def test_the_hook_is_named_when_most_ranks_logged_the_value():
    finding = finding_of(swapped("lightning_validation_log"))
    assert "In `validation_step`" in finding.next[0]


def test_a_known_exception_outranks_the_call_that_its_clean_up_makes():
    ranks = ranks_of("deepspeed_checkpoint")
    ranks[0].failure = Failure("ValueError: no labels", STUCK_AT, uncaught=False)
    assert finding_of(ranks).next[0].startswith("Fix the exception.")


def test_a_forward_pass_under_no_condition_may_be_an_extra_batch():
    stack = stack_of(groups_of("ddp_forward")[0])
    likely, _ = advise(Situation("divergent_call", stack, stack.user_frame))
    assert "it has more batches, or evaluates alone" in likely[0]


def test_no_side_is_taken_where_the_evidence_does_not_decide():
    stack = stack_of(groups_of("fabric_save")[0])
    likely, todo = advise(Situation("divergent_call", stack, stack.user_frame, is_decided=False))
    assert likely == []
    assert todo[0].startswith("Start where the stacks part")


def test_a_fork_is_not_blamed_for_a_lock_in_a_spawned_worker():
    worker = stack_of(groups_of("lock_at_fork")[1]["workers"][0])
    spawned = Stack(worker.own_frames)
    situation = Situation("dataloader", None, spawned.user_frame, wait="lock", end_stack=spawned)
    likely, todo = advise(situation)
    assert likely == []
    assert todo[0].startswith("Look at lock_at_fork.py:19")
