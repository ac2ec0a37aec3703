"""What the time of a rank's training thread can go to, and how samples of that add up."""

import math
from collections.abc import Iterable
from enum import IntEnum, auto
from typing import NamedTuple


class Use(IntEnum):
    """What a moment of a training thread's time goes to."""

    WORK = auto()
    COLLECTIVE = auto()
    SYNC = auto()
    """A backward pass or a wait for the GPU. Either is partly work, and ends in collectives."""
    LOADING = auto()
    COLLECTING = auto()
    """Python's garbage collector."""

    @property
    def is_wait(self) -> bool:
        return self in _WAITS


_WAITS = frozenset([Use.COLLECTIVE, Use.SYNC])


class TimeUse(NamedTuple):
    """The shares of a stretch of one rank's time. watch.proto explains the fields."""

    span_s: float
    waiting: float
    loading: float
    collecting: float
    wait_error: float
    work_error: float


def is_loader(file: str) -> bool:
    return file.endswith(("/torch/utils/data/dataloader.py", "/stateful_dataloader.py"))


def add_up(samples: Iterable[tuple[float, Use]], asleep: float = 1.0) -> TimeUse | None:
    """Each sample comes with the seconds that it stands for.

    `asleep` is the share of that time in which the thread neither ran nor wanted to. Give it for a
    rank without a GPU, where a backward pass computes on the same thread that then waits in it.
    """
    seconds = dict.fromkeys(Use, 0.0)
    squares = {True: 0.0, False: 0.0}
    spell_s, is_wait = 0.0, False
    for sample_s, use in samples:
        if (use in _WAITS) is not is_wait:
            squares[is_wait] += spell_s**2
            spell_s, is_wait = 0.0, not is_wait
        seconds[use] += sample_s
        spell_s += sample_s
    squares[is_wait] += spell_s**2
    span_s = sum(seconds.values())
    if not span_s:
        return None
    collective, sync = seconds[Use.COLLECTIVE] / span_s, seconds[Use.SYNC] / span_s
    return TimeUse(
        span_s,
        min(collective + sync, max(collective, asleep)),
        seconds[Use.LOADING] / span_s,
        seconds[Use.COLLECTING] / span_s,
        math.sqrt(squares[True]) / span_s,
        math.sqrt(squares[False]) / span_s,
    )
