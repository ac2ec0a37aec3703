"""Samples the whole stack of one thread, which shows where the rank's time goes."""

from __future__ import annotations

import gc
from time import monotonic

from .frames import innermost_files, shortened, stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Frame, Place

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
        self._full_collections = 0
        self._samples: list[tuple[int, tuple[Place, ...], bool]] = []
        self._places: dict[Place, int] = {}
        self._stacks: dict[tuple[Place, ...], int] = {}

    def sample(self, late_s: float) -> list[Frame]:
        """Take a sample and return its frames. `late_s` is how long it had to wait for the GIL."""
        now, full_collections = monotonic(), gc.get_stats()[-1]["collections"]
        was_collecting = late_s > _HELD_UP_S and full_collections > self._full_collections
        frames = self._stack_to_sample(now)
        if frames:
            milliseconds = round(1000 * (now - (self._sampled_at or now)))
            places = tuple([frame.place for frame in shortened(frames)])
            self._samples.append((milliseconds, places, was_collecting))
        self._sampled_at, self._full_collections = now, full_collections
        return frames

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
                new_stacks.append([self._places.setdefault(p, len(self._places)) for p in places])
            taken.append((milliseconds, number, int(was_collecting)))
        new_places = list(self._places)[known[0] :] if new_stacks else []
        return {"known": known, "places": new_places, "stacks": new_stacks, "taken": taken}

    def _stack_to_sample(self, now: float) -> list[Frame]:
        is_open = now > self._followed_until
        if self.thread == self._main_thread and not is_open:
            frames = stack(self.thread)
            if _trains(frames):
                self._followed_until = now + _FOLLOWED_S
            return frames
        files = innermost_files()
        is_open |= self.thread not in files
        for thread in (self._main_thread, *(files if is_open else [self.thread])):
            frames = stack(thread) if _is_in_torch(files.get(thread, "")) else []
            if _trains(frames):
                self.thread, self._followed_until = thread, now + _FOLLOWED_S
                return frames
        if self.thread not in files:
            self.thread = self._main_thread
        return stack(self.thread)


def _trains(frames: list[Frame]) -> bool:
    """Where torch itself called the outermost function, the thread is one of autograd's."""
    if not frames:
        return False
    return _is_in_torch(frames[0].place[0]) and not _is_in_torch(frames[-1].place[0])


def _is_in_torch(file: str) -> bool:
    return "/torch/" in file and any(folder in file for folder in _TRAINING_FILES)
