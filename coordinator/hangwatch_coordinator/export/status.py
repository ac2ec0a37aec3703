"""Describes a live job as the document that `status` shows."""

from hangwatch_coordinator.explain.findings import explain
from hangwatch_coordinator.export.steps import step_fields, step_name
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.documents import (
    JobDocument,
    LossFields,
    NodeDocument,
    RankDocument,
    StepFields,
)
from hangwatch_coordinator.model.evidence import NEVER, Node
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.timing import Balance, Pace, TimeUse


def job_document(
    diagnosis: Diagnosis, incident_ids: list[str], pace: Pace, now: float
) -> JobDocument:
    job, is_paused = diagnosis.job, diagnosis.state.is_paused
    finding = diagnosis.fault if is_paused or diagnosis.state is State.FAILED else None
    assessments = sorted(diagnosis.assessments, key=lambda assessment: assessment.rank.rank)
    rate, uses = pace.steps_per_second, {time.rank: time.use for time in job.timing.times}
    steps = step_fields(diagnosis, now)
    return {
        "id": job.id,
        "name": job.name,
        "attempt": job.attempt,
        "state": diagnosis.state,
        "world_size": job.world_size,
        "summary": explain(finding, job).summary if finding else None,
        "paused_s": round(now - finding.since, 1) if finding and is_paused else None,
        "waited_for": finding.blamed if finding and is_paused else [],
        "memory_warning": explain(diagnosis.growth, job).summary if diagnosis.growth else None,
        "slow_warning": explain(diagnosis.slowdown, job).summary if diagnosis.slowdown else None,
        "step_name": step_name(diagnosis.step_key),
        "steps_per_second": rate if rate is None else float(f"{rate:.3g}"),
        **_loss(pace.balance),
        "whole_run": {"steps": pace.steps, **_loss(pace.whole_run)},
        "incidents": incident_ids,
        "nodes": [_node(node, now) for node in sorted(job.nodes, key=lambda node: node.ranks)],
        "ranks": [
            _rank(each, steps[each.rank.rank], uses.get(each.rank.rank), now)
            for each in assessments
        ],
    }


def _loss(balance: Balance) -> LossFields:
    lost = balance.lost
    return {"lost_percent": lost and _percent(lost), "lost_to": sorted(balance.laggards)}


def _percent(share: float) -> float:
    return round(100 * share, 1)


def _node(node: Node, now: float) -> NodeDocument:
    memory = node.memory
    return {
        "name": node.name,
        "silent_for_s": round(now - node.heard_at, 1) if node.silent else None,
        "memory_scope": memory.scope if memory else None,
        "memory_limit_bytes": memory.limit_bytes if memory else None,
        "memory_used_bytes": memory.used_bytes if memory else None,
    }


def _rank(
    assessment: Assessment, step: StepFields, use: TimeUse | None, now: float
) -> RankDocument:
    rank, stack = assessment.rank, assessment.stack
    frame = (stack.user_frame or next(iter(stack.frames), None)) if stack else None
    seen_at = assessment.thread.confirmed_at
    return {
        "rank": rank.rank,
        "node": rank.node,
        "pid": rank.process.pid,
        "activity": assessment.activity,
        **step,
        "wait_percent": _percent(use.waiting) if use else None,
        "data_percent": _percent(use.loading) if use else None,
        "rss_bytes": None if rank.exit else rank.process.rss_bytes,
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "function": frame.function if frame else None,
        "stack_age_s": round(now - seen_at, 1) if stack and seen_at > NEVER else None,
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
            }
            for gpu in rank.gpus
        ],
    }
