"""The step of Hugging Face's Trainer."""

from __future__ import annotations

from ..support import fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..frames import Frame

TRAINER_MODULES = ("transformers.trainer",)
LOOP_FUNCTION = "_inner_training_loop"


def find_trainer(stack: list[Frame]) -> Any:
    """Return the trainer from the frame of `train`, once its locals no longer change."""
    is_looping = False
    for frame in stack:
        code = frame.f_code
        is_ours = code.co_name == "train" and code.co_filename.endswith("/transformers/trainer.py")
        if is_ours and is_looping:
            return frame.f_locals["self"]
        is_looping |= code.co_name.endswith(LOOP_FUNCTION)
    return None


def global_step(trainer: Any) -> Any:
    own = fields(trainer)
    return fields(own["state"])["global_step"] if own["is_in_train"] is True else None
