"""The whole diagnosis, for live jobs and saved ones alike. It is a pure function."""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.diagnosis.deaths.death import find_death
from hangwatch_coordinator.diagnosis.deaths.growth import find_growth, may_reach_limit
from hangwatch_coordinator.diagnosis.deaths.intended_exits import were_dismissed
from hangwatch_coordinator.diagnosis.hangs.hang import Standstill
from hangwatch_coordinator.diagnosis.hangs.setup_time import allow_for_setup
from hangwatch_coordinator.diagnosis.hangs.snapshot import assess_by_snapshots, limit_to_snapshot
from hangwatch_coordinator.diagnosis.hangs.standing_calls import find_hang_by_counts
from hangwatch_coordinator.diagnosis.pace.slowdown import find_slowdown
from hangwatch_coordinator.diagnosis.ranks.assess import assess_ranks
from hangwatch_coordinator.diagnosis.ranks.idleness import assess_idleness
from hangwatch_coordinator.diagnosis.ranks.progress import choose_step
from hangwatch_coordinator.model.assessment import Detail
from hangwatch_coordinator.model.evidence import NEVER, Job, Rank
from hangwatch_coordinator.model.findings import Diagnosis, Finding, MemoryGrowth
from hangwatch_coordinator.model.terms import Activity, Kind, State
from hangwatch_coordinator.model.thresholds import Thresholds

_STARTING_S = 120.0
"""A job that has not trained yet counts as starting for this long."""
_COMPARED_NODES = 32


def diagnose(job: Job, thresholds: Thresholds, now: float) -> Diagnosis:
    step_key = choose_step(job.ranks)
    assessments = assess_ranks(job, step_key)
    if job.is_snapshot:
        assess_by_snapshots(assessments)
    assess_idleness(assessments, thresholds)
    heard = [rank for rank in job.ranks if not rank.silent]
    is_over = bool(heard) and all(rank.exit for rank in heard)
    is_suspended = _is_suspended(heard)
    death, is_cancelled = (None, True) if were_dismissed(job, now) else find_death(job, now)
    hang, stuck_since, wanted = Standstill()
    if not is_cancelled and not is_suspended:
        limits = allow_for_setup(job, assessments, thresholds)
        hang, stuck_since, wanted = find_hang_by_counts(job, assessments, limits, now)
    fault: Finding | None = death or hang
    if job.is_snapshot:
        fault = limit_to_snapshot(fault, assessments)
    growth = None if death or is_cancelled or is_over else _soonest_growth(job)
    has_idle = any(each.activity is Activity.IDLE for each in assessments)
    slowdown = (
        None if death or is_cancelled or is_over or has_idle else find_slowdown(job, thresholds)
    )
    findings = tuple(filter(None, (fault, growth, slowdown)))
    state = State.SUSPENDED if is_suspended and not death else State.RUNNING
    diagnosis = Diagnosis(
        job, thresholds, now, state, assessments, findings, step_key, stuck_since, is_over, wanted
    )
    return diagnosis if state is State.SUSPENDED else replace(diagnosis, state=_state(diagnosis))


def _is_suspended(ranks: Sequence[Rank]) -> bool:
    """A scheduler or Ctrl-Z stops every rank. An agent that was stopped with them is silent."""
    living = (rank.process.main_thread.state == "T" for rank in ranks if not rank.exit)
    return next(living, False) and all(living)


def _soonest_growth(job: Job) -> MemoryGrowth | None:
    # Nodes leak alike, so a few of those nearest to their limit stand for all.
    growing = [node for node in job.nodes if may_reach_limit(node)]
    growing.sort(key=lambda n: n.memory.limit_bytes - n.memory.used_bytes if n.memory else 0)
    ranks = {rank.rank: rank for rank in job.ranks} if growing else {}
    findings = filter(None, (find_growth(node, ranks) for node in growing[:_COMPARED_NODES]))
    return min(findings, key=lambda finding: finding.seconds_left, default=None)


def _state(diagnosis: Diagnosis) -> State:
    job, fault, assessments = diagnosis.job, diagnosis.fault, diagnosis.assessments
    if fault and fault.kind is Kind.DEATH:
        return State.FAILED
    if all(r.silent or r.exit for r in job.ranks) and any(r.silent for r in job.ranks):
        return State.UNKNOWN
    if diagnosis.is_over:
        return State.FAILED if any(node.killed for node in job.nodes) else State.FINISHED
    if fault and fault.is_due:
        return State.DEADLOCKED if fault.kind is Kind.DEADLOCK else State.STALLED
    if {each.activity for each in assessments} - {Activity.GONE} == {Activity.IDLE}:
        return State.IDLE
    if (fault or len(assessments) < job.world_size) and _is_starting(diagnosis):
        return State.STARTING
    is_anyone_still = any(a.activity not in (Activity.WORKING, Activity.IDLE) for a in assessments)
    is_paused = fault and diagnosis.stuck_since is not None and is_anyone_still
    return State.WAITING if is_paused else State.RUNNING


def _is_starting(diagnosis: Diagnosis) -> bool:
    job = diagnosis.job
    return (
        diagnosis.now - job.known_since < _STARTING_S
        and not any(rank.healthy_samples or rank.collective_at > NEVER for rank in job.ranks)
        and all(
            each.detail is Detail.IN_SETUP or each.activity is Activity.WORKING
            for each in diagnosis.assessments
        )
    )
