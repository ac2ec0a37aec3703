"""An incident as plain data: what is stored, printed as JSON, and rendered."""

from collections import defaultdict
from datetime import datetime, timezone

from hangwatch_coordinator.diagnosis.finding import Culprit, Diagnosis, Finding
from hangwatch_coordinator.diagnosis.oom import until_peak
from hangwatch_coordinator.evidence import Job, Part
from hangwatch_coordinator.report.groups import group_documents
from hangwatch_coordinator.report.lines import Document
from hangwatch_coordinator.store import FORMAT

_PLOTTED_RANKS = 16


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def incident_document(
    job: Job,
    diagnosis: Diagnosis,
    finding: Finding,
    *,
    incident_id: str,
    opened_at: str,
    now: float,
) -> Document:
    is_hang = finding.kind in ("deadlock", "stall") and not job.is_snapshot
    nodes: dict[str, list[int]] = defaultdict(list)
    for rank in job.ranks:
        nodes[rank.node].append(rank.rank)
    return {
        "format": FORMAT,
        "id": incident_id,
        "job": job.id,
        "job_name": job.name,
        "attempt": job.attempt,
        "world_size": job.world_size,
        "kind": finding.kind,
        "cause": finding.cause,
        "confidence": finding.confidence,
        "summary": finding.summary,
        "opened_at": opened_at,
        "closed_at": None,
        "resolution": None,
        "paused_s": round(now - finding.since, 1) if is_hang else None,
        "limit_in_s": None if finding.seconds_left is None else round(finding.seconds_left, 1),
        "culprits": [_culprit(c) for c in sorted(finding.culprits, key=lambda c: c.rank.rank)],
        "observed": list(finding.observed),
        "likely": list(finding.likely),
        "next": list(finding.next),
        "groups": group_documents(job, diagnosis.assessments, finding, now),
        "nodes": [{"name": name, "ranks": sorted(nodes[name])} for name in sorted(nodes)],
        "history": [_history(part, finding, now) for part in _telling_parts(job, finding)],
    }


def _culprit(culprit: Culprit) -> Document:
    frame = culprit.frame
    return {
        "rank": culprit.rank.rank,
        "node": culprit.rank.node or None,
        "pid": culprit.pid,
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "function": frame.function if frame else None,
    }


def _telling_parts(job: Job, finding: Finding) -> list[Part]:
    """The culprit's node, and one other to compare it with."""
    blamed = {culprit.rank.rank for culprit in finding.culprits}
    parts = [part for part in job.parts if part.history]
    parts.sort(key=lambda p: (p is not finding.part, blamed.isdisjoint(p.ranks), p.ranks))
    return parts[:2]


def _history(part: Part, finding: Finding, now: float) -> Document:
    blamed = {culprit.rank.rank for culprit in finding.culprits}
    chosen = sorted(enumerate(part.ranks), key=lambda pair: (pair[1] not in blamed, pair[1]))

    points = (
        until_peak(part.history, finding.since) if finding.cause == "oom_kill" else part.history
    )

    def column(index: int) -> list[int | None]:
        values = (point.values[index] for point in points)
        return [round(value) if value >= 0 else None for value in values]

    return {
        "node": part.node,
        "scope": part.memory.scope if part.memory else None,
        "limit_bytes": part.memory.limit_bytes if part.memory else None,
        "seconds": [round(point.at - now, 1) for point in points],
        "used_bytes": [point.used_bytes for point in points],
        "ranks": [
            {
                "rank": number,
                "own_bytes": column(4 * index),
                "workers_bytes": column(4 * index + 1),
                "gpu_percent": column(4 * index + 2),
                "gpu_watts": column(4 * index + 3),
            }
            for index, number in chosen[:_PLOTTED_RANKS]
        ],
    }
