"""A live job as plain data."""

from hangwatch_coordinator.diagnosis.assess import Assessment
from hangwatch_coordinator.diagnosis.finding import PAUSED_STATES, Diagnosis
from hangwatch_coordinator.evidence import NEVER, Job, Part
from hangwatch_coordinator.report.lines import Document


def job_document(job: Job, diagnosis: Diagnosis, incident_ids: list[str], now: float) -> Document:
    finding = diagnosis.finding if diagnosis.state in (*PAUSED_STATES, "failed") else None
    assessments = sorted(diagnosis.assessments, key=lambda assessment: assessment.rank.rank)
    is_paused = finding is not None and diagnosis.state in PAUSED_STATES
    return {
        "id": job.id,
        "name": job.name,
        "attempt": job.attempt,
        "state": diagnosis.state,
        "world_size": job.world_size,
        "summary": finding.summary if finding else None,
        "paused_s": round(now - finding.since, 1) if finding and is_paused else None,
        "waited_for": sorted(c.rank.rank for c in finding.culprits)
        if finding and is_paused
        else [],
        "memory_warning": diagnosis.growth.summary if diagnosis.growth else None,
        "incidents": incident_ids,
        "nodes": [_node(part, now) for part in sorted(job.parts, key=lambda part: part.ranks)],
        "ranks": [_rank(assessment, now) for assessment in assessments],
    }


def _node(part: Part, now: float) -> Document:
    memory = part.memory
    return {
        "name": part.node,
        "silent_for_s": round(now - part.heard_at, 1) if part.silent else None,
        "memory_scope": memory.scope if memory else None,
        "memory_limit_bytes": memory.limit_bytes if memory else None,
        "memory_used_bytes": memory.used_bytes if memory else None,
    }


def _rank(assessment: Assessment, now: float) -> Document:
    rank, stack = assessment.rank, assessment.stack
    frame = stack and (stack.user_frame or next(iter(stack.frames), None))
    seen_at = rank.process.threads[0].confirmed_at
    return {
        "rank": rank.rank,
        "node": rank.node,
        "pid": rank.process.pid,
        "activity": assessment.activity,
        "step": assessment.step.value if assessment.step else None,
        "rss_bytes": None if rank.exit else rank.process.rss_bytes,
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "function": frame.function if frame else None,
        "stack_age_s": round(now - seen_at, 1) if stack and seen_at > NEVER else None,
        "stack_error": rank.process.stack_error or None,
        "gpus": [
            {
                "uuid": gpu.uuid or None,
                "index": gpu.index if gpu.uuid else None,
                "picture": gpu.picture,
                "utilization_percent": gpu.utilization_percent,
                "memory_utilization_percent": gpu.memory_utilization_percent,
                "power_watts": gpu.power_watts,
                "memory_used_bytes": gpu.memory_used_bytes,
            }
            for gpu in rank.gpus
        ],
    }
