"""Tells a job that was cancelled, or lost its terminal, from one that failed by itself."""

import signal
from collections.abc import Sequence

from hangwatch_coordinator.catalog.meaning import shows_cancel
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.exceptions import is_ctrl_c, is_own_error
from hangwatch_coordinator.diagnosis.deaths.exit_codes import STOPPED_CODES
from hangwatch_coordinator.diagnosis.deaths.first_failure import failed_at, worker_crashes
from hangwatch_coordinator.model.evidence import NEVER, Job, Rank
from hangwatch_coordinator.model.findings import Hangup, UnseenFailure
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind
from hangwatch_proto.exit_codes import CANCEL_EXIT_CODES, HANGUP_EXIT_CODES


def was_cancelled(job: Job, failed: Sequence[Rank]) -> bool:
    """Return whether the first of the failed ranks only obeyed Ctrl-C or SIGTERM to the job."""
    first = failed[0]
    if is_ctrl_c(first.failure):
        return True
    if was_asked_to_stop(job):
        return not _failed_before_request(job, failed)
    if first.exit is None or first.uncaught or worker_crashes(first):
        return False
    code = first.exit.code
    return code in CANCEL_EXIT_CODES and not (code == -signal.SIGTERM and first.exit.alone)


def find_hangup(job: Job, failed: Sequence[Rank]) -> Hangup | None:
    """Return the end of a job by SIGHUP, unless it had failed or been cancelled before."""
    first, at = failed[0], failed_at(failed[0])
    if any(node.interrupted for node in job.nodes):
        return None
    struck = [rank for rank in failed if rank.exit and rank.exit.code in HANGUP_EXIT_CODES]
    is_seen = any(-limits.SETTLE_S < at - node.hangup_at < limits.HANGUP_S for node in job.nodes)
    if not is_seen:
        if not struck or _failed_before_request(job, failed):
            return None
        is_one_rank = len(struck) == 1 and struck[0].exit and struck[0].exit.alone
        if not was_asked_to_stop(job) and (is_one_rank or first is not struck[0]):
            return None
    return Hangup(
        kind=Kind.DEATH,
        cause=Cause.SIGNAL,
        confidence=Confidence.CERTAIN if struck and not job.is_snapshot else Confidence.LIKELY,
        culprits=(),
        since=at,
        struck=struck or failed,
    )


def find_unseen_failure(job: Job, failed: Sequence[Rank]) -> UnseenFailure | None:
    """Return the failure of a launcher that stopped its ranks unasked, while others are unknown.

    Where all ranks are known, that is how a launcher ends that was itself sent SIGTERM.
    """
    codes = (node.launcher_exit_code for node in job.nodes)
    code = next((code for code in codes if code and code not in CANCEL_EXIT_CODES), None)
    first = failed[0]
    was_stopped = first.exit and first.exit.code == -signal.SIGTERM and not first.uncaught
    if not (code and was_stopped) or len(job.ranks) == job.world_size or was_asked_to_stop(job):
        return None
    return UnseenFailure(
        kind=Kind.DEATH,
        cause=Cause.EXIT,
        confidence=Confidence.UNDECIDED,
        culprits=(),
        since=failed_at(first),
        launcher_exit_code=code,
    )


def was_asked_to_stop(job: Job) -> bool:
    return any(node.interrupted or shows_cancel(node.launcher_stack) for node in job.nodes)


def _failed_before_request(job: Job, failed: Sequence[Rank]) -> bool:
    """Return whether the first rank had failed before the job is known to have been signalled.

    What comes later, even an exception of its own, may be from its handler of the signal.
    """
    moments = [node.interrupted_at for node in job.nodes if node.interrupted_at > NEVER]
    if not moments:
        if not is_own_error(failed[0].uncaught):
            return False
        moments = [r.exit.at for r in failed if r.exit and r.exit.code in STOPPED_CODES]
    return failed_at(failed[0]) < min(moments, default=NEVER) - limits.SETTLE_S
