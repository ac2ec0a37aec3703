"""Decides whether suspects are slow, from stack samples taken of them and their peers at once.

These are fresh samples, so a rank that was only the unluckiest of thousands is cleared here.
"""

import math
from collections.abc import Mapping, Sequence, Set
from enum import Enum, auto
from statistics import fmean

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.catalog.slow_causes import SLOW_CAUSES, STARVED, SlowCause
from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.balance import are_few
from hangwatch_coordinator.diagnosis.pace.extra_time import ExtraTime, find_extra_time
from hangwatch_coordinator.diagnosis.pace.gaps import Gap, gap_in_waiting, loss_to_clock, pooled
from hangwatch_coordinator.diagnosis.pace.training_signs import waits_in_pauses
from hangwatch_coordinator.diagnosis.ranks.stack_groups import is_transfer
from hangwatch_coordinator.model.evidence import Job, Rank
from hangwatch_coordinator.model.findings import Culprit, Slowdown
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind, Wait
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.model.timing import Comparison, RankSamples


class Outcome(Enum):
    """What some comparisons in a row show."""

    SLOW = auto()
    EVEN = auto()
    UNCLEAR = auto()
    """Some rank has been behind in all of them, so another may show that it is slow."""
    CHANGING = auto()
    """A rank is behind now, but none has been all along, so more of them cannot name one."""


def judge(comparisons: Sequence[Comparison], thresholds: Thresholds) -> Outcome:
    """Return whether these comparisons in a row show a slow rank, none, or too little."""
    least = thresholds.slow_above_percent / 100
    if _slow_ranks(comparisons, least):
        return Outcome.SLOW
    latest = comparisons[-1]
    if all(_gap(each, latest).share < least / 2 for each in latest.ranks):
        return Outcome.EVEN
    return Outcome.UNCLEAR if always_behind(comparisons, least) else Outcome.CHANGING


def deciding_length_s(comparisons: Sequence[Comparison], thresholds: Thresholds) -> float:
    """Return how long one more comparison must last to show a rank slow that stays as far behind.

    An error shrinks with the root of the time. It is 0 if no single comparison would do.
    """
    least = thresholds.slow_above_percent / 100
    gaps = (pooled(each) for each in always_behind(comparisons, least).values())
    missing = (
        gap.span_s * ((limits.AIMED_ERRORS * gap.error / gap.share) ** 2 - 1)
        for gap in gaps
        if gap.share >= least
    )
    return min((each for each in missing if each <= limits.LONGEST_DECIDING_S), default=0.0)


def are_all_short_of_data(comparison: Comparison) -> bool:
    """Return whether a peer waits for its DataLoader's workers too, as the suspects do.

    A faster loader would have batches ready. So all are equally slow, and one is only the last.
    """
    shares = {
        rank.rank: sum(e.share for e in rank.stacks if meaning_of(e.stack).wait is Wait.DATALOADER)
        for rank in comparison.ranks
    }
    own = max((share for n, share in shares.items() if n in comparison.suspects), default=0.0)
    peers = max((share for n, share in shares.items() if n not in comparison.suspects), default=0.0)
    return min(own, peers) >= max(limits.SHORT_OF_DATA, limits.AS_SHORT_OF_DATA * own)


def find_slowdown(job: Job, thresholds: Thresholds) -> Slowdown | None:
    """Return the slow ranks that the job's comparisons show, unless they are so by design."""
    comparisons = job.timing.comparisons
    gaps = _slow_ranks(comparisons, thresholds.slow_above_percent / 100)
    ranks = {rank.rank: rank for rank in job.ranks} if gaps else {}
    if not gaps or not gaps.keys() <= ranks.keys():
        return None
    slowest = max(gaps, key=lambda number: gaps[number].share)
    own = [each for c in comparisons for each in c.ranks if each.rank == slowest]
    peers = [each for c in comparisons for each in c.ranks if each.rank not in {*c.suspects, *gaps}]
    if not peers or _serves_requests([*own, *peers]):
        return None
    suspects = {*comparisons[-1].suspects, *gaps}
    gap = gaps[slowest]
    extra = ExtraTime(Cause.GPU) if gap.is_gpu else find_extra_time(own, peers, gap.share)
    is_by_design = _is_pipeline(peers) and not _has_become_slow(own[-1], peers, gap, thresholds)
    if not are_few(suspects, job) or extra.is_pause or (is_by_design and not gap.is_gpu):
        return None
    if extra.cause is Cause.COMPUTE and ranks[slowest].gpus and not own[-1].gpu:
        return None  # Without a reading, a wait for the GPU looks like computing.
    return Slowdown(
        kind=Kind.SLOW,
        cause=extra.cause,
        confidence=Confidence.LIKELY,
        culprits=tuple(
            Culprit(ranks[n], ranks[n].process.pid, extra.frame)
            for n in sorted({*gaps, *_neighbours(gaps.keys(), comparisons[-1], ranks)})
        ),
        since=comparisons[0].at - own[0].use.span_s,
        lost=gap.share,
        measured_at=comparisons[-1].at,
        own=own,
        peers=peers,
        stack=extra.stack,
        worker_stack=extra.worker_stack,
        is_one_line=extra.is_one_line,
        line_share=extra.share,
        peers_line_share=extra.peers_share,
        target=extra.target,
    )


