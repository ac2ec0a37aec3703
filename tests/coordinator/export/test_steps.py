"""The step and the phase that `status` shows."""

import pytest

from hangwatch_coordinator.export.status import rank_documents
from hangwatch_coordinator.export.steps import step_name
from hangwatch_coordinator.model.evidence import LoopCounter
from hangwatch_coordinator.model.records import CallCounts
from hangwatch_proto.counter_names import TRAINER
from support.evidence import BACKWARD, BARRIER, NOW, installed, job, judge, own, rank, stack


def shown(field, *ranks):
    diagnosis = judge(job(*ranks))
    return [each[field] for each in rank_documents(diagnosis, diagnosis.assessments, NOW)]


def sampled(step, ago_s, called_ago_s=0):
    calls = CallCounts(NOW, NOW - called_ago_s, 0.0, 0)
    return rank(BACKWARD, ago_s, step=step, main={"confirmed_at": NOW - ago_s}, call_counts=calls)


def under_trainer(global_step, index, read_ago_s):
    counters = (
        LoopCounter("_run_epoch", "step", index, NOW, True, True),
        LoopCounter(TRAINER, "global_step", global_step),
    )
    calls = CallCounts(NOW - read_ago_s, NOW - read_ago_s, 0.0, 0)
    return rank(BACKWARD, 0, process={"counters": counters}, call_counts=calls)


def test_a_trainers_step_comes_before_the_index_in_the_epoch():
    ranks = under_trainer(210, 39, 0.1), under_trainer(198, 2, 0.8)
    assert shown("step", *ranks) == [210, 210]
    assert step_name(judge(job(*ranks)).step_key) == "the trainer's global_step"


def test_ranks_in_lockstep_show_the_newest_sample_and_its_age():
    ranks = sampled(39, ago_s=30), sampled(2, ago_s=4)
    assert (shown("step", *ranks), shown("step_age_s", *ranks)) == ([2, 2], [4, 4])


def test_a_rank_that_stands_still_keeps_its_own_step_and_lends_it_to_none():
    assert shown("step", sampled(7, 0, called_ago_s=20), sampled(9, 3)) == [7, 9]
    assert shown("step", sampled(7, 3, called_ago_s=20), sampled(9, 0)) == [7, 9]


def test_an_index_within_the_epoch_is_called_that():
    assert step_name(("_run_epoch", "step")) == "`step` in _run_epoch(), within the epoch"
    assert step_name(("advance", "batch_idx")) == "`batch_idx` in advance(), within the epoch"
    assert step_name(("train", "step")) == "`step` in train()"


def called(*functions):
    return stack(*(own(5, "work()", function=name) for name in functions))


HF_LOOP = installed("transformers/trainer.py", "_inner_training_loop")
FIT_LOOP = installed("lightning/pytorch/loops/fit_loop.py", "advance")


@pytest.mark.parametrize(
    ("where", "phase"),
    [
        (stack(HF_LOOP), "train"),
        (stack(installed("transformers/trainer.py", "evaluation_loop"), HF_LOOP), "evaluate"),
        (stack(installed("transformers/trainer.py", "_save_checkpoint"), HF_LOOP), "save"),
        (
            stack(installed("lightning/pytorch/loops/evaluation_loop.py", "run"), FIT_LOOP),
            "evaluate",
        ),
        (stack(installed("torch/serialization.py", "save"), own(5, "", function="main")), "save"),
        (stack(installed("torch/utils/checkpoint.py", "checkpoint"), FIT_LOOP), "train"),
        (stack(installed("torch/autograd/function.py", "save_for_backward"), HF_LOOP), "train"),
        (called("forward", "evaluate", "train"), "evaluate"),
        (called("save_checkpoint", "validate", "train"), "save"),
        (called("validate_arguments", "main"), None),
        (called("train_one_epoch", "test_training"), "train"),
    ],
)
def test_the_phase_comes_from_the_stack(where, phase):
    assert shown("phase", rank(where, 0)) == [phase]


def test_an_old_stack_gives_no_phase():
    assert shown("phase", rank(BARRIER, 60, main={"confirmed_at": NOW - 60})) == [None]


def test_the_epoch_is_the_last_choice_among_plain_indexes():
    counters = tuple(
        LoopCounter("main", name, value, NOW, True, True)
        for name, value in [("epoch", 9), ("i", 3)]
    )
    ranks = [rank(BACKWARD, 0, process={"counters": counters}) for _ in range(2)]
    assert judge(job(*ranks)).step_key == ("main", "i")
