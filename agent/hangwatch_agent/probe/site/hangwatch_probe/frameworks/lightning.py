"""Lightning's step, and the keys of `self.log` that it reduces across ranks."""

from __future__ import annotations

from ..support import fields, is_a

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..frames import Frame

_PACKAGES = ("/lightning/pytorch/", "/pytorch_lightning/")
_TRAINER_FILES = tuple(f"{package}trainer/trainer.py" for package in _PACKAGES)
_RESULT_FILES = tuple(
    f"{package}trainer/connectors/logger_connector/result.py" for package in _PACKAGES
)
_LOOPS = ("fit_loop", "epoch_loop", "val_loop", "validate_loop", "test_loop")
_MAX_WRAPPERS = 8
_STEP_COUNTS = (
    "automatic_optimization.optim_progress.optimizer.step",
    "manual_optimization.optim_step_progress",
    "batch_loop.optimizer_loop.optim_progress.optimizer.step",  # These two before 2.0.
    "batch_loop.manual_loop.optim_step_progress",
)
"""Where the epoch loop counts optimizer steps. A model uses one, and the others stay at 0."""

TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
LOOP_FUNCTION = "_run_stage"


def find_trainer(stack: list[Frame]) -> Any:
    """Return the trainer from the frame of `_run_stage`, which has no other local."""
    for frame in stack:
        code = frame.f_code
        if code.co_name == LOOP_FUNCTION and code.co_filename.endswith(_TRAINER_FILES):
            return frame.f_locals["self"]
    return None


def global_step(trainer: Any) -> Any:
    """Return what the trainer's property of that name computes, or None unless it is training."""
    state = _attribute(trainer, "state.fn._value_"), _attribute(trainer, "state.status._value_")
    loop = _attribute(trainer, "fit_loop.epoch_loop") or _attribute(trainer, "_fit_loop.epoch_loop")
    counts = [_attribute(loop, f"{path}.total.completed") for path in _STEP_COUNTS]
    known = [count for count in counts if type(count) is int]
    return max(known) if known and state == ("fit", "running") else None


def _attribute(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = fields(owner).get(name)
    return owner


def synced_values(stacks: list[list[Frame]]) -> list[dict[str, Any]]:
    frames = [frame for stack in stacks for frame in stack]
    runs = [
        frame.f_locals
        for frame in frames
        if frame.f_code.co_name == "_run" and frame.f_code.co_filename.endswith(_TRAINER_FILES)
    ]
    if not runs:
        return []
    trainer = runs[0]["self"]
    owners = [runs[0].get("model"), *fields(trainer).get("callbacks", ())]
    current = [
        frame.f_locals.get("self")
        for frame in frames
        if frame.f_code.co_name in ("update", "compute")
        and frame.f_code.co_filename.endswith(_RESULT_FILES)
    ]
    return [
        _describe(result, owners, is_current=any(result is other for other in current))
        for results in _collections(trainer)
        for result in list(dict.values(results))
        if _is_synced(fields(result))
    ]


def _collections(owner: Any) -> list[Any]:
    found = [fields(owner)["_results"]] if "_results" in fields(owner) else []
    for name in _LOOPS:
        loop = fields(owner).get(name, fields(owner).get(f"_{name}"))
        if loop is not None:
            found += _collections(loop)
    return found


def _is_synced(result: dict[str, Any]) -> bool:
    meta = fields(result.get("meta"))
    if not result.get("is_tensor", True):  # A Metric reduces itself when it is computed.
        return bool(meta.get("on_epoch") or fields(result.get("value")).get("dist_sync_on_step"))
    sync = fields(meta.get("_sync"))
    return bool(sync.get("_should") and not sync.get("rank_zero_only"))


def _describe(result: Any, owners: list[Any], *, is_current: bool) -> dict[str, Any]:
    meta = fields(fields(result)["meta"])
    hook = meta["fx"].partition(".")[0]  # Without the number of a dataloader.
    places = [_definition(owner, hook) for owner in owners]
    return {
        "library": "lightning",
        "key": meta["name"],
        "hook": hook,
        "definitions": [place for place in places if place],
        "is_current": is_current,
    }


def _definition(owner: Any, hook: str) -> tuple[str, int, str] | None:
    """Return where the job defines this hook. Lightning's own ones log nothing."""
    function = next((vars(base)[hook] for base in type(owner).__mro__ if hook in vars(base)), None)
    for _ in range(_MAX_WRAPPERS):
        function = fields(function).get("__wrapped__", function)
    if not is_a(function, "function") or function is None:
        return None
    code = function.__code__
    if any(package in code.co_filename for package in _PACKAGES):
        return None
    return code.co_filename, code.co_firstlineno, code.co_name
