"""Adds up samples of a rank's training thread into the shares of its time."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from hangwatch_proto.frames.uses import WAITING_USES, Use


class TimeUse(NamedTuple):
    """The shares of a stretch of one rank's time. timing.proto explains the fields."""

    span_s: float
    waiting: float
    loading: float
    collecting: float
    wait_error: float
    work_error: float


class Spell(NamedTuple):
    """A time in which a thread only waited, or only worked."""

    is_wait: bool = False
    seconds: float = 0.0


class Tally(NamedTuple):
    """The sums over some samples. The tallies of successive samples add up field by field."""

    samples: float
    span_s: float
    collective_s: float
    sync_s: float
    loading_s: float
    collecting_s: float
    asleep_s: float
    wait_squares: float
    work_squares: float
    """The sums of the squared lengths of the spells of waiting, and of work."""

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        return cls(*map(sum, zip(*tallies, strict=True)))

    def shares(self) -> TimeUse:
        """Return the shares of the span, which must not be 0."""
        span_s = self.span_s
        # Without a GPU, a backward pass computes on the same thread that then waits in it.
        wait_s = min(self.collective_s + self.sync_s, max(self.collective_s, self.asleep_s))
        return TimeUse(
            span_s,
            min(1.0, wait_s / span_s),
            self.loading_s / span_s,
            self.collecting_s / span_s,
            min(1.0, math.sqrt(self.wait_squares) / span_s),
            min(1.0, math.sqrt(self.work_squares) / span_s),
        )


def tally(
    samples: Iterable[tuple[float, Use]], asleep: float, spell: Spell | None = None
) -> tuple[Tally, Spell]:
    """Return the sums over samples that are in time order, and the spell that they end in.

    Each sample comes with the seconds that it stands for. `asleep` is the share of that time in
    which the thread neither ran nor wanted to, or 1 if that says nothing, as with a GPU. `spell` is
    the one that the samples just before these ended in.
    """
    seconds, squares, count = dict.fromkeys(Use, 0.0), {True: 0.0, False: 0.0}, 0
    is_wait, spell_s = spell or Spell()
    for sample_s, use in samples:
        if (use in WAITING_USES) is not is_wait:
            is_wait, spell_s = not is_wait, 0.0
        squares[is_wait] += sample_s * (2 * spell_s + sample_s)
        seconds[use] += sample_s
        spell_s += sample_s
        count += 1
    span_s = sum(seconds.values())
    by_use = (seconds[use] for use in (Use.COLLECTIVE, Use.SYNC, Use.LOADING, Use.COLLECTING))
    sums = count, span_s, *by_use, asleep * span_s, squares[True], squares[False]
    return Tally(*sums), Spell(is_wait, spell_s)


def add_up(samples: Iterable[tuple[float, Use]], asleep: float = 1.0) -> TimeUse | None:
    """Return the shares of one run of samples, or None if it is empty. See `tally`."""
    sums, _ = tally(samples, asleep)
    return sums.shares() if sums.span_s else None
