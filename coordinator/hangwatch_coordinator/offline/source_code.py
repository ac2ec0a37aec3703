"""Declares what `analyze` needs of the agent's code, which the coordinator may not import."""

from collections.abc import Sequence
from typing import Protocol

from hangwatch_coordinator.model.stacks import Frame

Place = tuple[str, int, str]
"""A file, a line and a function."""


class SourceCode(Protocol):
    """Finds a job's source lines, and masks the secrets in its text."""

    def frames(self, places: Sequence[Place], ran_at: float) -> list[Frame]:
        """Return frames, with source from the files that have not changed since that Unix time."""

    def backward_places(self, stacks: Sequence[Sequence[Place]], ran_at: float) -> list[Place]:
        """Return `backward()` and, if they show, its callers on a thread that had these stacks."""

    def mask_prose(self, text: str) -> str: ...

    def mask_code(self, line: str) -> str: ...
