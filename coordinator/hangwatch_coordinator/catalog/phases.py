"""What a stack says about the phase of its job: training, evaluating or saving."""

import re
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hangwatch_coordinator.catalog.libraries.lightning import (
    EPOCH_END,
    LIGHTNING_FILE,
    TRAINING_END,
)
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Term
from hangwatch_proto.frames.locations import is_torchs_loader


class Phase(Term):
    """The part of its loop that a rank is in."""

    SAVE = "save"
    EVALUATE = "evaluate"
    TRAIN = "train"


class TrainerStage(NamedTuple):
    """A part of a trainer's loop, with the frames that show it."""

    words: str
    """What follows "during" in a report."""
    phase: Phase | None
    frames: str


_TRAINER = r"^transformers/trainer\w*\.py:"
_TRAINER_STAGES = (
    TrainerStage("saving", Phase.SAVE, _TRAINER + r"(?:_save_checkpoint|save_model)$"),
    TrainerStage("saving", Phase.SAVE, LIGHTNING_FILE + r".*:_?save_checkpoint$"),
    TrainerStage(
        "evaluation", Phase.EVALUATE, _TRAINER + r"(?:_?evaluate|evaluation_loop|predict)$"
    ),
    TrainerStage("evaluation", Phase.EVALUATE, LIGHTNING_FILE + r"loops/.*evaluation_loop\.py:"),
    TrainerStage("prediction", Phase.EVALUATE, LIGHTNING_FILE + r"loops/.*prediction_loop\.py:"),
    TrainerStage("logging", None, _TRAINER + r"_maybe_log_save_evaluate$"),
    TrainerStage("a training step", Phase.TRAIN, _TRAINER + r"training_step$"),
    TrainerStage(
        "a training step", Phase.TRAIN, LIGHTNING_FILE + r"loops/.*training_epoch_loop\.py:"
    ),
    TrainerStage("the end of the epoch", None, EPOCH_END),
    TrainerStage("the end of training", None, TRAINING_END),
)
_TRAINER_LOOPS = rf"{_TRAINER}_inner_training_loop$|{LIGHTNING_FILE}loops/fit_loop\.py:"
_OTHER_LIBRARY_FRAMES = {
    Phase.SAVE: r"^torch/serialization\.py:save$|^safetensors/.*:save_file$"
    r"|^torch/distributed/checkpoint/state_dict_saver\.py:"
    r"|:(?:_?save_checkpoint|save_model|save_pretrained|save_state)$",
    Phase.TRAIN: rf"{_TRAINER_LOOPS}|^torch/_tensor\.py:backward$|^torch/optim/.*:step$",
}
"""Frames that show a phase, but that a report has no words for."""
_OWN_FUNCTIONS = {
    Phase.SAVE: r"_?save(?:_\w+)?|_?(?:write|dump)_(?:checkpoint|ckpt)",
    Phase.EVALUATE: r"(?:_?run_|_?do_|_)?(?:eval|evaluate|evaluation|validation)(?:_\w+)?"
    r"|_?(?:val|valid|validate|test)(?:_(?:one_)?(?:epoch|loop|step|model))?|estimate_loss",
    Phase.TRAIN: r"(?:_?run_|_?do_|_)?(?:train|training|fit)(?:_\w+)?",
}
"""Patterns for the whole name of a function of the user's."""
_UPDATING = r"^torch/(?:_tensor\.py:backward|autograd/__init__\.py:backward|optim/.*:step)$"
_REDUCING = r"^torch/distributed/distributed_c10d\.py:(?:all_reduce|reduce_scatter)\w*$"
_LOADING = (
    r"^torch/utils/data/|^torchdata/|^accelerate/data_loader\.py:|^datasets/"
    rf"|{LIGHTNING_FILE}loops/fetchers\.py:|:_?(?:get|next|load|fetch)_batch(?:es|_samples)?$"
)

_phases: WeakKeyDictionary[Stack, Phase | None] = WeakKeyDictionary()


def phase_of(stack: Stack) -> Phase | None:
    """Return the phase that a stack shows, if any.

    Training loops call evaluation, and both may save, so the first of `Phase` that is found counts.
    """
    if stack not in _phases:
        _phases[stack] = next((phase for phase in Phase if _shows(stack, phase)), None)
    return _phases[stack]


def library_phase_of(stack: Stack) -> Phase | None:
    """Return the phase that a stack shows without the names of the user's functions."""
    return next((phase for phase in Phase if _library_shows(stack, phase)), None)


def updates_model(stack: Stack) -> bool:
    """Return whether a stack is in a backward pass or in an optimizer's step."""
    return _matches(_UPDATING, stack)


def reduces(stack: Stack) -> bool:
    return _matches(_REDUCING, stack)


def loads_data(stack: Stack) -> bool:
    """Return whether a stack is getting a batch: from a library's loader, or with `next`."""
    return _matches(_LOADING, stack) or any(f.facts.call == "next" for f in stack.own_frames)


def is_in_torchs_loader(stack: Stack) -> bool:
    """Return whether a stack is inside torch's DataLoader, which never waits for a GPU.

    Other loaders copy their batch to the GPU, and that copy waits for all earlier kernels.
    """
    return any(is_torchs_loader(frame.file) for frame in stack.own_frames)


def is_without_gradients(stack: Stack) -> bool:
    """Return whether the user's code runs under `no_grad` or `inference_mode`.

    torch's decorators, which `no_grad` is among, show only as the frame of their wrapper.
    """
    frames = stack.own_frames
    callers = (caller for called, caller in pairwise(frames) if not called.location.is_known)
    return any(f.facts.without_gradients for f in frames if not f.location.is_known) or any(
        caller.function == "decorate_context" for caller in callers
    )


def trainer_depth(stack: Stack) -> int | None:
    """Return how many frames lie outside a trainer's training loop, if the stack is in one."""
    match = re.search(_TRAINER_LOOPS, stack.signature, re.M)
    return stack.signature.count("\n", match.start()) if match else None


def trainer_stage_of(stack: Stack | None) -> TrainerStage | None:
    """Return the innermost stage of a trainer's loop that a stack is in, if any."""
    signature = stack.signature if stack else ""
    found = {
        match.start(): stage
        for stage in _TRAINER_STAGES
        if (match := re.search(stage.frames, signature, re.M))
    }
    return found[min(found)] if found else None


def _matches(pattern: str, stack: Stack) -> bool:
    return bool(re.search(pattern, stack.signature, re.M))


def _library_shows(stack: Stack, phase: Phase) -> bool:
    patterns = [stage.frames for stage in _TRAINER_STAGES if stage.phase is phase]
    patterns += filter(None, [_OTHER_LIBRARY_FRAMES.get(phase)])
    return _matches("|".join(patterns), stack)


def _shows(stack: Stack, phase: Phase) -> bool:
    own = (frame.function for frame in stack.own_frames if not frame.location.is_known)
    return _library_shows(stack, phase) or any(
        re.fullmatch(_OWN_FUNCTIONS[phase], function) for function in own
    )
