"""Finds where one rank's calls broke their own repeating pattern.

It predicts each call from the last time that the same calls came before it, and follows that
earlier stretch for as long as it keeps being right. So it learns a step of any length.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hangwatch_coordinator.diagnosis.calls.limits import CONTEXT_LENGTHS, HABIT
from hangwatch_coordinator.model.records import CallHistory


class Break(NamedTuple):
    """A place where a rank made another call than the one that had always come there."""

    position: int
    expected: int
    """The position of an earlier such call."""
    times: int
    """How often the expected call had come there."""
    is_skip: bool
    """The actual call is one that the pattern had soon afterwards."""
    is_replacement: bool
    """The pattern went on as if the expected call had been made."""
    is_new: bool
    """The actual call had never come after the one before it."""


@dataclass
class CallPattern:
    """The places at which a rank's calls differed from what its earlier calls predicted."""

    breaks: list[Break] = field(default_factory=list)
    surprises: list[int] = field(default_factory=list)
    """The positions of all calls that were not predicted, even those that broke no habit."""

    def has_surprise(self, after: int, until: int) -> bool:
        """Return whether a call between these positions, or at the second, was not predicted."""
        return bisect_right(self.surprises, until) > bisect_right(self.surprises, after)


_patterns: WeakKeyDictionary[CallHistory, dict[bool, CallPattern]] = WeakKeyDictionary()


def pattern_of(history: CallHistory, *, with_transfers: bool = False) -> CallPattern:
    """Return the pattern of a history's collectives, with its sends and receives if asked for."""
    known = _patterns.setdefault(history, {})
    if with_transfers not in known:
        known[with_transfers] = _find_pattern(history, with_transfers)
    return known[with_transfers]


def _find_pattern(history: CallHistory, with_transfers: bool) -> CallPattern:
    """Return the pattern of each thread's calls. Sizes may change at each step, and are ignored."""
    numbers: dict[tuple[object, ...], int] = {}
    symbols = [
        numbers.setdefault((kind.group, kind.operation, kind.place, kind.peer), len(numbers))
        for kind in history.kinds
    ]
    by_thread: dict[str, list[int]] = defaultdict(list)
    for position, kind in enumerate(history.calls):
        if with_transfers or not history.kinds[kind].is_p2p:
            by_thread[history.kinds[kind].thread].append(position)
    pattern = CallPattern()
    for positions in by_thread.values():
        _predict_calls(tuple(symbols[history.calls[p]] for p in positions), positions, pattern)
    pattern.breaks.sort()
    pattern.surprises.sort()
    return pattern


def _predict_calls(
    symbols: tuple[int, ...], positions: Sequence[int], pattern: CallPattern
) -> None:
    """Predict each of one thread's calls, and note in `pattern` where that fails."""
    followed: Counter[tuple[int, ...]] = Counter()
    came_after: dict[tuple[int, ...], int] = {}
    period = 0  # How far back the stretch that is being followed lies. 0: there is none.
    counts: Counter[int] = Counter()
    last_surprise = 0
    for at, symbol in enumerate(symbols):
        contexts = [symbols[at - length : at] for length in CONTEXT_LENGTHS if length <= at]
        period = period or next((at - came_after[c] for c in contexts if c in came_after), 0)
        if not period or symbols[at - period] != symbol:
            pattern.surprises.append(positions[at])
            times = followed[symbols[at - 1], symbols[at - period]] if period else 0
            if times >= HABIT:
                # A rare call that comes at uneven intervals is early, and nothing was skipped.
                is_common = counts[symbol] * 2 >= counts[symbols[at - period]]
                how = _classify_break(
                    symbols, at, period, is_common or at - last_surprise >= 2 * period
                )
                is_new = not followed[symbols[at - 1], symbol]
                pattern.breaks.append(
                    Break(positions[at], positions[at - period], times, *how, is_new)
                )
            period, last_surprise = 0, at
        counts[symbol] += 1
        came_after.update(dict.fromkeys(contexts, at))
        followed[symbols[max(0, at - 1) : at + 1]] += 1


def _classify_break(
    symbols: tuple[int, ...], at: int, period: int, is_regular: bool
) -> tuple[bool, bool]:
    """Return whether a break is a skip, and whether it is a replacement.

    Repeating the last call is the same as skipping all others of a step. The shorter edit counts.
    """
    step = symbols[at - period : at]
    skipped = step.index(symbols[at]) if symbols[at] in step else period
    is_repeat = symbols[at] == symbols[at - 1] and skipped == period - 1 > 1
    goes_on = period > 1 and step[1] != step[0] and symbols[at + 1 : at + 2] == step[1:2]
    return is_regular and skipped < period and not is_repeat, skipped == period and goes_on
