"""Decides whether an error line of a log, such as an Xid or a warning of NCCL, explains a fault."""

from hangwatch_coordinator.catalog.errors import DOUBTS, ERRORS, precedence
from hangwatch_coordinator.catalog.errors.gpus import SYMPTOMS
from hangwatch_coordinator.catalog.errors.peers import VAGUE_NCCL_ERRORS
from hangwatch_coordinator.diagnosis.deaths.error import error_of
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import Finding, NoHangShown
from hangwatch_coordinator.model.saved import ErrorLine, SavedJob
from hangwatch_coordinator.model.terms import FaultOf, Kind

_ORDER = {error: place for place, error in enumerate(ERRORS)}


def explaining_lines(finding: Finding, job: Job) -> list[ErrorLine]:
    """Return the lines of the one error that says more than the finding's own, or bears it out.

    A broken GPU explains whatever failed on a GPU. Other lines explain only what is unexplained.
    """
    if not isinstance(job, SavedJob) or isinstance(finding, NoHangShown):
        return []
    own = error_of(finding, job)
    is_vague = own.fault_of is FaultOf.UNKNOWN or own in VAGUE_NCCL_ERRORS
    is_open = is_vague and finding.kind is not Kind.DEADLOCK
    # A job that hangs on a broken GPU is in the end stopped, by a person or at its time limit.
    may_follow_from_machine = own in SYMPTOMS or own.fault_of is FaultOf.SCHEDULER
    errors = [
        error
        for error in (line.error for line in job.error_lines)
        if error is own
        or (is_open and error.cause)
        or (may_follow_from_machine and error.fault_of is FaultOf.MACHINE)
    ]
    best = min(
        errors, key=lambda error: (precedence(error), _ORDER.get(error, len(_ORDER))), default=None
    )
    doubt = DOUBTS.get(best or own)
    best = doubt if any(line.error is doubt for line in job.error_lines) else best
    return [line for line in job.error_lines if line.error is best]
