"""The verdict on ranks that wait for one another: a deadlock, or a link that may come back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.calls.collectives import were_sizes_equal
from hangwatch_coordinator.diagnosis.calls.group_setup import find_group_conflict
from hangwatch_coordinator.diagnosis.calls.present_calls import has_calls_behind_posted
from hangwatch_coordinator.diagnosis.calls.synced_values import find_key_after_exits
from hangwatch_coordinator.diagnosis.calls.transfer_departures import has_new_calls
from hangwatch_coordinator.diagnosis.hangs.blame import Blame, blame, may_be_in_subgroup
from hangwatch_coordinator.diagnosis.hangs.deadlock_sides import (
    Dispute,
    dispute_by_stacks,
    dispute_in_cycle,
    dispute_over_calls,
    was_made_before,
)
from hangwatch_coordinator.diagnosis.hangs.limits import (
    MOST_DIFFERENT_STEPS,
    NEW_ORDER_SHARE,
    PROVEN_SHARE,
)
from hangwatch_coordinator.diagnosis.hangs.stall import overlap_of
from hangwatch_coordinator.diagnosis.hangs.wait_graph import build_wait_graph
from hangwatch_coordinator.diagnosis.ranks.culprits import culprit_of
from hangwatch_coordinator.diagnosis.ranks.stack_groups import (
    are_alternatives,
    group_by_stack,
    is_transfer,
    note_peculiarities,
    usual_step,
)
from hangwatch_coordinator.model.assessment import Assessment, Detail, StackGroup
from hangwatch_coordinator.model.collectives import (
    Departure,
    Edge,
    GroupConflict,
    KeyDifference,
    MatchedCollective,
    Origin,
)
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import MutualWait
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.stacks import Stack, user_frame_of
from hangwatch_coordinator.model.terms import Activity, Cause, Confidence, Kind, Reason, Wait
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds
from hangwatch_coordinator.model.waits import Waiters, WaitGraph


def find_recorded_deadlock(
    graph: WaitGraph,
    records: Mapping[int, Record],
    assessments: Sequence[Assessment],
    waiting: Sequence[Assessment],
    thresholds: Thresholds,
) -> MutualWait | None:
    """Return the deadlock that the records show, whatever the ranks outside it do.

    That is members that disagree on a call, or a cycle of recorded waits.
    """
    if not records:
        return None
    by_number = {each.rank.rank: each for each in waiting}
    everyone = by_number
    if len(waiting) < len(assessments):  # A rank may have made a wrong call and not wait for it.
        everyone = {each.rank.rank: each for each in assessments}
    involved = [m for m in graph.mismatches if _is_awaited(m, by_number)]
    # Sizes that have differed before, or that a member has yet to come to, prove nothing.
    soft = [m for m in involved if not m.absent and were_sizes_equal(m, records) is not False]
    if hard := [each for each in involved if each.is_mismatched]:
        dispute, share = dispute_over_calls(hard, records, everyone), PROVEN_SHARE
    elif cycle := graph.cycle(Edge.RECORDED):
        dispute = dispute_in_cycle(cycle, graph, records, by_number)
        share = _share_of_cycle(cycle, dispute, by_number)
    elif soft:
        dispute, share = dispute_over_calls(soft, records, everyone), None
    elif queued := _dispute_over_order(graph, records, assessments, by_number):
        dispute = queued
        share = _share_of_order(dispute) if dispute.departure or dispute.transfers else None
    else:
        return None
    # Unequal sizes and orders may be meant, unless they are new or a member is also missing.
    is_odd = dispute.departure or any(each.absent for each in dispute.collectives)
    threshold = Threshold.CONFIRM if share or is_odd else Threshold.STALL
    members = [m for side in dispute.sides for m in side.members if m.rank.rank in by_number]
    since, until = overlap_of(members, ())
    is_one_line = len({side.stack.place if side.stack else "" for side in dispute.sides}) == 1
    is_drift = dispute.departure is not None and dispute.departure.calls_since > 0
    is_mismatch = is_one_line and not is_drift and not dispute.transfers
    is_mismatch |= any(each.counterpart and not each.is_queued for each in dispute.transfers)
    cause = Cause.MISMATCHED_CALL if is_mismatch else Cause.DIVERGENT_CALL
    finding = _finding(Kind.DEADLOCK, cause, waiting, since, blame(dispute), dispute)
    # Calls that differ or cross stay so whatever the hosts do, so it is enough that no count moves.
    is_in_the_calls = hard or share == NEW_ORDER_SHARE
    counted_from = max(map(_calls_stand_since, members)) if is_in_the_calls else since
    is_due = until - counted_from >= thresholds[threshold] * (share or 1)
    return replace(finding, is_due=is_due, threshold=threshold)


def _dispute_over_order(
    graph: WaitGraph,
    records: Mapping[int, Record],
    assessments: Sequence[Assessment],
    waiting: Mapping[int, Assessment],
) -> Dispute | None:
    """Find a cycle that holds only if calls on a stream run in the order in which they were made.

    Sends and receives may well run beside later calls. So a cycle through them counts only if no
    rank outside it explains the wait, and if the job has not got through the same calls before.
    """
    cycle = graph.cycle(Edge.QUEUED)
    is_explained = any(n not in waiting for node in graph.nodes for n in node.needs or ())
    if not cycle and not is_explained and any(map(has_calls_behind_posted, records.values())):
        graph = build_wait_graph(assessments, records, posted_hold=True)
        cycle = graph.cycle(Edge.QUEUED)
    if not cycle:
        return None
    dispute = dispute_in_cycle(cycle, graph, records, waiting)
    if not dispute.transfers:
        return dispute
    firsts = [side.numbers[0] for side in dispute.sides if side.numbers[0] in records]
    is_new = any(has_new_calls(records[number], graph.calls.get(number)) for number in firsts)
    return dispute if (is_new or dispute.departure) and not is_explained else None


def _share_of_cycle(
    cycle: Sequence[Waiters], dispute: Dispute, waiting: Mapping[int, Assessment]
) -> float:
    """Return what share of the time to confirm a deadlock a recorded cycle must last."""
    if any(_has_busy_thread(waiting[number]) for node in cycle for number in node.ranks):
        return 1.0  # That thread may yet make the missing call.
    return _share_of_order(dispute) if dispute.transfers else PROVEN_SHARE


def _share_of_order(dispute: Dispute) -> float:
    """Return that share for a cycle that rests on the order of calls, or on sends and receives.

    The end of one of those may be noted a second late, and until then it seems to lack its match.
    """
    return NEW_ORDER_SHARE if dispute.departure else 1.0


def judge_mutual_wait(
    job: Job,
    graph: WaitGraph,
    records: Mapping[int, Record],
    ranks: Mapping[Activity, Sequence[Assessment]],
    since: float,
) -> MutualWait:
    """Return the verdict, not yet due, if all living ranks wait and no record proves a deadlock."""
    waiting, gone = ranks[Activity.WAITING], graph.awaited(ranks[Activity.GONE])
    groups = group_by_stack(waiting)
    note_peculiarities(groups)
    details = [each.detail for each in waiting]
    is_setup, do_all_spin = (
        Detail.IN_SETUP in details,
        details.count(Detail.GPU_SPINS) == len(details),
    )
    deaf_peers = sorted({each.rank.process.retransmitting_to for each in waiting} - {""})
    # Set-up can take minutes, and ranks that no agent sees may be working.
    may_recover = is_setup or any(node.may_be_partial for node in job.nodes)
    is_split = len(groups) > 1 and not all(
        are_alternatives(groups[0].stack, g.stack) for g in groups[1:]
    )
    # Where all GPUs spin, a slow link could have caught the hosts on different lines.
    is_told_apart = not do_all_spin or any(map(_has_no_counterpart, groups))
    is_clear = is_split and is_told_apart and not _may_be_whole(groups)
    conflict = find_group_conflict(job, records) if is_setup else None
    dispute, cause = Dispute(groups), Cause.DIVERGENT_CALL
    if gone:
        # If most have finished, it may be the rest that make one call too many.
        confidence = Confidence.CERTAIN if len(gone) < len(waiting) else Confidence.LIKELY
        cause, verdict, is_clear = Cause.RANK_EXITED, _blame_without_reasons(gone, confidence), True
        # A value that is reduced at every step only shows where the exit caught the others.
        is_new = not any(was_made_before(call, records[n]) for n, call in graph.calls.items())
        if is_new and (key := find_key_after_exits(records, sorted(verdict.ranks))):
            dispute, verdict = (
                Dispute(groups, key=key),
                verdict._replace(reasons=(Reason.LOGGED_KEY,)),
            )
    elif conflict:
        cause = Cause.MISMATCHED_CALL if conflict.is_default_group else Cause.DIVERGENT_CALL
        verdict, may_recover = _blame_for(conflict, records), True
    elif graph.may_complete():
        verdict = _blame_without_reasons((), Confidence.LIKELY)
    elif (alike := _cycle_on_one_line(graph, waiting)) and not deaf_peers:
        verdict, is_clear = _blame_without_reasons(alike, Confidence.LIKELY), True
        dispute = Dispute(
            [
                *group_by_stack(alike),
                *group_by_stack(a for a in waiting if a.rank.rank not in verdict.ranks),
            ]
        )
    elif is_split and ((is_clear and not deaf_peers) or _shows_divergence(groups, deaf_peers)):
        dispute = dispute_by_stacks(graph, groups, records, waiting)
        verdict = blame(dispute)
    else:
        verdict = _blame_without_reasons(
            () if deaf_peers else _out_of_step(groups), Confidence.LIKELY
        )
    if not verdict.ranks:
        cause = Cause.COMMUNICATION
    is_deadlock = cause is not Cause.COMMUNICATION and not may_recover
    if verdict.confidence is Confidence.CERTAIN and not (is_deadlock and is_clear):
        verdict = verdict._replace(confidence=Confidence.LIKELY)
    kind = Kind.DEADLOCK if is_deadlock else Kind.STALL
    return replace(
        _finding(kind, cause, waiting, since, verdict, dispute, gone),
        threshold=Threshold.CONFIRM if is_deadlock and is_clear else Threshold.STALL,
        collectives=list(dict.fromkeys(n.collective for n in graph.nodes if n.collective)),
        conflict=conflict,
        deaf_peers=deaf_peers if cause is Cause.COMMUNICATION else (),
    )


def _finding(
    kind: Kind,
    cause: Cause,
    waiting: Sequence[Assessment],
    since: float,
    verdict: Blame,
    dispute: Dispute,
    gone: Sequence[Assessment] = (),
) -> MutualWait:
    # Blame mostly falls on the smallest sides, so the rest need not be searched.
    found: dict[int, Assessment] = {}
    for members in (gone, *(side.members for side in reversed(dispute.sides)), waiting):
        if len(found) < len(verdict.ranks):
            found |= {each.rank.rank: each for each in members if each.rank.rank in verdict.ranks}
    suspects = [found[number] for number in sorted(found)]
    key = dispute.key if Reason.LOGGED_KEY in verdict.reasons else None
    departure = dispute.departure if verdict.reasons[:1] == (Reason.LEFT_PATTERN,) else None
    return MutualWait(
        kind=kind,
        cause=cause,
        confidence=verdict.confidence,
        culprits=tuple(map(culprit_of, suspects)),
        since=since,
        is_due=False,
        threshold=Threshold.STALL,
        suspects=suspects,
        waiting=waiting,
        sides=dispute.sides,
        collectives=dispute.collectives,
        transfers=dispute.transfers,
        reasons=verdict.reasons,
        departure=departure,
        key=key,
        origin=_origin(verdict, dispute.sides, departure, key),
    )


def _origin(
    verdict: Blame,
    sides: Sequence[StackGroup],
    departure: Departure | None,
    key: KeyDifference | None,
) -> Origin | None:
    """Return where the ranks parted. With no earlier sign, that is the blamed ranks' call."""
    ranks, site = sorted(verdict.ranks), None
    if key:
        ranks, site = key.having, key.value.site
    elif departure:
        site = departure.call.site
    elif verdict.confidence is not Confidence.UNDECIDED:
        site = next(
            filter(None, (_site_of(s) for s in sides if s.numbers[0] in verdict.ranks)), None
        )
    frame = user_frame_of(site)
    return Origin(ranks, frame) if frame else None


