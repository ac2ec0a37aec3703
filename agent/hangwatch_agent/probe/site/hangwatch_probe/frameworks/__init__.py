"""Reads the state of frameworks. It only reads, and runs none of the job's code.

The modules listed here have `synced_values(stacks)`: the values that they reduce across ranks after
the job's code has named them. `trainer_step.py` lists those that have a step.
"""

from __future__ import annotations

from ..support import quietly
from . import lightning, torchmetrics

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..frames import Frame

_FRAMEWORKS = (lightning, torchmetrics)


def synced_values(stacks: list[list[Frame]]) -> list[dict[str, Any]]:
    return [value for one in _FRAMEWORKS for value in quietly(one.synced_values, stacks) or ()]
