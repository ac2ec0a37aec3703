"""Frames and stacks. `catalog.locations.make_frame` builds a frame."""

import sys
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from hangwatch_proto.frames import locations
from hangwatch_proto.frames.locations import STANDARD_LIBRARY as STANDARD_LIBRARY
from hangwatch_proto.frames.locations import Location
from hangwatch_proto.frames.locations import signature_of as signature_of


class Frame(NamedTuple):
    """One call on a stack. watch.proto describes the fields."""

    file: str
    line: int
    function: str
    location: Location
    source: tuple[tuple[int, str], ...] = ()
    """The headers of the enclosing blocks, then the line itself."""
    hands_to: tuple[str, ...] = ()
    polls: bool = False
    edited: bool = False
    loop_exits: tuple[tuple[int, str], ...] = ()
    is_one_sided: bool = False

    @property
    def place(self) -> str:
        return f"{self.location.short}:{self.line}"

    @property
    def text(self) -> str:
        return self.source[-1][1].strip() if self.source else ""

    @property
    def headers(self) -> list[str]:
        return [text.strip() for _, text in self.source[:-1]]


class Stack:
    """The frames of one thread, innermost first.

    Compared by identity: thousands of ranks share one, so what follows from it is cached.
    """

    def __init__(self, frames: Iterable[Frame]) -> None:
        self.frames = tuple(frames)

    @cached_property
    def place(self) -> str:
        """Equal for the same position in the code, wherever that is installed."""
        return sys.intern("\n".join(f"{frame.place} {frame.function}" for frame in self.frames))

    @cached_property
    def own_frames(self) -> tuple[Frame, ...]:
        """Without those that a forked process inherited from its parent."""
        return locations.own_frames(self.frames)

    @cached_property
    def user_frame(self) -> Frame | None:
        """The innermost frame of the user's code, even if that is installed as a package."""
        frames = self.own_frames
        if own := next((frame for frame in frames if not frame.location.package), None):
            return own
        installed = [frame for frame in frames if not frame.location.is_known]
        outermost = installed[-1].location.package if installed else None
        return next((frame for frame in installed if frame.location.package == outermost), None)

    @cached_property
    def library_frames(self) -> tuple[Frame, ...]:
        """Those inside the innermost frame of the user's code."""
        return locations.library_frames(self.frames)

    @cached_property
    def is_called_from_native_code(self) -> bool:
        """As opposed to being on a thread that `threading` started."""
        return bool(self.frames) and self.frames[-1].location.package != STANDARD_LIBRARY

    @cached_property
    def signature(self) -> str:
        """One `path:function` line for each of its own frames, for the catalog's patterns."""
        return signature_of(self.own_frames)


def user_frame_of(stack: Stack | None) -> Frame | None:
    return stack.user_frame if stack else None


def parting_depth(stack: Stack, others: Iterable[Stack]) -> int:
    """How many outer frames it shares with the closest of the others."""
    own = stack.place.split("\n")[::-1]
    shared = 0
    for other in others:
        theirs = other.place.split("\n")[::-1]
        pairs = enumerate(zip(own, theirs, strict=False))
        shared = max(shared, next((n for n, (a, b) in pairs if a != b), min(len(own), len(theirs))))
    return shared