def _site_of(side: StackGroup) -> Stack | None:
    """Return where the side made the call that its record shows it in."""
    record = side.members[0].rank.record
    return side.call.site if side.call else side.stack if record and record.joining else None


def _has_no_counterpart(group: StackGroup) -> bool:
    """Return whether it waits inside a collective that a rank check keeps all others away from."""
    return (
        meaning_of(group.stack).wait is Wait.COLLECTIVE
        and not (group.was_visited or is_transfer(group.stack) or may_be_in_subgroup(group))
        and group.is_under_rank_check
        and bool(group.guard and group.guard.frame.facts.is_one_sided)
    )


def _cycle_on_one_line(graph: WaitGraph, waiting: Sequence[Assessment]) -> list[Assessment]:
    """Return ranks that all send, or all receive, on one line, and so wait for one another."""
    numbers = {number for node in graph.cycle(Edge.INFERRED) for number in node.ranks}
    members = [each for each in waiting if each.rank.rank in numbers] if numbers else []
    is_one_line = len(group_by_stack(members)) == 1
    return members if is_one_line and is_transfer(members[0].stack) else []


def _blame_without_reasons(suspects: Iterable[Assessment], confidence: Confidence) -> Blame:
    return Blame(frozenset(each.rank.rank for each in suspects), confidence, ())


