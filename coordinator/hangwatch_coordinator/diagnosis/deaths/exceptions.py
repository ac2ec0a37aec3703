"""Tells a rank's own exception from one that follows from another rank, and describes it."""

from collections.abc import Sequence
from enum import IntEnum

from hangwatch_coordinator.catalog.errors import kind_of_exception
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.blame import blame_first_failure
from hangwatch_coordinator.diagnosis.deaths.ties import fault_signature, raised_as_early
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import Failure, Job, Rank
from hangwatch_coordinator.model.findings import Culprit, UncaughtException
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Cause, Kind

_STOPPED = (ErrorKind.INTERRUPTED, ErrorKind.TOLD_TO_STOP)
_OF_A_HANG = (ErrorKind.TIMED_OUT, ErrorKind.CALLS_DIFFER)
"""These end a hang or prevent one. Like a rank's own errors, they count by when they came."""
_LOOP_ENDS = ("StopIteration", "StopAsyncIteration", "GeneratorExit")


class Standing(IntEnum):
    """How near a rank's failure is to the root cause. The nearest is blamed, whenever it came."""

    OWN = 0
    PASSED_ON = 1
    """A library raised another rank's error here."""
    LOST_WHILE_HANDLING = 2
    """It lost a peer while it handled an error of its own, which may or may not have been fatal."""
    LOST_CONNECTION = 3
    """It lost a connection, which may be to a peer or to some server."""
    LOST_PEER = 4
    STOPPED = 5
    """Its launcher stopped it after another rank had failed."""


_STANDINGS = {
    ErrorKind.OTHER_LOST_CONNECTION: Standing.LOST_CONNECTION,
    ErrorKind.LOST_PEER: Standing.LOST_PEER,
}


def can_be_root_cause(kind: ErrorKind) -> bool:
    """Return whether an error of this kind may tell more than what other processes did."""
    return kind not in (*_OF_A_HANG, *_STOPPED, ErrorKind.LOST_PEER)


def standing_of(failure: Failure) -> Standing:
    """Return how near an exception is to the root cause, by itself and by what led to it."""
    own = _standing_alone(failure)
    if failure.cause is None:
        return own
    earlier = _standing_alone(failure.cause)
    if own is Standing.OWN:  # It may only wrap another rank's failure.
        return earlier if earlier in (Standing.PASSED_ON, Standing.LOST_PEER) else own
    is_error = not (is_loop_end(failure.cause) or _is_stop(failure.cause))
    if own is Standing.LOST_PEER and earlier <= Standing.PASSED_ON and is_error:
        return Standing.PASSED_ON if earlier else Standing.LOST_WHILE_HANDLING
    return own


def is_loop_end(failure: Failure) -> bool:
    """Return whether an exception only ends an iteration, so that handling it shows no fault."""
    return failure.text.startswith(_LOOP_ENDS)


def has_lost_connection(failure: Failure | None) -> bool:
    return failure is not None and standing_of(failure) >= Standing.LOST_WHILE_HANDLING


def is_own_error(failure: Failure | None) -> bool:
    """Return whether an exception is the rank's own, and not its answer to a request to stop."""
    if failure is None or standing_of(failure) > Standing.PASSED_ON:
        return False
    return not _is_stop(failure) and not is_ctrl_c(failure)


def is_ctrl_c(failure: Failure | None) -> bool:
    """Return whether an exception is a KeyboardInterrupt, or was raised while handling one."""
    chain = (failure, failure.cause) if failure else ()
    return any(each and kind_of_exception(each.text) is ErrorKind.INTERRUPTED for each in chain)


def describe_exception(job: Job, failed: Sequence[Rank], since: float) -> UncaughtException:
    """Return the death that began with the uncaught exception of the first of the failed ranks."""
    raised = [(rank, rank.uncaught) for rank in failed if rank.uncaught]
    first, last = raised[0]
    standing, failure = standing_of(last), _telling(last)
    signature, frame = fault_signature(failure.text, failure.stack), user_frame_of(failure.stack)
    alike, passed_to, as_early = [], [], []
    for rank, other in raised:
        if (other_standing := standing_of(other)) is Standing.PASSED_ON:
            passed_to.append(rank.rank)
        elif rank is first or other_standing is not Standing.OWN or standing is not Standing.OWN:
            continue
        elif fault_signature(other.text, other.stack) == signature:
            alike.append(rank)
        elif raised_as_early(other, last):
            as_early.append(rank.rank)
    if standing is Standing.PASSED_ON:
        blamed = [rank for rank in job.ranks if rank.rank in failure.raised_by]
    else:
        blamed = [first, *alike] if len(alike) + 1 == job.world_size else [first]
    # After the first exit, it may be from a handler of the launcher's SIGTERM.
    is_proven = standing is Standing.OWN and not as_early and last.at < since + limits.NOTICING_S
    culprits, confidence = blame_first_failure(
        job,
        [Culprit(rank, rank.process.pid, frame) for rank in blamed],
        is_proven=is_proven,
        may_be_victim=standing is Standing.LOST_PEER or not blamed,
    )
    return UncaughtException(
        kind=Kind.DEATH,
        cause=Cause.EXIT,
        confidence=confidence,
        culprits=culprits,
        since=since,
        failure=failure,
        led_to=None if failure is last else last,
        alike=[rank.rank for rank in alike],
        passed_to=passed_to,
        as_early=as_early,
    )


def _standing_alone(failure: Failure) -> Standing:
    if failure.is_passed_on:
        return Standing.PASSED_ON
    return _STANDINGS.get(kind_of_exception(failure.text), Standing.OWN)


def _is_stop(failure: Failure) -> bool:
    return kind_of_exception(failure.text) in _STOPPED


def _telling(failure: Failure) -> Failure:
    """Return the exception of a chain that says why the rank failed."""
    is_own_standing = standing_of(failure) is _standing_alone(failure)
    return failure if is_own_standing or failure.cause is None else failure.cause
