"""Decides from the stacks of ranks that all wait whether they are deadlocked or only stalled.

It is a stall if they may yet go on, for example when a network link comes back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.calls.group_setup import find_group_conflict
from hangwatch_coordinator.diagnosis.calls.synced_values import find_key_after_exits
from hangwatch_coordinator.diagnosis.hangs.blame import (
    as_suspects,
    may_be_in_subgroup,
    suspects_by_conflict,
    suspects_by_exits,
    suspects_by_sides,
)
from hangwatch_coordinator.diagnosis.hangs.cut import find_cut, find_not_started, may_be_over
from hangwatch_coordinator.diagnosis.hangs.deadlock_sides import (
    ComparedSides,
    sides_by_stacks,
    was_made_before,
)
from hangwatch_coordinator.diagnosis.hangs.limits import MOST_DIFFERENT_STEPS
from hangwatch_coordinator.diagnosis.hangs.mutual_wait_finding import mutual_wait_finding
from hangwatch_coordinator.diagnosis.ranks.progress import was_seen_training
from hangwatch_coordinator.diagnosis.ranks.stack_groups import (
    are_alternatives,
    fill_in_guards_and_visits,
    group_by_stack,
    is_transfer,
    usual_step,
)
from hangwatch_coordinator.model.assessment import Assessment, Detail, Span, StackGroup
from hangwatch_coordinator.model.collectives import Edge
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import MutualWait
from hangwatch_coordinator.model.network import Cut
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.terms import Activity, Cause, Kind, Reason, Wait
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds
from hangwatch_coordinator.model.waits import WaitGraph


def judge_mutual_wait(
    job: Job,
    graph: WaitGraph,
    records: Mapping[int, Record],
    ranks: Mapping[Activity, Sequence[Assessment]],
    still: Span,
    thresholds: Thresholds,
) -> MutualWait:
    """Return the finding on a job whose living ranks all wait, with no recorded deadlock.

    `still` is the time in which all of them were seen to stand still.
    """
    waiting, gone = ranks[Activity.WAITING], graph.awaited(ranks[Activity.GONE])
    groups = group_by_stack(waiting)
    fill_in_guards_and_visits(groups)
    details = [each.detail for each in waiting]
    is_setup, do_all_spin = (
        Detail.IN_SETUP in details,
        details.count(Detail.GPU_SPINS) == len(details),
    )
    cut = find_cut(job)
    # Set-up can take minutes, and ranks that no agent sees may be working.
    may_recover = is_setup or any(node.may_be_partial for node in job.nodes)
    is_split = len(groups) > 1 and not all(
        are_alternatives(groups[0].stack, g.stack) for g in groups[1:]
    )
    # Where all GPUs spin, a slow link could have caught the hosts on different lines.
    rules_out_slow_link = not do_all_spin or any(map(_is_in_one_sided_collective, groups))
    rules_out_slow_call = is_split and rules_out_slow_link and not _may_be_slow_subgroup(groups)
    conflict = find_group_conflict(job, records) if is_setup else None
    compared, cause = ComparedSides(groups), Cause.DIVERGENT_CALL
    if gone:
        cause, suspects, rules_out_slow_call = (
            Cause.RANK_EXITED,
            suspects_by_exits(gone, waiting),
            True,
        )
        # A value that is reduced at every step only shows where the exit caught the others.
        is_new = not any(was_made_before(call, records[n]) for n, call in graph.calls.items())
        if is_new and (key := find_key_after_exits(records, sorted(suspects.ranks))):
            compared, suspects = (
                ComparedSides(groups, key=key),
                suspects._replace(reasons=(Reason.LOGGED_KEY,)),
            )
    elif conflict:
        cause = Cause.MISMATCHED_CALL if conflict.is_default_group else Cause.DIVERGENT_CALL
        suspects, may_recover = suspects_by_conflict(conflict, records), True
    elif graph.may_complete():
        suspects = as_suspects(())
    elif (in_cycle := _cycle_on_one_line(graph, waiting)) and not cut:
        suspects, rules_out_slow_call = as_suspects(in_cycle), True
        compared = ComparedSides(
            [
                *group_by_stack(in_cycle),
                *group_by_stack(a for a in waiting if a.rank.rank not in suspects.ranks),
            ]
        )
    elif is_split and ((rules_out_slow_call and not cut) or _shows_divergence(groups, cut)):
        compared = sides_by_stacks(graph, groups, records, waiting)
        suspects = suspects_by_sides(compared)
    else:
        suspects = as_suspects(() if cut else _out_of_step(groups))
    collectives = list(dict.fromkeys(n.collective for n in graph.nodes if n.collective))
    if suspects.ranks:
        cut, not_started = None, None
    else:
        cause, not_started = Cause.COMMUNICATION, find_not_started(job, collectives, records)
        if not_started and not cut:
            late = [each for each in waiting if each.rank.rank in not_started.ranks]
            suspects = as_suspects(late)
    is_deadlock = cause is not Cause.COMMUNICATION and not may_recover
    kind = Kind.DEADLOCK if is_deadlock else Kind.STALL
    threshold = Threshold.CONFIRM if is_deadlock and rules_out_slow_call else Threshold.STALL
    finding = mutual_wait_finding(
        job,
        kind,
        cause,
        waiting,
        still.since,
        suspects,
        compared,
        gone,
        rules_out_slow_call=rules_out_slow_call,
    )
    return replace(
        finding,
        threshold=threshold,
        is_due=still.until - still.since >= thresholds[threshold]
        and not (cut and may_be_over(cut, still, thresholds.stall_after_s)),
        collectives=collectives,
        conflict=conflict,
        cut=cut,
        not_started=not_started,
    )


def _is_in_one_sided_collective(group: StackGroup) -> bool:
    """Return whether a group waits in a collective that a rank check keeps all others out of."""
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


def _may_be_slow_subgroup(groups: Sequence[StackGroup]) -> bool:
    """Return whether the ranks at one place may be a complete subgroup whose call is only slow.

    This can only be so on GPUs, since a slow call on a CPU backend is seen to make progress.
    """
    ranks = sum(len(group.members) for group in groups)
    return any(
        len(group.members) > 1
        and ranks % len(group.members) == 0
        and may_be_in_subgroup(group)
        and all(member.rank.gpus for member in group.members)
        for group in groups
    )


def _shows_divergence(groups: Sequence[StackGroup], cut: Cut | None) -> bool:
    """Return whether anything besides their lines shows that the ranks took different paths.

    Different lines alone may be hosts that run ahead of their GPUs, the stages of a pipeline, or
    where a dead link caught each rank.
    """
    is_one_guarded = any(g.guard for g in groups) and not all(g.guard for g in groups)
    if any(g.is_odd and (not cut or (g.guard and is_one_guarded)) for g in groups):
        return True
    if _out_of_step(groups):
        return True
    has_history = any(was_seen_training(member.rank) for g in groups for member in g.members)
    return not has_history and is_one_guarded


def _out_of_step(groups: Sequence[StackGroup]) -> list[Assessment]:
    """Return the few ranks whose step is more than one away from the usual step."""
    step, waiting = usual_step(groups), [member for group in groups for member in group.members]
    if step is None or not any(a.step and a.step.rose for a in waiting):
        return []
    odd = [a for a in waiting if a.step and abs(a.step.value - step) > 1]
    steps = {a.step.value for a in waiting if a.step}
    return odd if len(odd) * 2 < len(waiting) and len(steps) <= MOST_DIFFERENT_STEPS else []
