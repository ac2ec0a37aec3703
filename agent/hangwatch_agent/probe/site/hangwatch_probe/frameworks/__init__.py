"""Reads the state of frameworks. It only reads, and runs none of the job's code.

The modules listed here have `synced_values(stacks)`: the values that they reduce across ranks after
the job's code has named them. `trainer_step.py` lists those that have a step.
"""

from __future__ import annotations

from ..failures import noting
from . import lightning, torchmetrics

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..frames import Frame

_FRAMEWORKS = (lightning, torchmetrics)


def synced_values(stacks: list[list[Frame]]) -> list[dict[str, Any]]:
    found = (noting("synced values", one.synced_values, stacks) for one in _FRAMEWORKS)
    return [value for values in found for value in values or ()]
