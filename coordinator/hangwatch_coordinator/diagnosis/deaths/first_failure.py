"""Works out which rank failed first, and how."""

import signal
from collections.abc import Sequence

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.blame import blame_first_failure
from hangwatch_coordinator.diagnosis.deaths.exceptions import (
    Standing,
    describe_exception,
    has_lost_connection,
    standing_of,
)
from hangwatch_coordinator.diagnosis.deaths.exit_codes import STOPPED_CODES, VICTIM_CODES
from hangwatch_coordinator.diagnosis.deaths.ties import exited_as_early
from hangwatch_coordinator.diagnosis.ranks.dependencies import is_data_worker
from hangwatch_coordinator.diagnosis.ranks.progress import called_at
from hangwatch_coordinator.model.collectives import MadeCall
from hangwatch_coordinator.model.evidence import Exit, Job, Node, OomVerdict, Rank
from hangwatch_coordinator.model.findings import Crash, Culprit, Death, EarlyExit
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind, Wait
from hangwatch_proto.exit_codes import codes_of


def exit_of(rank: Rank) -> Exit:
    """Return the exit of a rank that is known to have ended."""
    assert rank.exit is not None
    return rank.exit


def failed_at(rank: Rank) -> float:
    """Return when a failed rank first showed it. A rank that has raised is slow to exit."""
    signs = (rank.exit, rank.uncaught, *worker_crashes(rank))
    return min(sign.at for sign in signs if sign)


def failed_in_order(job: Job, ended: Sequence[Rank]) -> list[Rank]:
    """Return the ranks that failed, with the likeliest cause of the others' failures first.

    Once one of them has exited, they include those that have raised and are still on their way out.
    """
    gone = [rank for rank in ended if rank.exit]
    failed = [rank for rank in gone if exit_of(rank).code or rank.uncaught]
    # An unknown status is a failure only if what followed shows that something failed.
    unknown = [rank for rank in gone if exit_of(rank).code is None and not rank.uncaught]
    if failed:
        first_at = min(exit_of(rank).at for rank in failed)
        failed += [r for r in unknown if first_at - limits.KNOCK_ON_S < exit_of(r).at < first_at]
    elif any(node.launcher_exit_code for node in job.nodes):
        failed += unknown
    if not failed:
        return []
    earliest = min(exit_of(rank).at for rank in failed)
    failed += [rank for rank in job.ranks if rank.failure and _is_on_its_way_out(rank)]

    def order(rank: Rank) -> tuple[Standing, float, int, int]:
        stage = _stage(rank.exit) if rank.exit else 1
        return _standing(rank, earliest), failed_at(rank), stage, rank.process.pid

    return sorted(failed, key=order)


def _is_on_its_way_out(rank: Rank) -> bool:
    """Return whether a living rank has raised, and no other thread of it has trained on since."""
    raised = None if rank.exit else rank.uncaught
    return raised is not None and called_at(rank) < raised.at + limits.KNOCK_ON_S


def _standing(rank: Rank, earliest_exit_at: float) -> Standing:
    if worker_crashes(rank):
        return Standing.OWN
    if rank.uncaught:
        return standing_of(rank.uncaught)
    code, later_s = exit_of(rank).code, exit_of(rank).at - earliest_exit_at
    was_killed = code == -signal.SIGKILL and later_s > limits.SLOW_DEATH_S
    was_stopped = code in codes_of(signal.SIGTERM) and later_s > 0
    return Standing.STOPPED if was_stopped or was_killed else Standing.OWN


def _stage(ending: Exit) -> int:
    """Return the usual place of an exit among others that were seen at the same moment.

    A crash comes first, then the errors of its peers, and then the launcher stops the rest.
    """
    code = ending.code or 0
    return 2 if code in STOPPED_CODES else int(code > 0)


