"""Frames and stacks. `catalog.locations.make_frame` builds a frame."""

import sys
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

STANDARD_LIBRARY, NATIVE_CODE = "python", "native code"


class Location(NamedTuple):
    """Whose code a file is, wherever it is installed."""

    short: str
    """The path within its library, or the user's file name."""
    package: str = ""
    """Empty for the user's own code."""
    is_known: bool = False
    """The catalog has the package. Any other may be the user's, installed."""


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
        for depth, frame in enumerate(self.frames):
            if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py"):
                return self.frames[:depth]
        return self.frames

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
        frames = self.own_frames
        depth = next((at for at, f in enumerate(frames) if not f.location.package), len(frames))
        return frames[:depth]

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


def signature_of(frames: Iterable[Frame]) -> str:
    return "\n".join(f"{frame.location.short}:{frame.function}" for frame in frames)


def parting_depth(stack: Stack, others: Iterable[Stack]) -> int:
    """How many outer frames it shares with the closest of the others."""
    own = stack.place.split("\n")[::-1]
    shared = 0
    for other in others:
        theirs = other.place.split("\n")[::-1]
        pairs = enumerate(zip(own, theirs, strict=False))
        shared = max(shared, next((n for n, (a, b) in pairs if a != b), min(len(own), len(theirs))))
    return shared
