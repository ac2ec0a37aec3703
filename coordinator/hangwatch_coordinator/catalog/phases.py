"""What a stack says about the phase of its job: training, evaluating or saving."""

import re
from weakref import WeakKeyDictionary

from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Term


class Phase(Term):
    """The part of its loop that a rank is in."""

    SAVE = "save"
    EVALUATE = "evaluate"
    TRAIN = "train"


_LIGHTNING = r"(?:lightning/pytorch|pytorch_lightning)/"
_LIBRARY_FRAMES = {
    Phase.SAVE: r"torch/serialization\.py:save|torch/distributed/checkpoint/state_dict_saver\.py:.*"
    r"|.*:(?:_?save_checkpoint|save_model|save_pretrained|save_state)|safetensors/.*:save_file",
    Phase.EVALUATE: r"transformers/trainer\w*\.py:(?:_?evaluate|evaluation_loop|predict)"
    rf"|{_LIGHTNING}loops/.*(?:evaluation|prediction)_loop\.py:.*",
    Phase.TRAIN: r"transformers/trainer\.py:_inner_training_loop|torch/_tensor\.py:backward"
    rf"|{_LIGHTNING}loops/fit_loop\.py:.*|torch/optim/.*:step",
}
"""Patterns for a whole `path:function`."""
_OWN_FUNCTIONS = {
    Phase.SAVE: r"_?save(?:_\w+)?|_?(?:write|dump)_(?:checkpoint|ckpt)",
    Phase.EVALUATE: r"(?:_?run_|_?do_|_)?(?:eval|evaluate|evaluation|validation)(?:_\w+)?"
    r"|_?(?:val|valid|validate|test)(?:_(?:one_)?(?:epoch|loop|step|model))?|estimate_loss",
    Phase.TRAIN: r"(?:_?run_|_?do_|_)?(?:train|training|fit)(?:_\w+)?",
}
"""Patterns for the whole name of a function of the user's."""

_phases: WeakKeyDictionary[Stack, Phase | None] = WeakKeyDictionary()


def phase_of(stack: Stack) -> Phase | None:
    """Return the phase that a stack shows, if any.

    Training loops call evaluation, and both may save, so the first of `Phase` that is found counts.
    """
    if stack not in _phases:
        _phases[stack] = next((phase for phase in Phase if _shows(stack, phase)), None)
    return _phases[stack]


def _shows(stack: Stack, phase: Phase) -> bool:
    return any(
        re.fullmatch(_LIBRARY_FRAMES[phase], f"{frame.location.short}:{frame.function}")
        if frame.location.is_known
        else re.fullmatch(_OWN_FUNCTIONS[phase], frame.function)
        for frame in stack.own_frames
    )