def _neighbours(slow: Set[int], latest: Comparison, ranks: Mapping[int, Rank]) -> list[int]:
    """Return the suspects that were not sampled, but are on the node of a slow rank.

    A single one beside a single slow rank may look slow by chance, and the next trial samples both.
    """
    unsampled = set(latest.suspects) - {each.rank for each in latest.ranks}
    nodes = {ranks[number].node for number in slow}
    found = [number for number in unsampled if number in ranks and ranks[number].node in nodes]
    return [] if len(found) == len(slow) == 1 else found


def _slow_ranks(comparisons: Sequence[Comparison], least: float) -> dict[int, Gap]:
    """Return the ranks that were behind in every comparison, if one of them surely was overall."""
    if len(comparisons) < limits.COMPARISONS:
        return {}
    by_rank = always_behind(comparisons, least)
    overall = {number: pooled(gaps) for number, gaps in by_rank.items()}
    sure = [
        gap.share
        for number, gap in overall.items()
        if gap.share >= max(least, limits.INCIDENT_ERRORS * gap.error)
        and by_rank[number][-1].share >= limits.LASTING_GAP * by_rank[number][-2].share
    ]
    return {n: gap for n, gap in overall.items() if sure and gap.share >= max(sure) / 2}


def always_behind(comparisons: Sequence[Comparison], least: float) -> dict[int, list[Gap]]:
    """Return the gaps of the ranks that were behind by half of `least` in every comparison."""
    by_rank: dict[int, list[Gap]] = {}
    for comparison in comparisons:
        for each in comparison.ranks:
            by_rank.setdefault(each.rank, []).append(_gap(each, comparison))
    return {
        number: gaps
        for number, gaps in by_rank.items()
        if len(gaps) == len(comparisons) and all(gap.share >= least / 2 for gap in gaps)
    }


def _gap(own: RankSamples, comparison: Comparison) -> Gap:
    """Return how far a rank holds the job up in one comparison.

    A suspect is compared with the peers, and a peer with all other ranks.
    """
    peers = [each for each in comparison.ranks if each is not own]
    if own.rank in comparison.suspects:
        peers = [each for each in peers if each.rank not in comparison.suspects]
    if not peers:
        return Gap(0.0, 0.0, own.use.span_s)
    share, error, *_ = gap_in_waiting(own.use, [peer.use for peer in peers])
    if all(waits_in_pauses(peer.use, own.use, comparison.steps_per_second) for peer in peers):
        error = max(error, share)
    gpus = [peer.gpu for peer in peers if peer.gpu]
    if own.gpu and gpus:
        by_clock = min(loss_to_clock(own.gpu, gpu) for gpu in gpus)
        # A host that waits less may only be working while its GPU does, which costs nothing.
        # It holds the job up if its GPU idles while the others spin, or if the job has slowed by
        # just that share.
        falls = comparison.rate_falls
        if not any(math.isclose(fall, share, rel_tol=limits.SAME_LOSS) for fall in falls):
            share = min(share, 2 * (fmean(gpu.busy for gpu in gpus) - own.gpu.busy))
        if by_clock > max(share, 0):
            return Gap(by_clock, 0.0, own.use.span_s, is_gpu=True)
    return Gap(share, error, own.use.span_s)


def _has_become_slow(
    own: RankSamples, peers: Sequence[RankSamples], gap: Gap, thresholds: Thresholds
) -> bool:
    """Return whether a rank is further behind than it was when the job was first measured."""
    usual = [peer.early for peer in peers if peer.early]
    if own.early is None or not usual:
        return False
    before = gap_in_waiting(own.early, usual)
    return gap.share - before.share - before.error >= thresholds.slow_above_percent / 100


def _serves_requests(ranks: Sequence[RankSamples]) -> bool:
    """Return whether the job is a server, whose first rank polls while the others wait."""
    return any(has_mark(each.stack, Mark.POLLS_FOR_WORK) for rank in ranks for each in rank.stacks)


def _is_pipeline(peers: Sequence[RankSamples]) -> bool:
    waits = [each for peer in peers for each in peer.stacks if each.is_wait]
    transfers = (w for w in waits if is_transfer(w.stack) or has_mark(w.stack, Mark.PIPELINE))
    return sum(w.share for w in transfers) > limits.PIPELINE_WAITS * sum(w.share for w in waits)


def slow_cause_of(finding: Slowdown) -> SlowCause:
    """Return the row of the table of slow causes that fits a finding."""
    queued, usual = (fmean(each.queued for each in side) for side in (finding.own, finding.peers))
    is_starved = finding.cause is Cause.COMPUTE and queued - usual >= finding.lost / 2
    return STARVED if is_starved else SLOW_CAUSES[finding.cause]
