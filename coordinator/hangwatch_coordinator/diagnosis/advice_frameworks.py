"""Calls of the frameworks that are collectives without looking like it.

A framework that wraps another comes before it, so the advice names the call that the user wrote.
tests/data/stacks holds stacks of the real libraries.
"""

from functools import partial

from hangwatch_coordinator.diagnosis.advice_general import IN_STEP, Row

_row = partial(Row, "divergent_call")

_LIGHTNING = r"^(?:pytorch_lightning|lightning/pytorch)/"
_FABRIC = r"^(?:lightning_fabric|lightning/fabric)/fabric\.py:"
_LOGGED_VALUES = r"/logger_connector/result\.py:_get_cache$"
_THEN = r"[\s\S]*"
_EPOCH_END = r"/fit_loop\.py:on_advance_end$"
_DDP_FORWARD = r"^torch/nn/parallel/distributed\.py:(?:_pre_forward|_sync_buffers|forward)$"
_FSDP_FORWARD = r"^torch/distributed/fsdp/.*:_(?:root_)?pre_forward$"
_SAME_KEYS = (
    "look for `self.log(..., sync_dist=True)`, or a logged torchmetrics object, under a "
    "condition. Log the same keys in the same order on every rank."
)
_ALL_RANKS = "Call it at {place} on every rank"


def _deferred_sync(loop: str, when: str, hooks: str) -> list[Row]:
    """Either the ranks that logged the value or those that did not may be the ones blamed."""
    syncing, todo = _LOGGED_VALUES + _THEN + loop, f"In {hooks}, {_SAME_KEYS}"
    late = "The hook that logged it has returned, so the faulty line is on no stack."
    return [
        _row(
            call=syncing,
            likely=f"At the end of {when}, Lightning syncs a value that the other ranks did not "
            f"log. {late}",
            next=todo,
        ),
        _row(
            call=IN_STEP,
            others=syncing,
            likely=f"At the end of {when}, the other ranks sync a logged value. This rank did "
            f"not log it, or has more batches. {late}",
            next=f"{todo} Give all the same number of batches.",
        ),
    ]


_LIGHTNING_ROWS = [
    *_deferred_sync(
        r"/evaluation_loop\.py:" + _THEN + r"/trainer\.py:test$",
        "testing",
        "`test_step` and `on_test_epoch_end`",
    ),
    *_deferred_sync(
        r"/evaluation_loop\.py:", "validation", "`validation_step` and `on_validation_epoch_end`"
    ),
    *_deferred_sync(
        _EPOCH_END, "the epoch", "`training_step` (with `on_epoch=True`) and `on_train_epoch_end`"
    ),
    _row(
        call=_LIGHTNING + r"core/(?:module|lightning)\.py:log$",
        likely="`self.log(..., sync_dist=True)` is a collective, and the other ranks did not log "
        "this value.",
        next="Make every rank reach {place}, or log with `rank_zero_only=True` and no `sync_dist`.",
    ),
    _row(
        call=_LIGHTNING + r"trainer/trainer\.py:(?:callback|logged|progress_bar)_metrics$",
        likely="Reading the trainer's metrics syncs the logged values, and the other ranks do "
        "not read them here.",
        next="Read them at {place} on every rank, and keep only their use under the condition.",
    ),
    _row(
        call=_LIGHTNING + r"trainer/trainer\.py:save_checkpoint$",
        likely="`trainer.save_checkpoint` ends in a barrier, and the other ranks did not call it.",
        next=f"{_ALL_RANKS}: Lightning itself picks the ranks that write.",
    ),
    _row(
        call=f"(?:{IN_STEP}){_THEN}{_LIGHTNING}loops/",
        likely="It runs a step that the others do not: it has more batches, or they left the "
        "epoch early.",
        next="Give every rank the same number of batches. Lightning does not even out an "
        "`IterableDataset` or loaders of different lengths; `limit_train_batches=N` caps them.",
    ),
    _row(
        call=_FABRIC + r"(?:save|load)$",
        likely="`fabric.save` and `fabric.load` end in a barrier, and the other ranks did not "
        "call it.",
        next=f"{_ALL_RANKS}: Fabric itself picks the ranks that write.",
    ),
    _row(
        call=_FABRIC + r"(?:all_gather|all_reduce|broadcast)$",
        likely="Fabric's `all_gather`, `all_reduce` and `broadcast` need every rank, even if "
        "only one wants the result.",
        next=f"{_ALL_RANKS}, and keep only the use of its result under the condition.",
    ),
]