def _blame_for(conflict: GroupConflict, records: Mapping[int, Record]) -> Blame:
    """Return the blame for ranks that describe one process group differently."""
    counts = [len(ranks) for _, ranks in conflict.versions]
    has_majority = len(counts) > 1 and counts[0] > counts[1]
    blamed = {n for _, ranks in conflict.versions[has_majority:] for n in ranks}
    if conflict.shared_rank in blamed:  # That one has a right to the number.
        blamed, has_majority = blamed - {conflict.shared_rank}, True
    usual, most = conflict.versions[0]
    got_through = not any(records[n].joining for n in blamed)
    if got_through and blamed.isdisjoint(usual.ranks()) and all(records[n].joining for n in most):
        # The odd ranks connected to a group that the rest had made without them.
        blamed = set(most)
    return Blame(frozenset(blamed), Confidence.LIKELY if has_majority else Confidence.UNDECIDED, ())


def _is_awaited(collective: MatchedCollective, waiting: Mapping[int, Assessment]) -> bool:
    return any(number in waiting for made in collective.calls for number in made.ranks)


def _calls_stand_since(assessment: Assessment) -> float:
    counts = assessment.rank.call_counts
    is_counting = counts is not None and counts.changed_at > NEVER
    return min(assessment.since, counts.changed_at) if counts and is_counting else assessment.since


