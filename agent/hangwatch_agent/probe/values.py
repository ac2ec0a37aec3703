"""Checks the values in a probe's messages. They come from the job, and may be anything."""

import math
from typing import Any

from hangwatch_agent.base.frames import RawFrame
from hangwatch_proto.formats.values import clean, place_of

_NAME_CHARS = 200


def number(value: Any, below: int = 1 << 63) -> int:
    if type(value) is not int or not 0 <= value < below:
        raise ValueError("a number is out of range")
    return value


def seconds(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError("not a length of time")
    return float(value)


def name(value: Any) -> str:
    return clean(value)[:_NAME_CHARS]


def frame(place: Any) -> RawFrame:
    return RawFrame(*place_of(*place), {}, {}, {})
