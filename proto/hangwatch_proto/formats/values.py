"""What all formats share: their error, and the bounds on the text and the stacks in them."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from hangwatch_proto import limits

T = TypeVar("T")

JUNK = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What reading data of the wrong shape can raise."""
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


class FormatError(ValueError):
    """The data is not as its format prescribes. The message says how, and never quotes it."""


class Place(NamedTuple):
    """One call on a stack."""

    file: str
    line: int
    function: str


def clean(text: str) -> str:
    """Return the text as the protocol accepts it: bounded, and with lone surrogates escaped."""
    return text[: limits.TEXT_CHARS].encode(errors="backslashreplace").decode()[: limits.TEXT_CHARS]


def unescaped(path: str) -> str:
    """Return a path that has been through `clean` with its bytes that are not UTF-8 put back."""
    return _ESCAPED_BYTE.sub(lambda found: chr(int(found[1], 16)), path)


def place_of(file: str, line: int, function: str) -> Place:
    """Return a place that the protocol accepts."""
    return Place(clean(file), max(0, int(line)) % (1 << 32), clean(function))


def shorten(frames: Sequence[T]) -> Sequence[T]:
    """Cut the middle out of a runaway recursion. The innermost frame comes first."""
    if len(frames) <= limits.FRAMES_PER_STACK:
        return frames
    outermost = limits.OUTERMOST_FRAMES
    return [*frames[: limits.FRAMES_PER_STACK - outermost], *frames[-outermost:]]
