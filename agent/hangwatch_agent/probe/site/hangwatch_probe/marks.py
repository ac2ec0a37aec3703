"""Notes how many calls a rank had made at a point of its program, for comparison with its peers."""

from __future__ import annotations

from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Place

_MAX_KEPT = 24


class Marks:
    """Keeps the marks until they are told.

    A mark's key stands for the lines of the sampled stack and the values of the steps. Ranks that
    are in step have made the same number of calls at the same key, however late one gets there.
    """

    def __init__(self) -> None:
        self._taken: list[tuple[int, int, int]] = []
        self._steps: dict[str, int] = {}
        self._last_key = 0

    def take(self, places: list[Place], steps: dict[str, int], issued: int) -> None:
        """Add a mark, but not in a backward pass, which makes many calls from one line."""
        if not (places and steps) or "/torch/autograd/" in places[0][0]:
            return
        # Unlike that of a string, the hash of integers is the same in every process.
        key = hash((*(place[1] for place in places), *sorted(steps.values()))) & 0xFFFFFFFF
        if key != self._last_key:
            self._last_key, self._steps = key, steps
            self._taken.append((key, issued, int(1000 * monotonic())))
            del self._taken[:-_MAX_KEPT]

    def message(self) -> dict[str, Any]:
        """Return the marks since the last message, with the steps of the newest."""
        taken, self._taken = self._taken, []
        return {"marks": {"taken": taken, "steps": self._steps}} if taken else {}