def _has_busy_thread(assessment: Assessment) -> bool:
    others = (t for t in assessment.rank.process.threads if t is not assessment.thread)
    return any(max(thread.busy_at, thread.io_at) > assessment.since for thread in others)


def _may_be_whole(groups: Sequence[StackGroup]) -> bool:
    """Return whether some ranks may be all of a subgroup, in a call that is only slow.

    That takes NCCL, since a CPU backend shows its progress.
    """
    ranks = sum(len(group.members) for group in groups)
    return any(
        len(group.members) > 1
        and ranks % len(group.members) == 0
        and may_be_in_subgroup(group)
        and all(member.rank.gpus for member in group.members)
        for group in groups
    )


def _shows_divergence(groups: Sequence[StackGroup], deaf_peers: Sequence[str]) -> bool:
    """Return whether more than their different lines shows that the ranks have parted.

    Lines alone may be run-ahead, the stages of a pipeline, or where a dead link caught each rank.
    """
    is_one_guarded = any(g.guard for g in groups) and not all(g.guard for g in groups)
    if any(g.is_odd and (not deaf_peers or (g.guard and is_one_guarded)) for g in groups):
        return True
    if _out_of_step(groups):
        return True
    has_history = any(member.rank.healthy_samples for g in groups for member in g.members)
    return not has_history and is_one_guarded


def _out_of_step(groups: Sequence[StackGroup]) -> list[Assessment]:
    """Return the few ranks whose step is more than one away from the usual step."""
    step, waiting = usual_step(groups), [member for group in groups for member in group.members]
    if step is None or not any(a.step and a.step.rose for a in waiting):
        return []
    odd = [a for a in waiting if a.step and abs(a.step.value - step) > 1]
    steps = {a.step.value for a in waiting if a.step}
    return odd if len(odd) * 2 < len(waiting) and len(steps) <= MOST_DIFFERENT_STEPS else []