def describe_first_failure(
    job: Job, failed: Sequence[Rank], ended: Sequence[Rank], node: Node | None
) -> Death:
    """Return the death that began with the first of the failed ranks, or shortly before it."""
    first = failed[0]
    crashes, first_exit_at = worker_crashes(first), min(r.exit.at for r in failed if r.exit)
    if earlier := _early_exit(job, first, ended):
        return earlier
    if first.uncaught and not crashes:
        return describe_exception(job, failed, first_exit_at)
    own = exit_of(first)
    dead = crashes[0] if crashes else own
    is_signal = dead.code is not None and dead.code < 0
    as_early = [rank for rank in failed[1:] if exited_as_early(rank.exit, dead)]
    culprit = Culprit(first, dead.pid, user_frame_of(dead.stack or own.stack))
    culprits, confidence = blame_first_failure(
        job,
        [culprit, *map(_culprit_at_last_stack, as_early)],
        is_proven=_is_surely_its_own_crash(dead),
        may_be_victim=bool(as_early),
    )
    return Crash(
        kind=Kind.DEATH,
        cause=Cause.SIGNAL if is_signal else Cause.EXIT,
        confidence=confidence,
        culprits=culprits,
        since=dead.at,
        exit=dead,
        is_worker=bool(crashes),
        memory=node.memory if node else None,
        peer_calls=_last_calls_of_peers(job, first) if is_in_collective(dead) else (),
    )


def worker_crashes(rank: Rank) -> list[Exit]:
    """Return the exits of the DataLoader workers that took the rank down.

    They also count if its launcher stopped the rank before it could fail.
    """
    ending = rank.exit
    if not rank.child_exits or ending is None or ending.code not in (1, -signal.SIGTERM):
        return []
    return [
        child
        for child in rank.child_exits
        if ending.at - limits.KNOCK_ON_S < child.at < ending.at
        and is_data_worker(child.stack, child.name)
    ]


def is_in_collective(dead: Exit) -> bool:
    """Return whether a process aborted inside a collective, as gloo's do on unequal sizes."""
    is_inside = meaning_of(dead.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
    return dead.code == -signal.SIGABRT and dead.stack_is_exact and is_inside


def _last_calls_of_peers(job: Job, dead: Rank) -> list[MadeCall]:
    """Return the last recorded calls of the other ranks, the most common first."""
    found: dict[tuple[object, ...], MadeCall] = {}
    for rank in job.ranks:
        if rank is not dead and (record := rank.record) and len(record.history):
            call = record.history[record.unfinished[0] if record.unfinished else -1]
            key = call.operation, call.elements, call.dtype, call.place
            found.setdefault(key, MadeCall(call, [])).ranks.append(rank.rank)
    return sorted(found.values(), key=lambda made: -len(made.ranks))


def _is_surely_its_own_crash(dead: Exit) -> bool:
    """Return whether an exit cannot have followed from another rank, or from lack of memory.

    Code 1 is also how a rank ends that has lost a peer. SIGKILL may be the OOM killer's. The rank
    that aborts on a mismatch need not be the one that made it.
    """
    may_be_oom = dead.code == -signal.SIGKILL and dead.oom is not OomVerdict.NO
    return not (dead.code in (None, 1) or may_be_oom or is_in_collective(dead))


def _culprit_at_last_stack(rank: Rank) -> Culprit:
    return Culprit(rank, rank.process.pid, user_frame_of(exit_of(rank).stack))


def _early_exit(job: Job, first: Rank, ended: Sequence[Rank]) -> Death | None:
    """Return the clean exit of some ranks, if their peers then failed for want of them."""
    at = first.exit.at if first.exit else failed_at(first)
    leavers = [
        rank
        for rank in ended
        if rank.exit
        and rank.exit.code == 0
        and at - limits.KNOCK_ON_S < rank.exit.at < at + limits.SETTLE_S
    ]
    if not leavers or not _may_have_missed(job, first, leavers):
        return None
    return EarlyExit(
        kind=Kind.DEATH,
        cause=Cause.EXIT,
        confidence=Confidence.LIKELY,
        culprits=tuple(map(_culprit_at_last_stack, leavers)),
        since=min(at, *(exit_of(rank).at for rank in leavers)),
        first_failed=first,
    )


def _may_have_missed(job: Job, first: Rank, leavers: Sequence[Rank]) -> bool:
    """Return whether a rank failed as one does whose peers have left it."""
    if first.uncaught:
        return has_lost_connection(first.uncaught)
    ending = exit_of(first)
    if ending.code not in VICTIM_CODES:
        return False
    if first.failure:
        return has_lost_connection(first.failure)
    wait = meaning_of(ending.stack).wait
    if ending.stack_is_exact and wait is Wait.EXITING:  # It had finished too.
        return False
    is_recent = ending.stack_at > ending.at - limits.RECENT_STACK_S
    have_just_left = all(exit_of(rank).at > ending.at - limits.JUST_LEFT_S for rank in leavers)
    are_few = len(leavers) * 2 < job.world_size + have_just_left
    return are_few or (is_recent and wait in (Wait.COLLECTIVE, Wait.BACKWARD))
