"""Finds the death of a job: its first failure, apart from all that followed from it."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog.errors import kind_of_exception
from hangwatch_coordinator.catalog.meaning import shows_cancel
from hangwatch_coordinator.diagnosis.deaths import limits
from hangwatch_coordinator.diagnosis.deaths.first_failure import (
    STOP_SIGNALS,
    describe_first_failure,
    exit_of,
    failed_in_order,
    worker_crashes,
)
from hangwatch_coordinator.diagnosis.deaths.oom import describe_oom, infer_oom
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.evidence import NEVER, Job, Node, Rank
from hangwatch_coordinator.model.findings import Culprit, Death, NodeLoss, OomKill
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind


def find_death(job: Job, now: float) -> tuple[Death | None, bool]:
    """Return the job's death if it has one, and whether it was instead ended on purpose."""
    ended = [rank for rank in job.ranks if rank.exit or rank.child_exits]
    silent = [node for node in job.nodes if node.silent]
    if not ended and not silent:
        return None, False
    if any(node.killed for node in job.nodes):
        return None, True
    ranks = {rank.rank: rank for rank in job.ranks}
    nodes = {number: node for node in job.nodes for number in node.ranks}
    failed = failed_in_order(job, ended)
    death = _first_oom_kill(job, ended, failed, nodes, ranks) or _death_of_silent_node(
        job, silent, failed, ranks, now
    )
    if death is None:
        if not failed or _was_cancelled(job, failed[0]):
            return None, bool(failed)
        death = describe_first_failure(job, failed, ended, nodes.get(failed[0].rank))
    everyone = len(job.ranks) == job.world_size and all(rank.exit for rank in job.ranks)
    is_due = death.is_due and (everyone or now - death.since >= limits.SETTLE_S)
    named = {*death.blamed, *([death.victim.rank] if isinstance(death, OomKill) else [])}
    later = [r.rank for r in failed if r.rank not in named and exit_of(r).at >= death.since]
    return replace(death, is_due=is_due, failed_later=later), False


def _was_cancelled(job: Job, first: Rank) -> bool:
    """Return whether the first rank to end was only obeying a request to stop the whole job."""
    code = exit_of(first).code or 0
    number = -code if code < 0 else code - 128
    if any(node.interrupted or shows_cancel(node.launcher_stack) for node in job.nodes):
        return True
    if first.failure and kind_of_exception(first.failure.text) is ErrorKind.INTERRUPTED:
        return True
    if worker_crashes(first):
        return False
    return number in STOP_SIGNALS and not (code == -signal.SIGTERM and exit_of(first).alone)


def _first_oom_kill(
    job: Job,
    ended: Sequence[Rank],
    failed: Sequence[Rank],
    nodes: Mapping[int, Node],
    ranks: Mapping[int, Rank],
) -> Death | None:
    """Return the earliest OOM kill of a rank or its child, unless a rank had failed before it."""
    kills = [
        (killed, rank)
        for rank in ended
        for killed in (rank.exit, *rank.child_exits)
        if killed and killed.is_oom and killed.at > job.deaths_after and rank.rank in nodes
    ]
    if not kills:
        return None
    killed, victim = min(kills, key=lambda kill: kill[0].at)
    if failed and exit_of(failed[0]).at < killed.at - limits.SLOW_DEATH_S:
        return None
    return describe_oom(victim, killed, nodes[victim.rank], ranks)


def _death_of_silent_node(
    job: Job, silent: Sequence[Node], failed: Sequence[Rank], ranks: Mapping[int, Rank], now: float
) -> Death | None:
    """Return the death of a node that fell silent, if its memory or a peer's failure shows one.

    Silence alone proves nothing, since only its agent may have died.
    """
    collective_at = max((rank.collective_at for rank in job.ranks), default=NEVER)
    for node in sorted(silent, key=lambda node: node.heard_at):
        lost = [ranks[number] for number in node.ranks if number in ranks and ranks[number].silent]
        if (
            not lost
            or node.heard_at < job.deaths_after
            or (failed and exit_of(failed[0]).at < node.heard_at)
        ):
            continue
        lost_by = node.heard_at + node.unheard_s
        went_on = collective_at > lost_by + limits.SILENCE_S
        finding = None if went_on else infer_oom(node, ranks)
        if finding is not None:
            has_witness = len(lost) < len(job.ranks) and not failed
            is_due = now - node.heard_at >= limits.SILENCE_S * (2 if has_witness else 1)
            return replace(finding, is_due=is_due)
        if failed and not went_on and exit_of(failed[0]).at - lost_by < limits.KNOCK_ON_S:
            return NodeLoss(
                kind=Kind.DEATH,
                cause=Cause.NODE_LOST,
                confidence=Confidence.LIKELY,
                culprits=tuple(Culprit(rank, rank.process.pid, None) for rank in lost),
                since=node.heard_at,
                node=node,
                first_failed=failed[0],
            )
    return None
