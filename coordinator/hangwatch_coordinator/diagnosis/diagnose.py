"""Diagnoses a job, whether it is live or saved. The diagnosis is a pure function."""

from collections.abc import Mapping
from dataclasses import replace

from hangwatch_coordinator.diagnosis.calls.collectives import records_of
from hangwatch_coordinator.diagnosis.deaths.death import find_death
from hangwatch_coordinator.diagnosis.deaths.growth import find_growth, may_reach_limit
from hangwatch_coordinator.diagnosis.deaths.intended_exits import were_dismissed
from hangwatch_coordinator.diagnosis.deaths.outcome import is_out_of_sight, outcome_of
from hangwatch_coordinator.diagnosis.desync.verdict import find_desync
from hangwatch_coordinator.diagnosis.hangs.hang import HangDiagnosis, find_hang
from hangwatch_coordinator.diagnosis.hangs.limits import STARTING_S
from hangwatch_coordinator.diagnosis.hangs.near_timeout import find_near_timeout
from hangwatch_coordinator.diagnosis.hangs.wait_graph import build_wait_graph, prove_waits
from hangwatch_coordinator.diagnosis.pace.job_slowdown import find_job_slowdown
from hangwatch_coordinator.diagnosis.pace.slowdown import find_slowdown
from hangwatch_coordinator.diagnosis.ranks.assess import assess_ranks, assess_without_records
from hangwatch_coordinator.diagnosis.ranks.progress import choose_step, was_seen_training
from hangwatch_coordinator.diagnosis.saved.verdict import verdict_on_saved
from hangwatch_coordinator.model.assessment import Assessment, Detail, FirstAssessments
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import Diagnosis, Finding, MemoryGrowth
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.runs import Outcome
from hangwatch_coordinator.model.saved import SavedJob
from hangwatch_coordinator.model.terms import Activity, Kind, State
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.model.waits import WaitGraph

_COMPARED_NODES = 32
"""Nodes leak alike, so this many of those nearest to their memory limit stand for all."""


def diagnose(job: Job, thresholds: Thresholds, now: float) -> Diagnosis:
    """Return the state of a job, the assessment of each of its ranks, and what is wrong with it."""
    step_key, records = choose_step(job.ranks), records_of(job)
    assessments, graph = _assess(assess_without_records(job, step_key, thresholds), records)
    have_exited = (rank.exit is not None for rank in job.ranks if not rank.silent)
    is_over = next(have_exited, False) and all(have_exited)
    is_suspended = job.is_suspended
    is_dismissed = were_dismissed(job, now)
    death, is_cancelled = (None, False) if is_dismissed else find_death(job, now)
    hang, stuck_since, wanted = (
        HangDiagnosis()
        if is_dismissed or is_cancelled or is_suspended
        else find_hang(job, assessments, graph, records, thresholds, now)
    )
    fault: Finding | None = death or hang
    if isinstance(job, SavedJob):
        fault = verdict_on_saved(job, fault, assessments, graph)
    warnings: list[Finding | None] = []
    if not (death or is_dismissed or is_cancelled or is_over):
        has_idle = Activity.IDLE in [each.activity for each in assessments]
        slowdown = (
            None
            if has_idle
            else find_slowdown(job, thresholds) or find_job_slowdown(job, thresholds)
        )
        near_timeout = None if job.is_snapshot else find_near_timeout(hang)
        warnings = [_soonest_growth(job), slowdown, near_timeout]
    findings = tuple(filter(None, (fault, *warnings, find_desync(job, job.suspicion))))
    state = State.SUSPENDED if is_suspended and not death else State.RUNNING
    diagnosis = Diagnosis(
        job,
        thresholds,
        now,
        state,
        assessments,
        findings,
        step_key,
        stuck_since,
        is_over,
        outcome_of(job, fault, is_over=is_over, is_cancelled=is_cancelled),
        wanted,
        graph,
    )
    return diagnosis if state is State.SUSPENDED else replace(diagnosis, state=_state(diagnosis))


def _assess(
    views: FirstAssessments, records: Mapping[int, Record]
) -> tuple[list[Assessment], WaitGraph]:
    """Return the assessment of each rank, and the graph of who waits for whom.

    Call counts that have stopped mean a wait only if the records confirm it. So the graph is first
    built as if all such ranks waited. Those whose wait it does not confirm are then taken out of
    it, and keep the assessment from their other readings.
    """
    graph = build_wait_graph(views.assuming_counted_waits(), records)
    proof = prove_waits(graph, views)
    unproven = {number for number in views.by_counts if number not in proof.waiting}
    return assess_ranks(views, proof), graph.without(unproven)


def _soonest_growth(job: Job) -> MemoryGrowth | None:
    """Return the growth of memory that will reach its node's limit first, if any will."""
    growing = [node for node in job.nodes if may_reach_limit(node)]
    growing.sort(key=lambda n: n.memory.limit_bytes - n.memory.used_bytes if n.memory else 0)
    ranks = {rank.rank: rank for rank in job.ranks} if growing else {}
    findings = filter(None, (find_growth(node, ranks) for node in growing[:_COMPARED_NODES]))
    return min(findings, key=lambda finding: finding.seconds_left, default=None)


def _state(diagnosis: Diagnosis) -> State:
    """Return the state to show for a job that is not suspended."""
    job, fault, assessments = diagnosis.job, diagnosis.fault, diagnosis.assessments
    if fault and fault.kind is Kind.DEATH:
        return State.FAILED
    if is_out_of_sight(job):
        return State.UNKNOWN
    if diagnosis.is_over:
        return State.FAILED if diagnosis.outcome is Outcome.HUNG else State.FINISHED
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
    """Return whether a job is new, has not trained yet, and has only ranks that set up or work."""
    job = diagnosis.job
    return (
        diagnosis.now - job.known_since < STARTING_S
        and not any(was_seen_training(rank) or rank.collective_at > NEVER for rank in job.ranks)
        and all(
            each.detail is Detail.IN_SETUP or each.activity is Activity.WORKING
            for each in diagnosis.assessments
        )
    )
