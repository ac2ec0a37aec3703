"""The whole diagnosis: a pure function, so a saved incident replays."""

from hangwatch_coordinator.diagnosis.assess import Assessment, as_deserter, assess
from hangwatch_coordinator.diagnosis.death import find_death
from hangwatch_coordinator.diagnosis.finding import Diagnosis, Finding, State
from hangwatch_coordinator.diagnosis.growth import find_growth, may_reach_limit
from hangwatch_coordinator.diagnosis.hang import find_hang
from hangwatch_coordinator.diagnosis.steps import choose_step
from hangwatch_coordinator.evidence import NEVER, Job, Thresholds

_STARTING_S = 120.0


def diagnose(job: Job, thresholds: Thresholds, now: float) -> Diagnosis:
    step_key, has_peers = choose_step(job.ranks), job.world_size > 1
    assessments = [assess(rank, step_key, has_peers=has_peers) for rank in job.ranks]
    if any(assessment.activity == "waiting" for assessment in assessments):
        assessments = [as_deserter(a) if a.activity == "working" else a for a in assessments]
    diagnosis = Diagnosis("running", assessments, step_key)
    heard = [rank for rank in job.ranks if not rank.silent]
    diagnosis.is_over = bool(heard) and all(rank.exit for rank in heard)
    death = find_death(job, now)
    if death != "cancelled":
        diagnosis.finding, diagnosis.stuck_since = find_hang(job, assessments, thresholds, now)
    if isinstance(death, Finding):
        diagnosis.finding = death
    elif death is None and not diagnosis.is_over:
        diagnosis.growth = _soonest_growth(job)
    diagnosis.state = _state(job, diagnosis, assessments, now)
    return diagnosis


def _soonest_growth(job: Job) -> Finding | None:
    # Nodes leak alike, so a few of those nearest to their limit stand for all.
    growing = [part for part in job.parts if may_reach_limit(part)]
    growing.sort(key=lambda p: p.memory.limit_bytes - p.memory.used_bytes if p.memory else 0)
    ranks = {rank.rank: rank for rank in job.ranks} if growing else {}
    findings = [finding for part in growing[:32] if (finding := find_growth(part, ranks))]
    return min(findings, key=lambda finding: finding.seconds_left or 0, default=None)


def _state(job: Job, diagnosis: Diagnosis, assessments: list[Assessment], now: float) -> State:
    finding = diagnosis.finding
    if finding and finding.kind == "death":
        return "failed"
    if all(rank.silent or rank.exit for rank in job.ranks) and any(
        rank.silent for rank in job.ranks
    ):
        return "unknown"
    if diagnosis.is_over:
        return "failed" if any(part.killed for part in job.parts) else "finished"
    if finding and finding.is_due:
        return "deadlocked" if finding.kind == "deadlock" else "stalled"
    in_setup = all(a.cause == "setup" or a.activity == "working" for a in assessments)
    has_trained = any(rank.healthy_samples or rank.collective_at > NEVER for rank in job.ranks)
    if (
        now - job.known_since < _STARTING_S
        and not has_trained
        and in_setup
        and (finding or len(assessments) < job.world_size)
    ):
        return "starting"
    return (
        "waiting"
        if finding
        and diagnosis.stuck_since is not None
        and any(a.activity != "working" for a in assessments)
        else "running"
    )
