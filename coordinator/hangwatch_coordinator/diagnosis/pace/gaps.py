"""Measures how far a rank is behind its peers, and tests whether that is more than chance.

All ranks have the same step time, so the slow one is the one that waits least. That also holds
through a chain of groups: a rank that is late only because it waits has that wait in its own share.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from hangwatch_coordinator.catalog.gpu_clocks import is_held_back
from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.model.timing import GpuUse, TimeUse


class Gap(NamedTuple):
    """The share of the time by which a rank is behind its peers, over some seconds."""

    share: float
    error: float
    """An upper bound of its standard error. One long pause makes that as large as the share."""
    span_s: float
    is_gpu: bool = False
    """It comes from the clock of the rank's GPU, and not from waiting."""


def exceeds_chance(difference: float, error: float, *, among: int, margin: float) -> bool:
    """Return whether a difference is larger than the largest that chance gives among so many.

    `error` is its standard error, and `margin` the number of those that it must have to spare.
    """
    return difference >= (math.sqrt(2 * math.log(among)) + margin) * error


def sampling_error(shares: tuple[float, float], samples: tuple[float, float]) -> float:
    """Return the standard error of the difference of two shares, each from so many samples."""
    mean = fmean(shares)
    return math.sqrt(max(0.0, mean * (1 - mean)) * sum(1 / count for count in samples))


def gap_in_waiting(own: TimeUse, peers: Sequence[TimeUse]) -> Gap:
    """Return how much less a rank waited than its peers did on average."""
    error = max(
        min(
            math.hypot(own.wait_error, peer.wait_error), math.hypot(own.work_error, peer.work_error)
        )
        for peer in peers
    )
    return Gap(fmean(peer.waiting for peer in peers) - own.waiting, error, own.span_s)


def stands_out(own: TimeUse, usual: TimeUse, *, among: int, margin: float) -> bool:
    """Return whether one of many ranks waits less than the median rank by more than chance."""
    gap = gap_in_waiting(own, [usual])
    error = min(gap.error, math.hypot(_error_of(own), _error_of(usual)))
    return exceeds_chance(gap.share, error, among=max(3, among), margin=margin)


def loss_to_clock(gpu: GpuUse, usual: GpuUse) -> float:
    """Return the share of the time that a throttled GPU loses against a usual one.

    It is an upper bound, since work that is bound by memory does not go faster with the clock.
    """
    has_lower_limit = gpu.power_limit_watts < usual.power_limit_watts
    is_throttled = gpu.throttled >= limits.MOSTLY_THROTTLED and is_held_back(
        gpu.throttle_reasons, has_lower_limit
    )
    if not is_throttled or gpu.busy < limits.BUSY_GPU or not usual.clock_mhz:
        return 0.0
    return gpu.busy * max(0.0, 1 - gpu.clock_mhz / usual.clock_mhz)


def pooled(gaps: Sequence[Gap]) -> Gap:
    """Return the gap over several separate spans together."""
    span_s = sum(gap.span_s for gap in gaps)
    return Gap(
        sum(gap.share * gap.span_s for gap in gaps) / span_s,
        math.hypot(*(gap.error * gap.span_s for gap in gaps)) / span_s,
        span_s,
        all(gap.is_gpu for gap in gaps),
    )


def _error_of(use: TimeUse) -> float:
    """Return the likely standard error of a waiting share.

    Among many waits, a longer one leaves less time for the others, which offsets a part of it.
    """
    are_many = use.wait_error * math.sqrt(limits.MANY_WAITS) < use.waiting
    return use.wait_error * (1 - use.waiting if are_many else 1)
