"""What all formats share: their error, and the bounds on the text and the stacks in them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from hangwatch_proto import limits

T = TypeVar("T")

JUNK = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What reading data of the wrong shape can raise."""


class FormatError(ValueError):
    """The data is not as its format prescribes. The message says how, and never quotes it."""


class Place(NamedTuple):
    """One call on a stack."""

    file: str
    line: int
    function: str


def clean(text: str) -> str:
    """Return the text as the protocol accepts it: bounded, and with no lone surrogates."""
    return text[: limits.TEXT_CHARS].encode(errors="replace").decode()


def place_of(file: str, line: int, function: str) -> Place:
    """Return a place that the protocol accepts."""
    return Place(clean(file), max(0, int(line)) % (1 << 32), clean(function))


def shorten(frames: Sequence[T]) -> Sequence[T]:
    """Cut the middle out of a runaway recursion. The innermost frame comes first."""
    if len(frames) <= limits.FRAMES_PER_STACK:
        return frames
    outermost = limits.OUTERMOST_FRAMES
    return [*frames[: limits.FRAMES_PER_STACK - outermost], *frames[-outermost:]]