_HUGGING_FACE_ROWS = [
    _row(
        call=r"^transformers/trainer\.py:(?:evaluate|predict)$",
        likely="`Trainer.evaluate` and `predict` gather results from every process, and the "
        "others did not call it.",
        next=f"{_ALL_RANKS}. In a callback, set `control.should_evaluate = True` on all of them.",
    ),
    _row(
        call=r"^transformers/trainer\.py:save_model$|^accelerate/accelerator\.py:(?:save_state|get_state_dict)$",
        likely="Saving gathers sharded state from every process, and the others did not call it.",
        next=f"{_ALL_RANKS}: the library itself picks the processes that write.",
    ),
    _row(
        call=r"^accelerate/accelerator\.py:(?:gather|gather_for_metrics|reduce|pad_across_processes)$",
        likely="`accelerator.gather` and its relatives need every process, even if only the main "
        "one wants the result.",
        next=f"{_ALL_RANKS}, and keep only the use of its result under `is_main_process`.",
    ),
    _row(
        call=r"^accelerate/.*:wait_for_everyone$",
        guard=r".",
        likely="`wait_for_everyone` is a barrier, and the other processes did not call it.",
        next="Move {place} out of the condition, to just before or after that block.",
    ),
]

_SHARDING_ROWS = [
    _row(
        call=r"^deepspeed/runtime/engine\.py:(?:save_checkpoint|load_checkpoint|save_16bit_model)$",
        likely="Each rank saves and loads its own part of a DeepSpeed checkpoint, and the other "
        "ranks did not call it.",
        next=f"{_ALL_RANKS}, with the same tag.",
    ),
    _row(
        call=r"^torch/distributed/checkpoint/state_dict_(?:saver|loader)\.py:",
        likely="`torch.distributed.checkpoint` plans each save and load with every rank, and the "
        "others did not call it.",
        next=f"{_ALL_RANKS}, or pass `no_dist=True` for state that this rank holds whole.",
    ),
    _row(
        call=r"^torch/distributed/(?:fsdp/.*state_dict\w*|checkpoint/state_dict\.py:\w+)$",
        likely="FSDP's `state_dict` gathers the shards of every rank, and the others did not "
        "call it.",
        next="Take the state dict at {place} on every rank, and keep only `torch.save` under the "
        "rank check.",
    ),
    _row(
        call=r":consolidate_state_dict$",
        likely="`consolidate_state_dict` collects optimizer shards from every rank, and the "
        "others did not call it.",
        next=f"{_ALL_RANKS}, and keep only the saving under the rank check.",
    ),
    _row(
        call=_FSDP_FORWARD,
        guard=r".",
        likely="A forward pass through FSDP gathers parameters from every rank, even under "
        "`no_grad`.",
        next="Run {place} on every rank, the same number of times.",
    ),
    _row(
        call=_FSDP_FORWARD,
        likely="A forward pass through FSDP gathers parameters from every rank. This one runs an "
        "extra pass: it has more batches, or evaluates or generates alone.",
        next="Run {place} the same number of times on every rank.",
    ),
]

_TORCH_ROWS = [
    _row(
        call=r"^torchmetrics/metric\.py:_sync_dist$",
        likely="A torchmetrics `compute()` gathers the metric's state from every rank, and the "
        "others did not call it.",
        next=f"{_ALL_RANKS}, or create the metric with `sync_on_compute=False`.",
    ),
    _row(
        call=_DDP_FORWARD,
        guard=r".",
        likely="A forward pass through the DDP wrapper broadcasts the model's buffers, even "
        "under `no_grad`.",
        next="At {place}, call `model.module(...)` on this rank, or run the pass on every rank.",
    ),
    _row(
        call=_DDP_FORWARD,
        likely="A forward pass through the DDP wrapper is a collective. This rank runs an extra "
        "one: it has more batches, or evaluates alone.",
        next="Give every rank the same number of steps, and evaluate on one rank only through "
        "`model.module(...)`.",
    ),
    _row(
        call=r"^torch/distributed/distributed_c10d\.py:new_group$",
        likely="`new_group` needs every rank of the job, members or not, and the others did not "
        "call it.",
        next=f"{_ALL_RANKS}, with the same groups in the same order.",
    ),
]

FRAMEWORK_ROWS = [*_LIGHTNING_ROWS, *_HUGGING_FACE_ROWS, *_SHARDING_ROWS, *_TORCH_ROWS]
