"""Warns when ranks that wait for one that advances are about to reach their group's timeout."""

from hangwatch_coordinator.diagnosis.hangs.limits import (
    CPU_TIMEOUT_S,
    GPU_TIMEOUT_S,
    TIMEOUT_WARNING_SHARE,
)
from hangwatch_coordinator.model.evidence import Rank
from hangwatch_coordinator.model.findings import Hang, NearTimeout, Stall
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind


def find_near_timeout(hang: Hang | None) -> NearTimeout | None:
    """Return a warning for a pause that is no stall, but will end the job if it goes on."""
    if not isinstance(hang, Stall) or hang.is_due or not hang.has_advanced:
        return None
    near = [
        each
        for each in hang.waiting
        if each.until - each.since >= TIMEOUT_WARNING_SHARE * group_timeout_s(each.rank)
    ]
    if not near:
        return None
    first = min(near, key=lambda each: each.since + group_timeout_s(each.rank))
    timeout_s, counts = group_timeout_s(first.rank), first.rank.call_counts
    return NearTimeout(
        kind=Kind.TIMEOUT,
        cause=Cause.BUSY,
        confidence=Confidence.LIKELY,
        culprits=hang.culprits,
        since=first.since,
        suspects=hang.suspects,
        waiting=hang.waiting,
        timeout_s=timeout_s,
        is_timeout_known=bool(counts and counts.timeout_s),
        seconds_left=max(0.0, first.since + timeout_s - first.until),
    )


def group_timeout_s(rank: Rank) -> float:
    """Return the timeout of the group that a rank called last, or else torch's default."""
    if rank.call_counts and rank.call_counts.timeout_s:
        return rank.call_counts.timeout_s
    return GPU_TIMEOUT_S if rank.gpus or rank.gpu_error else CPU_TIMEOUT_S
