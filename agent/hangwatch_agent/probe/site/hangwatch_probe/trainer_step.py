"""Follows the step of a framework's trainer. It is an attribute, which py-spy cannot see."""

from __future__ import annotations

import sys
from _weakref import ref
from time import monotonic

from .failures import noting
from .frames import outlines, stack
from .frameworks import lightning, transformers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FRAMEWORKS = (transformers, lightning)
_TRAINER_MODULES = [name for one in _FRAMEWORKS for name in one.TRAINER_MODULES]
_LONGEST_GAP_S = 30.0
_GAP_SHARE = 0.1
"""Searches are apart by this share of the time for which they have found nothing."""


class TrainerStep:
    """Finds a running trainer on the stacks once, and from then on only reads its attributes.

    Each framework has `TRAINER_MODULES`, a `LOOP_FUNCTION` that is on the stack while it trains,
    `find_trainer(stack)`, and `global_step(trainer)`, which is None unless it is training.
    """

    def __init__(self) -> None:
        self._framework: Any = None
        self._trainer: Any = lambda: None
        """A weak reference."""
        self._missing_since = self._next_search_at = 0.0

    def read(self) -> int | None:
        step = self._known_step()
        if step is None:
            self._search()
            step = self._known_step()
        if step is not None:
            self._missing_since = self._next_search_at = 0.0
        return step

    def _known_step(self) -> int | None:
        trainer = self._trainer()
        if trainer is None:
            return None
        step = noting("a trainer's step", self._framework.global_step, trainer)
        return step if type(step) is int else None

    def _search(self) -> None:
        now = monotonic()
        if now < self._next_search_at or sys.modules.keys().isdisjoint(_TRAINER_MODULES):
            return
        self._missing_since = self._missing_since or now
        self._next_search_at = now + min(_LONGEST_GAP_S, _GAP_SHARE * (now - self._missing_since))
        for thread, (places, _) in outlines().items():
            for framework in _FRAMEWORKS:
                if not any(place[2].endswith(framework.LOOP_FUNCTION) for place in places):
                    continue
                trainer = noting("trainers", framework.find_trainer, stack(thread))
                if trainer is not None:
                    self._framework, self._trainer = framework, ref(trainer)
                    return
