"""Samples the whole stack of one thread, which shows where the rank's time goes."""

from __future__ import annotations

import gc
from time import monotonic

from .frames import OUR_FOLDER, innermost_files, outline, shortened

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Outline, Place

_TRAINING_FILES = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/", "/torch/optim/")
_FOLLOWED_S = 60.0
"""A thread stays the sampled one for this long after it was last seen inside torch."""
_HELD_UP_S = 0.008
"""A thread that runs Python gives up the GIL within 5 ms. The garbage collector does not."""
_MAX_STACKS, _MAX_PLACES = 512, 4096
"""Beyond this many distinct ones the numbering starts anew, which bounds the agent's memory."""


class StackSampler:
    """Takes the samples, and keeps them until they are told.

    Sampling every thread would cost the job too much. So it samples the main thread, unless only
    another one is seen in torch's training code.
    """

    def __init__(self, main_thread: int) -> None:
        self._main_thread = self.thread = main_thread
        self._followed_until = self._sampled_at = 0.0
        self._full_collections = _full_collections()
        self._samples: list[tuple[int, tuple[Place, ...], bool]] = []
        self._places: dict[Place, int] = {}
        self._stacks: dict[tuple[Place, ...], int] = {}

    def sample(self, late_s: float) -> Outline:
        """Take a sample and return its outline. `late_s` is how long it had to wait for the GIL."""
        now, earlier, self._full_collections = (
            monotonic(),
            self._full_collections,
            _full_collections(),
        )
        was_collecting = late_s > _HELD_UP_S and self._full_collections > earlier
        places, addresses = self._outline_to_sample(now)
        if places:
            milliseconds = round(1000 * (now - (self._sampled_at or now)))
            self._samples.append((milliseconds, tuple(places), was_collecting))
        self._sampled_at = now
        return places, addresses

    def restart_numbering(self) -> None:
        """Have the next message give all its stacks in full, for an agent that knows none yet."""
        self._places, self._stacks = {}, {}

    def message(self) -> dict[str, Any]:
        """Return the samples since the last message. Each place and stack is given only once."""
        if len(self._stacks) > _MAX_STACKS or len(self._places) > _MAX_PLACES:
            self.restart_numbering()
        known = len(self._places), len(self._stacks)
        samples, self._samples = self._samples, []
        taken, new_stacks = [], []
        for milliseconds, places, was_collecting in samples:
            number = self._stacks.get(places)
            if number is None:
                number = self._stacks[places] = len(self._stacks)
                new_stacks.append(self._number_places(places))
            taken.append((milliseconds, number, int(was_collecting)))
        new_places = list(self._places)[known[0] :] if new_stacks else []
        table = {"known": known, "places": new_places, "stacks": new_stacks}
        return {**table, "taken": taken, "is_main": self.thread == self._main_thread}

    def _number_places(self, places: tuple[Place, ...]) -> list[int]:
        jobs = [(file, line or 0, name) for file, line, name in places if OUR_FOLDER not in file]
        return [self._places.setdefault(place, len(self._places)) for place in shortened(jobs)]

    def _outline_to_sample(self, now: float) -> Outline:
        found = outline(self.thread)
        if _trains(found[0]):
            self._followed_until = now + _FOLLOWED_S
        is_open = now > self._followed_until or not found[0]
        if is_open or self.thread != self._main_thread:
            files = innermost_files()
            for thread in (self._main_thread, *(files if is_open else ())):
                other = outline(thread) if _is_in_torch(files.get(thread, "")) else ([], [])
                if _trains(other[0]):
                    self.thread, self._followed_until = thread, now + _FOLLOWED_S
                    return other
            if not found[0]:
                self.thread = self._main_thread
        return found


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _trains(places: list[Place]) -> bool:
    """Return whether the job's code has called into torch here. Autograd's threads begin in it."""
    return bool(places) and _is_in_torch(places[0][0]) and not _is_in_torch(places[-1][0])


def _is_in_torch(file: str) -> bool:
    return "/torch/" in file and any(map(file.__contains__, _TRAINING_FILES))
