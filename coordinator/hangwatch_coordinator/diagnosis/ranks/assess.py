"""Answers "can this rank still move?" once for each rank. No later stage changes the answer.

Each source of evidence gives an indication, and the most trusted one that has any decides:

1. Its exit, or its agent's silence (`readings.py`).
2. Its record (Flight Recorder's list of its collectives), where that confirms that its counts of
   calls have stopped because it waits (`counts.py`).
3. Its counts of calls and steps, which are progress while they move (`progress.py`).
4. Its stack, then the kernel's view of its threads, then its GPU (`readings.py`). Some of these
   readings have a meaning only in the context of the whole job: among a server's workers
   (`idleness.py`), in saved files (`snapshot.py`), or while other ranks wait (`peers.py`).

Evidence that is too old shows neither work nor a wait, so such a rank is unknown.
"""

from hangwatch_coordinator.diagnosis.ranks.counts import waits_by_counts
from hangwatch_coordinator.diagnosis.ranks.idleness import reassess_workers
from hangwatch_coordinator.diagnosis.ranks.peers import reassess_by_peers
from hangwatch_coordinator.diagnosis.ranks.readings import RankAssessor
from hangwatch_coordinator.diagnosis.ranks.snapshot import reassess_snapshot
from hangwatch_coordinator.diagnosis.ranks.training_thread import (
    does_a_main_train,
    is_worker,
    training_threads,
)
from hangwatch_coordinator.model.assessment import (
    Assessment,
    Detail,
    FirstAssessments,
    RecordProof,
    Span,
    StepKey,
)
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.thresholds import Thresholds


def assess_without_records(
    job: Job, step_key: StepKey | None, thresholds: Thresholds
) -> FirstAssessments:
    """Return a first assessment of each rank, from all evidence but the records.

    Beside these are the waits that only stopped call counts show. `assess_ranks` chooses between
    the two.
    """
    assess, ranks, has_workers = RankAssessor(job, step_key).assess, job.ranks, False
    # No sign is stronger than a main thread that trains, unless there are workers. Looking for
    # those first would take a pass over all ranks, so they are only noticed on the way.
    mains_train = does_a_main_train(ranks)
    seen = [
        assess(rank, main)
        for rank in (ranks if mains_train else ())
        if not is_worker[(main := rank.process.threads[0]).stack]
    ]
    if len(seen) < len(ranks):
        has_workers = any(is_worker[rank.process.main_thread.stack] for rank in ranks)
        seen = list(map(assess, ranks, training_threads(ranks, mains_train=mains_train)))
    reassessed = reassess_by_peers(seen)
    if job.is_snapshot:
        reassessed |= reassess_snapshot(seen)
    if has_workers:
        reassessed |= reassess_workers(seen, thresholds)
    if reassessed:
        seen = [reassessed.get(each.rank.rank, each) for each in seen]
    # Where two processes claim one rank number, no record could bear out a count.
    return FirstAssessments(
        seen, {} if job.has_duplicates else waits_by_counts(seen, job.resumed_at)
    )


def assess_ranks(views: FirstAssessments, proof: RecordProof) -> list[Assessment]:
    """Return the final assessment of each rank.

    A rank whose call counts have stopped is waiting if the records confirm that. Any other keeps
    its first assessment.
    """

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
