"""Decides how a job has ended: finished, cancelled, failed or hung."""

from hangwatch_coordinator.diagnosis.deaths.limits import OBEYING_S, SETTLE_S
from hangwatch_coordinator.diagnosis.deaths.stop_requests import was_asked_to_stop
from hangwatch_coordinator.model.evidence import NEVER, Job, Node
from hangwatch_coordinator.model.findings import Finding
from hangwatch_coordinator.model.runs import Outcome
from hangwatch_coordinator.model.terms import Kind


def outcome_of(job: Job, fault: Finding | None, *, is_over: bool, is_cancelled: bool) -> Outcome:
    """Return how a job has ended, as far as that has been seen."""
    if fault and fault.kind is Kind.DEATH:
        return Outcome.HUNG if job.has_open_hang else Outcome.FAILED
    if is_out_of_sight(job):
        return Outcome.UNKNOWN
    if not is_over:
        return Outcome.HUNG if job.has_open_hang else Outcome.UNKNOWN
    # A hang is over if the job ends well, even if no reading saw its ranks move.
    if any(node.killed for node in job.nodes) or (job.has_open_hang and not has_ended_well(job)):
        return Outcome.HUNG
    return Outcome.CANCELLED if is_cancelled or _was_stopped(job) else Outcome.FINISHED


def has_ended_well(job: Job) -> bool:
    """Return whether ranks that have all ended did so with 0, and of their own accord."""
    is_clean = all(rank.exit and rank.exit.code == 0 for rank in job.ranks)
    return is_clean and not any(node.killed for node in job.nodes) and not _was_stopped(job)


def is_out_of_sight(job: Job) -> bool:
    """Return whether no living rank is heard any more, though some may still run."""
    return all(r.silent or r.exit for r in job.ranks) and any(r.silent for r in job.ranks)


def _was_stopped(job: Job) -> bool:
    """Return whether a job ended on a request to stop: one that came in time and was obeyed."""
    if not was_asked_to_stop(job):
        return False
    ended_at = max((rank.exit.at for rank in job.ranks if rank.exit), default=NEVER)
    asked = [node for node in job.nodes if node.interrupted_at > NEVER]
    return not asked or any(
        node.interrupted_at < ended_at + SETTLE_S and not _has_ignored_request(node)
        for node in asked
    )


def _has_ignored_request(node: Node) -> bool:
    """Return whether a node still took steps long after it was asked to stop."""
    due_at = node.interrupted_at + OBEYING_S
    steps = {point.step for point in node.history if point.at > due_at and point.training}
    return len(steps - {None}) > 1
