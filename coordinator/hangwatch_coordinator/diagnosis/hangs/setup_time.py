"""How long a job may take to set up a process group or a communicator."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.thresholds import Thresholds

_SMALL_JOB_RANKS = 32
"""A job of up to so many ranks gets no extra time. Four times the ranks get twice as long."""


def allow_for_setup(job: Job, assessments: Sequence[Assessment], limits: Thresholds) -> Thresholds:
    """Stretches the time to a stall while ranks set up, unless one is blocked, silent or gone."""
    if (
        job.world_size <= _SMALL_JOB_RANKS
        or not any(each.detail is Detail.IN_SETUP for each in assessments)
        or any(each.blocked_by or each.rank.exit for each in assessments)
    ):
        return limits
    scaled_s = limits.stall_after_s * math.sqrt(job.world_size / _SMALL_JOB_RANKS)
    allowed_s = max(limits.stall_after_s, min(scaled_s, limits.busy_after_s))
    return replace(limits, stall_after_s=allowed_s)
