"""Answers "can this rank still move?" once for each rank. No later stage changes the answer.

Each source of evidence gives an indication, and the most trusted one that has any decides:

1. Its exit, or its agent's silence (`readings.py`).
2. Its record, where that proves the wait that its counts of calls show (`counts.py`).
3. Its counts of calls and steps, which are progress while they move (`progress.py`).
4. Its stack, then the kernel's view of its threads, then its GPU (`readings.py`). Some of these
   readings have a meaning only in the context of the whole job: among a server's workers
   (`idleness.py`), in saved files (`snapshot.py`), or while other ranks wait (`peers.py`).

Evidence that is too old shows neither work nor a wait, so such a rank is unknown.
"""

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.diagnosis.ranks.counts import waits_by_counts
from hangwatch_coordinator.diagnosis.ranks.idleness import read_as_workers
from hangwatch_coordinator.diagnosis.ranks.peers import read_beside_peers
from hangwatch_coordinator.diagnosis.ranks.readings import RankReader
from hangwatch_coordinator.diagnosis.ranks.snapshot import read_as_snapshot
from hangwatch_coordinator.diagnosis.ranks.training_thread import training_threads
from hangwatch_coordinator.model.assessment import (
    Assessment,
    Detail,
    RankViews,
    RecordProof,
    Span,
    StepKey,
)
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.thresholds import Thresholds


def view_ranks(job: Job, step_key: StepKey | None, thresholds: Thresholds) -> RankViews:
    """Return what the evidence indicates for each rank, apart from the records."""
    read = RankReader(job, step_key).read
    mains = [rank.process.threads[0] for rank in job.ranks]
    main_stacks = {thread.stack for thread in mains}
    seen = list(map(read, job.ranks, training_threads(job.ranks, mains, main_stacks)))
    context = read_beside_peers(seen)
    if job.is_snapshot:
        context |= read_as_snapshot(seen)
    if any(has_mark(stack, Mark.WORKER) for stack in main_stacks):
        context |= read_as_workers(seen, thresholds)
    if context:
        seen = [context.get(each.rank.rank, each) for each in seen]
    # Where two processes claim one rank number, no record could bear out a count.
    return RankViews(seen, {} if job.has_duplicates else waits_by_counts(seen, job.resumed_at))


def assess_ranks(views: RankViews, proof: RecordProof) -> list[Assessment]:
    """Return the assessment of each rank: its counted wait if that is proven, or what was seen."""

    def decide(seen: Assessment) -> Assessment:
        counted = views.by_counts.get(seen.rank.rank)
        if counted is None:
            return seen
        if seen.rank.rank in proof.waiting:
            return counted
        may_be_long = seen.detail is Detail.GPU_UNREAD and proof.may_complete
        detail = Detail.MAY_RUN_LONG_KERNEL if may_be_long else seen.detail
        return seen._replace(detail=detail, unproven_wait=Span(counted.since, counted.until))

    return list(map(decide, views.seen)) if views.by_counts else views.seen
