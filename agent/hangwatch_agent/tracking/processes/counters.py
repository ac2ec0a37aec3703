"""Follows the integer locals of a thread from one sample to the next."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.stacks.source import Stack
from hangwatch_agent.tracking.processes.thread import postponed

_MODULE = "<module>"
_TRAINER = "<trainer>"
"""Stands for the function of a counter that a framework's trainer holds."""
_MAX_SENT = 12
_MAX_REMEMBERED = 2000
_STEP_LIKE = re.compile(
    r"(?:^|_)(?:global_step|step|steps_done|iter|iteration|iter_num|it|epoch|batch_i(?:dx|ndex)?"
    r"|idx|index|i)$"
)
_SETTING = re.compile(r"^(?:max|min|num|total|start|n)_|^steps_\w*in_|_per_|every|interval")
"""Names that look like a step but hold a setting, such as max_step."""


@dataclass(slots=True)
class Counter:
    """One integer local, and how it has changed."""

    function: str
    name: str
    value: int
    changed_at: float = 0.0
    rose: bool = False
    loop_variable: bool = False

    def take(self, value: int, at: float) -> bool:
        """Tells whether it has changed."""
        if value == self.value:
            return False
        self.rose |= value > self.value
        self.value, self.changed_at = value, at
        return True


class Counters:
    """The integer locals on a main thread's stack, and the steps that the probe tells.

    Those are the script's step-like globals and its trainer's step. All show whether loops advance.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Counter] = {}
        self._current: dict[tuple[str, str], Counter] = {}
        self._globals: dict[str, Counter] = {}
        self._items: deque[int] = deque(maxlen=256)

    @property
    def changed_at(self) -> float:
        return max((counter.changed_at for counter in self._all()), default=0.0)

    @property
    def looped_at(self) -> float:
        """When a `for` loop last went round."""
        return max((c.changed_at for c in self._all() if c.loop_variable), default=0.0)

    def update(self, frames: Sequence[RawFrame], stack: Stack, at: float) -> bool:
        """Take in a sample, and tell whether any integer changed."""
        if len(self._known) > _MAX_REMEMBERED:
            self._known = self._current
        self._current, changed = {}, False
        for raw, frame in zip(reversed(frames), reversed(stack), strict=True):
            for name, value in raw.integers.items():
                key = raw.function, name
                if key in self._current:
                    continue
                counter = self._current[key] = self._known.setdefault(key, Counter(*key, value))
                counter.loop_variable = name in frame.loop_variables
                changed |= counter.take(value, at)
        self._mark_global_loop_variables(stack)
        return changed

    def update_globals(self, values: Mapping[str, int], stack: Stack, at: float) -> bool:
        """Take in what the probe says, and tell whether any integer changed."""
        self._globals = {
            name: self._globals.get(name) or _global_counter(name, value)
            for name, value in values.items()
            if _is_step_like(name)
        }
        self._mark_global_loop_variables(stack)
        return sum(counter.take(values[name], at) for name, counter in self._globals.items()) > 0

    def meets_new_item(self, frames: Sequence[RawFrame], stack: Stack) -> bool:
        """Whether a `for` loop over other things than integers has come to one not seen before."""
        items = {
            raw.hashes[name]
            for raw, frame in zip(frames, stack, strict=True)
            for name in frame.loop_variables & raw.hashes.keys()
        }
        new = items.difference(self._items)
        self._items.extend(new)
        return bool(new)

    def backdate(self, ran_at: float) -> None:
        """A change is seen late, but cannot have happened after the thread last ran."""
        for counter in self._all():
            counter.changed_at = min(counter.changed_at, ran_at)

    def discount(self, gap_s: float, until: float) -> None:
        for counter in [*self._known.values(), *self._globals.values()]:
            counter.changed_at = postponed(counter.changed_at, gap_s, until)

    def worth_sending(self) -> list[Counter]:
        """An integer that never changed may be a secret, so only its name can earn it a place."""
        chosen = [
            counter
            for counter in self._all()
            if counter.rose or counter.loop_variable or _is_step_like(counter.name)
        ]
        chosen.sort(key=lambda c: (c.function != _TRAINER, not c.rose, not _is_step_like(c.name)))
        return chosen[:_MAX_SENT]

    def _all(self) -> list[Counter]:
        return [*self._globals.values(), *self._current.values()]

    def _mark_global_loop_variables(self, stack: Stack) -> None:
        script = next((frame for frame in reversed(stack) if frame.function == _MODULE), None)
        for name, counter in self._globals.items():
            counter.loop_variable = script is not None and name in script.loop_variables


def _global_counter(name: str, value: int) -> Counter:
    """The probe puts `trainer.` before the name of a trainer's step."""
    owner, _, attribute = name.rpartition(".")
    return Counter(_TRAINER if owner else _MODULE, attribute, value)


def _is_step_like(name: str) -> bool:
    return bool(_STEP_LIKE.search(name)) and not _SETTING.search(name)
