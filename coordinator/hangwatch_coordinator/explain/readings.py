"""Says when a reading of a GPU or of memory was taken, and whether it still describes its rank."""

from hangwatch_coordinator.explain.wording import is_old
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.evidence import Gpu, GpuActivity, Node, Rank
from hangwatch_coordinator.model.terms import Activity

_STANDING = (Activity.WAITING, Activity.BLOCKED)
_NVML_PERIOD_S = 1.0
"""NVML's utilization and power are means over up to this long before they are read."""


def gpu_read_at(gpu: Gpu, rank: Rank) -> float:
    """Return when a GPU was last read.

    A heartbeat dates only a reading that shows work. Any other is taken to be as old as that of
    the rank's process.
    """
    if gpu.activity is GpuActivity.COMPUTING:
        return gpu.active_at
    return max(gpu.activity_since, rank.observed_at)


def memory_read_at(node: Node) -> float:
    """Return when a node's memory was last read, which is taken to be with its last heartbeat."""
    return node.heard_at


def is_before_standstill(gpu: Gpu, assessment: Assessment) -> bool:
    """Return whether a rank stands still, and its GPU's reading covers time from before that."""
    if assessment.activity not in _STANDING:
        return False
    period_s = _NVML_PERIOD_S if gpu.activity is GpuActivity.COMPUTING else 0.0
    return gpu_read_at(gpu, assessment.rank) - period_s < assessment.since


def is_current(gpu: Gpu, assessment: Assessment, now: float) -> bool:
    """Return whether the reading of one of a rank's GPUs may be shown without an age."""
    rank = assessment.rank
    is_stale = is_old(now - gpu_read_at(gpu, rank))
    return not (rank.exit or is_stale or is_before_standstill(gpu, assessment))


def has_current_gpu(assessment: Assessment, now: float) -> bool:
    return any(is_current(gpu, assessment, now) for gpu in assessment.rank.gpus)
