"""Sums samples up by place: few enough to compare, and close enough to act on."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.model.profile import Place, ThreadSamples
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.frames.locations import STANDARD_LIBRARY

_BASIC_PACKAGES = ("", STANDARD_LIBRARY, "torch")
"""Packages whose frames add little to the user's line, unlike a library's model or trainer."""
_MOST_CALLERS = 12


class _Position(NamedTuple):
    """The fields of a Place, compared by value."""

    frame: Frame | None
    call: str = ""
    wait: Wait = Wait.NONE
    is_idle: bool = False
    caller_depth: int | None = None


class Places:
    """Maps the stacks of one profile to places, with one object for each place."""

    def __init__(self) -> None:
        self._known: dict[_Position, Place] = {}
        self.of = cache(self._places_of)
        """Returns a stack's own place, and then those of the user's lines that have led there."""

    def seconds(self, threads: Iterable[ThreadSamples]) -> dict[Place, float]:
        by_stack: dict[Stack, float] = defaultdict(float)
        for thread in threads:
            for stack, seconds in thread.timed():
                by_stack[stack] += seconds
        found: dict[Place, float] = defaultdict(float)
        for stack, seconds in by_stack.items():
            for place in self.of(stack):
                found[place] += seconds
        return found

    def _places_of(self, stack: Stack) -> tuple[Place, ...]:
        meaning = meaning_of(stack)
        if Mark.IDLE_DATA_WORKER in meaning.marks:
            return (self._place(_Position(None, is_idle=True)),)
        call = _library_call(stack) if meaning.wait is Wait.NONE else meaning.call
        own = self._place(_Position(stack.user_frame, call, meaning.wait))
        if own.waits_on_others:
            return (own,)
        lines = dict.fromkeys(f for f in reversed(stack.own_frames) if not f.location.package)
        callers = [_Position(frame, caller_depth=depth) for depth, frame in enumerate(lines)]
        return (own, *map(self._place, callers[-_MOST_CALLERS:]))

    def _place(self, position: _Position) -> Place:
        if position not in self._known:
            self._known[position] = Place(*position)
        return self._known[position]


def _library_call(stack: Stack) -> str:
    frames = stack.library_frames
    telling = [frame for frame in frames if frame.location.package not in _BASIC_PACKAGES]
    frame = next(iter(telling or (() if stack.user_frame else frames)), None)
    if frame is None or frame is stack.user_frame:
        return ""
    return f"{frame.location.short.rpartition('/')[2]} {frame.function}"
