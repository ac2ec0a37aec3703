"""Compares a job's failure with those of the earlier attempts of its launch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.error import error_of
from hangwatch_coordinator.diagnosis.deaths.ties import fault_signature
from hangwatch_coordinator.diagnosis.ranks.progress import choose_step, step_of
from hangwatch_coordinator.model.attribution import FailedAttempt
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import SURVEYED_RANKS, Failure, Job, Rank
from hangwatch_coordinator.model.findings import (
    Crash,
    Finding,
    MutualWait,
    OomKill,
    UncaughtException,
)
from hangwatch_coordinator.model.saved import SavedJob, UnplacedEnd, UnplacedFailure
from hangwatch_coordinator.model.stacks import Frame, user_frame_of
from hangwatch_coordinator.model.terms import Cause, FaultOf
from hangwatch_proto.counter_names import is_named_epoch

_OF_VICTIMS = (ErrorKind.LOST_PEER, ErrorKind.TIMED_OUT)
"""These errors strike a rank because of another, so neither their line nor their node tells."""
_OF_SCRIPTS = (Cause.LOCK, Cause.SLEEP, Cause.EXIT)
"""Without an exception to say more, these causes do not point to a machine."""
_EPOCH_STEPS = 10**9
"""An epoch counts as this many steps, since a step counter may start again with each."""


def failed_attempt(
    finding: Finding, job: Job, fault_of: FaultOf, incident_id: str = ""
) -> FailedAttempt:
    """Return what the later attempts need to know of a hang or a death."""
    error, frame = _error_and_line(finding, job)
    ranks = [culprit.rank for culprit in finding.culprits]
    started_at = min((rank.process.started_at for rank in ranks), default=finding.since)
    is_victim = error_of(finding, job).kind in _OF_VICTIMS
    failure = FailedAttempt(
        signature=f"{finding.kind} {finding.cause} {fault_of} {error}",
        place=frame.place if frame and not is_victim else "",
        fault_of=fault_of,
        node="" if is_victim else _node_singled_out(finding, job),
        rank=min(finding.blamed, default=None),
        step=_furthest_step(ranks[:SURVEYED_RANKS], job),
        is_early=not job.is_snapshot and finding.since - started_at < limits.EARLY_FAILURE_S,
    )
    firsts = (each.first_incident for each in job.earlier_failures if _are_alike(each, failure))
    return replace(failure, first_incident=next(firsts, incident_id))


def _node_singled_out(finding: Finding, job: Job) -> str:
    """Return the one node that has had the failure, if a machine could be behind that.

    Where ranks of several nodes raise the same error, the first is only the fastest.
    """
    nodes = {culprit.rank.node for culprit in finding.culprits}
    if isinstance(finding, UncaughtException):
        error = _signature_of(finding.failure)
        nodes |= {r.node for r in job.ranks if r.uncaught and _signature_of(r.uncaught) == error}
    elif finding.cause in _OF_SCRIPTS:
        return ""
    return nodes.pop() if len(nodes) == 1 else ""


def _furthest_step(ranks: Sequence[Rank], job: Job) -> int | None:
    """Return how far these ranks have got, as a number that grows from one epoch to the next."""
    key = choose_step(job.ranks)
    steps = [step.value for rank in ranks if (step := step_of(rank, key))]
    counters = (each for rank in ranks for each in rank.process.counters)
    epochs = [each.value for each in counters if each.loop_variable and is_named_epoch(each.name)]
    return max(epochs, default=0) * _EPOCH_STEPS + max(steps) if steps else None


def _error_and_line(finding: Finding, job: Job) -> tuple[str, Frame | None]:
    """Return what tells a failure from others of its cause, and its line if that is exact."""
    frame = next((culprit.frame for culprit in finding.culprits), None)
    if isinstance(finding, UncaughtException):
        return _signature_of(finding.failure), frame
    if isinstance(finding, Crash):
        return str(finding.exit.code), frame if finding.exit.stack_is_exact else None
    if isinstance(finding, UnplacedEnd) and isinstance(job, SavedJob):
        if failure := job.unplaced:
            return f"{failure.code} {_signature_of(failure)}", user_frame_of(failure.stack)
        return job.ending.cause if job.ending else "", None
    if isinstance(finding, MutualWait) and finding.origin:
        return "", finding.origin.frame
    return "", None if isinstance(finding, OomKill) else frame


def _signature_of(failure: Failure | UnplacedFailure) -> str:
    return fault_signature(failure.text, failure.stack).error


def keeps_recurring(failure: FailedAttempt, job: Job, *, may_pass: bool) -> bool:
    """Return whether the last attempts all failed alike, at one line, and got no further.

    A job that resumes from checkpoints gets on though one line fails now and then. A log shows
    neither steps nor how long an attempt ran, so there it settles nothing about a failure that
    `may_pass` by itself.
    """
    last = _last_attempts(failure, job)
    if not (last and failure.place and all(_are_alike(each, failure) for each in last)):
        return False
    if job.is_snapshot:
        return not may_pass
    steps = [each.step for each in last if each.step is not None]
    is_at_one_step = len(steps) == len(last) and max(steps) - min(steps) <= limits.SAME_STEP
    return (is_at_one_step or all(each.is_early for each in last)) and not _gets_further(last)


def _gets_further(attempts: Sequence[FailedAttempt]) -> bool:
    """Return whether the attempts' steps keep rising, or the last is far beyond the others.

    A step is read shortly before the failure, so one higher reading alone may be chance.
    """
    steps = [each.step for each in attempts if each.step is not None]
    if len(steps) == len(attempts) and all(one < later for one, later in pairwise(steps)):
        return True
    if steps and sorted(steps) == steps and steps[-1] - steps[0] > limits.SAME_STEP:
        return True
    *earlier, last = (each.step or 0 for each in attempts)
    return last > 2 * max(earlier) + limits.SAME_STEP


def follows_a_node(failure: FailedAttempt, job: Job) -> bool:
    """Return whether the last attempts all failed unexplained on one node, but not in one rank."""
    last = _last_attempts(failure, job)
    return (
        bool(failure.node)
        and all(each.node == failure.node for each in last)
        and all(each.fault_of in (FaultOf.UNKNOWN, FaultOf.MACHINE) for each in last)
        and len({each.rank for each in last}) > 1
        and any(rank.node and rank.node != failure.node for rank in job.ranks)
    )


def _last_attempts(failure: FailedAttempt, job: Job) -> Sequence[FailedAttempt]:
    """Return as many of the latest failures as it takes to settle anything, or else none."""
    last = (*job.earlier_failures, failure)[-limits.SETTLING_ATTEMPTS :]
    return last if len(last) == limits.SETTLING_ATTEMPTS else ()


def _are_alike(one: FailedAttempt, other: FailedAttempt) -> bool:
    return (one.signature, one.place) == (other.signature, other.place)
