"""Samples the whole stack of one thread, which shows where the rank's time goes."""

from __future__ import annotations

import gc
from time import monotonic

from .frames import OUR_FOLDER, ThreadCopier, shortened

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Outline, Place

_LONGEST_SAMPLE_S = 5.0
"""A sample stands for no more than this, since the process may have been stopped meanwhile."""
_HELD_UP_S = 0.008
"""A thread that runs Python gives up the GIL within 5 ms. The garbage collector does not."""
_MAX_STACKS, _MAX_PLACES = 512, 4096
"""Beyond this many distinct ones the numbering starts anew, which bounds the agent's memory."""


class StackSampler:
    """Takes the samples, and keeps them until they are told.

    Sampling every thread would cost the job too much. So it samples the one that an agent has
    named, and otherwise the main thread.
    """

    def __init__(self, main_thread: int) -> None:
        self._main_thread, self.copier = main_thread, ThreadCopier(main_thread)
        self._sampled_at = 0.0
        self._full_collections = _full_collections()
        self._samples: list[tuple[int, tuple[Place, ...], bool]] = []
        self._places: dict[Place, int] = {}
        self._stacks: dict[tuple[Place, ...], int] = {}

    @property
    def thread(self) -> int:
        return self.copier.thread

    def sample(self, late_s: float) -> Outline:
        """Take a sample and return its outline. `late_s` is how long it had to wait for the GIL."""
        now, earlier, self._full_collections = (
            monotonic(),
            self._full_collections,
            _full_collections(),
        )
        was_collecting = late_s > _HELD_UP_S and self._full_collections > earlier
        places, texts = self.copier.outline()
        if not places and self.thread != self._main_thread:  # It has ended.
            self.copier = ThreadCopier(self._main_thread)
        if places:
            milliseconds = round(1000 * min(now - (self._sampled_at or now), _LONGEST_SAMPLE_S))
            self._samples.append((milliseconds, tuple(places), was_collecting))
        self._sampled_at = now
        return places, texts

    def turn_to(self, thread: int) -> None:
        """Sample this thread from now on, or for 0 the main one."""
        if (thread or self._main_thread) != self.thread:
            self.copier, self._samples = ThreadCopier(thread or self._main_thread), []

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
        thread = 0 if self.thread == self._main_thread else self.thread
        return {**table, "taken": taken, "thread": thread}

    def _number_places(self, places: tuple[Place, ...]) -> list[int]:
        jobs = [place for place in places if OUR_FOLDER not in place[0]]
        return [self._places.setdefault(place, len(self._places)) for place in shortened(jobs)]


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
