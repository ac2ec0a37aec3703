"""Describes a live job as the document that `status` shows."""

from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.pace.steps import StepReading, present_steps
from hangwatch_coordinator.explain.findings import explain
from hangwatch_coordinator.explain.readings import gpu_read_at, is_before_standstill, memory_read_at
from hangwatch_coordinator.export.pace import age_s, as_percent, loss_fields, pace_fields
from hangwatch_coordinator.export.steps import present_phase, step_name
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.documents import JobDocument, NodeDocument, RankDocument
from hangwatch_coordinator.model.evidence import Node
from hangwatch_coordinator.model.findings import Diagnosis, Finding
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.timing import Pace, TimeUse


def job_document(
    diagnosis: Diagnosis, incident_ids: list[str], pace: Pace, now: float
) -> JobDocument:
    job, is_paused = diagnosis.job, diagnosis.state.is_paused
    finding = diagnosis.fault if is_paused or diagnosis.state is State.FAILED else None
    assessments = sorted(diagnosis.assessments, key=lambda assessment: assessment.rank.rank)

    def summary(found: Finding | None) -> str | None:
        return explain(found, job).summary if found else None

    return {
        "id": job.id,
        "name": job.name,
        "attempt": job.attempt,
        "state": diagnosis.state,
        "world_size": job.world_size,
        "summary": summary(finding),
        "paused_s": round(now - finding.since, 1) if finding and is_paused else None,
        "waited_for": finding.blamed if finding and is_paused else [],
        "memory_warning": summary(diagnosis.growth),
        "slow_warning": summary(diagnosis.any_slowdown),
        "timeout_warning": summary(diagnosis.near_timeout),
        "desync_warning": summary(diagnosis.desync),
        "step_name": step_name(diagnosis.step_key),
        **pace_fields(pace, now),
        "whole_run": {"steps": pace.steps, **loss_fields(pace.whole_run)},
        "incidents": incident_ids,
        "nodes": [_node(node, now) for node in sorted(job.nodes, key=lambda node: node.ranks)],
        "ranks": rank_documents(diagnosis, assessments, now),
    }


def rank_documents(
    diagnosis: Diagnosis, chosen: Sequence[Assessment], now: float
) -> list[RankDocument]:
    """Describe some of a job's ranks, in the order in which they are given."""
    steps = present_steps(diagnosis.assessments)
    uses = {time.rank: time.use for time in diagnosis.job.timing.times}
    return [
        _rank(each, steps.get(each.rank.rank), uses.get(each.rank.rank), now) for each in chosen
    ]


def _node(node: Node, now: float) -> NodeDocument:
    memory = node.memory
    return {
        "name": node.name,
        "silent_for_s": round(now - node.heard_at, 1) if node.silent else None,
        "memory_scope": memory.scope if memory else None,
        "memory_limit_bytes": memory.limit_bytes if memory else None,
        "memory_used_bytes": memory.used_bytes if memory else None,
        "memory_age_s": age_s(memory_read_at(node), now) if memory else None,
    }


def _rank(
    assessment: Assessment, step: StepReading | None, use: TimeUse | None, now: float
) -> RankDocument:
    rank, stack = assessment.rank, assessment.stack
    use = None if rank.silent else use  # Shares have no age to be shown with.
    frame = (stack.user_frame or next(iter(stack.frames), None)) if stack else None
    return {
        "rank": rank.rank,
        "node": rank.node,
        "pid": rank.process.pid,
        "activity": assessment.activity,
        "step": step.value if step else None,
        "step_age_s": age_s(step.at, now) if step else None,
        "phase": present_phase(assessment, now),
        "wait_percent": as_percent(use.waiting) if use else None,
        "data_percent": as_percent(use.loading) if use else None,
        "rss_bytes": None if rank.exit else rank.process.rss_bytes,
        "rss_age_s": None if rank.exit else age_s(rank.observed_at, now),
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "function": frame.function if frame else None,
        "stack_age_s": age_s(assessment.thread.confirmed_at, now) if stack else None,
        "stack_error": rank.process.stack_error or None,
        "calls_error": rank.calls_error or None,
        "gpu_error": next((gpu.error for gpu in rank.gpus if gpu.error), rank.gpu_error or None),
        "gpus": [
            {
                "uuid": gpu.uuid or None,
                "index": gpu.index if gpu.uuid else None,
                "picture": gpu.activity,
                "utilization_percent": gpu.utilization_percent,
                "memory_utilization_percent": gpu.memory_utilization_percent,
                "power_watts": gpu.power_watts,
                "memory_used_bytes": gpu.memory_used_bytes,
                "age_s": age_s(gpu_read_at(gpu, rank), now),
                "is_before_standstill": is_before_standstill(gpu, assessment),
            }
            for gpu in rank.gpus
        ],
    }
