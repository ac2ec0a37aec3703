"""The first failure of a job, apart from all that followed from it."""

import signal
from collections.abc import Mapping, Sequence
from typing import Literal

from hangwatch_coordinator.diagnosis import frames
from hangwatch_coordinator.diagnosis.explain_failure import (
    KNOCK_ON_S,
    PEER_ERROR,
    SETTLE_S,
    exit_of,
    explain_failure,
    worker_crashes,
)
from hangwatch_coordinator.diagnosis.finding import Culprit, Finding
from hangwatch_coordinator.diagnosis.oom import explain_oom, infer_oom
from hangwatch_coordinator.evidence import NEVER, Job, Part, Rank
from hangwatch_coordinator.wording import agree, ranks_phrase, sentence

_SILENCE_S = 3.0
_REQUESTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Death = Finding | Literal["cancelled"] | None


def find_death(job: Job, now: float) -> Death:
    ended = [rank for rank in job.ranks if rank.exit or rank.child_exits]
    silent = [part for part in job.parts if part.silent]
    if not ended and not silent:
        return None
    if any(part.killed for part in job.parts):
        return "cancelled"
    ranks = {rank.rank: rank for rank in job.ranks}
    parts = {number: part for part in job.parts for number in part.ranks}
    failed = _failed(job, ended)
    finding = _oom(job, ended, failed, parts, ranks) or _with_the_agent(
        job, silent, failed, ranks, now
    )
    if finding is None and failed:
        if _is_cancel(job, failed[0]):
            return "cancelled"
        finding = explain_failure(job, failed, ended, parts.get(failed[0].rank))
    if finding is None:
        return None
    everyone = len(job.ranks) == job.world_size and all(rank.exit for rank in job.ranks)
    finding.is_due = finding.is_due and (everyone or now - finding.since >= SETTLE_S)
    blamed = {culprit.rank.rank for culprit in finding.culprits}
    later = [
        rank.rank
        for rank in failed
        if rank.rank not in blamed and exit_of(rank).at >= finding.since
    ]
    if later:
        finding.observed.append(
            sentence(
                f"{ranks_phrase(later)} failed or {agree(len(later), 'was', 'were')} stopped "
                "afterwards"
            )
        )
    return finding


def _failed(job: Job, ended: Sequence[Rank]) -> list[Rank]:
    """The ranks that failed, the first one first."""
    gone = [rank for rank in ended if rank.exit]
    failed = [
        rank for rank in gone if exit_of(rank).code or (rank.failure and rank.failure.uncaught)
    ]
    # An unknown status is a failure only if what followed shows that something failed.
    last_at = min((exit_of(rank).at for rank in failed), default=None)
    launcher_failed = any(part.launcher_exit_code for part in job.parts)
    unknown = [
        rank
        for rank in gone
        if exit_of(rank).code is None and not (rank.failure and rank.failure.uncaught)
    ]
    if last_at is not None:
        failed += [rank for rank in unknown if last_at - KNOCK_ON_S < exit_of(rank).at < last_at]
    elif launcher_failed:
        failed += unknown

    earliest = min((exit_of(rank).at for rank in failed), default=NEVER)

    def order(rank: Rank) -> tuple[bool, bool, float, int]:
        raised = rank.failure if rank.failure and rank.failure.uncaught else None
        secondary = raised is not None and bool(PEER_ERROR.search(raised.text))
        signs = [crash.at for crash in worker_crashes(rank)] + ([raised.at] if raised else [])
        stopped = (
            exit_of(rank).code == -signal.SIGTERM and exit_of(rank).at > earliest and not signs
        )
        return stopped, secondary, min([exit_of(rank).at, *signs]), rank.process.pid

    # A rank that has raised is slow to exit, and may be overtaken by the peers that it took down.
    return sorted(failed, key=order)


def _is_cancel(job: Job, first: Rank) -> bool:
    code = exit_of(first).code or 0
    number = -code if code < 0 else code - 128
    if any(
        p.interrupted or (p.launcher_stack and frames.shows_cancel(p.launcher_stack))
        for p in job.parts
    ):
        return True
    if first.failure and first.failure.text.startswith("KeyboardInterrupt"):
        return True
    if worker_crashes(first):
        return False
    return number in _REQUESTS and not (code == -signal.SIGTERM and exit_of(first).alone)


def _oom(
    job: Job,
    ended: Sequence[Rank],
    failed: Sequence[Rank],
    parts: Mapping[int, Part],
    ranks: Mapping[int, Rank],
) -> Finding | None:
    kills = [
        (killed, rank)
        for rank in ended
        for killed in (rank.exit, *rank.child_exits)
        if killed and killed.is_oom and killed.at > job.deaths_after and rank.rank in parts
    ]
    if not kills:
        return None
    killed, victim = min(kills, key=lambda kill: kill[0].at)
    # A large process takes seconds to die, so its peers may be seen to fail first.
    if failed and exit_of(failed[0]).at < killed.at - 5:
        return None
    return explain_oom(victim, killed, parts[victim.rank], ranks)


def _with_the_agent(
    job: Job, silent: Sequence[Part], failed: Sequence[Rank], ranks: Mapping[int, Rank], now: float
) -> Finding | None:
    """A node that fell silent, where there is more to go on than the silence."""
    for part in sorted(silent, key=lambda part: part.heard_at):
        lost = [ranks[number] for number in part.ranks if number in ranks and ranks[number].silent]
        if (
            not lost
            or part.heard_at < job.deaths_after
            or (failed and exit_of(failed[0]).at < part.heard_at)
        ):
            continue
        went_on = any(rank.collective_at > part.heard_at + _SILENCE_S for rank in job.ranks)
        finding = None if went_on else infer_oom(part, ranks)
        if finding is not None:
            has_witness = len(lost) < len(job.ranks) and not failed
            finding.is_due = now - part.heard_at >= _SILENCE_S * (2 if has_witness else 1)
            return finding
        if failed and not went_on and exit_of(failed[0]).at - part.heard_at < KNOCK_ON_S:
            culprits = [Culprit(rank, rank.process.pid, None) for rank in lost]
            return Finding(
                "death",
                "node_lost",
                "likely",
                culprits,
                part.heard_at,
                summary=f"Node {part.node} fell silent, agent included, just before rank "
                f"{failed[0].rank} failed. That it took the job down is inferred.",
                next=["Check whether the node or its container went down, and why."],
                part=part,
            )
    return None
