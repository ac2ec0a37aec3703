"""Finds the deadlocks that Flight Recorder's lists of the ranks' collectives (records) show.

It also decides how soon each is reported: the surer the sign, the sooner.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hangwatch_coordinator.diagnosis.calls.collectives import were_sizes_equal
from hangwatch_coordinator.diagnosis.calls.present_calls import has_calls_behind_posted
from hangwatch_coordinator.diagnosis.calls.transfer_departures import has_new_calls
from hangwatch_coordinator.diagnosis.hangs.blame import suspects_by_sides
from hangwatch_coordinator.diagnosis.hangs.deadlock_sides import (
    ComparedSides,
    sides_by_calls,
    sides_in_cycle,
)
from hangwatch_coordinator.diagnosis.hangs.limits import (
    NEW_ORDER_SHARE,
    PROVEN_SHARE,
)
from hangwatch_coordinator.diagnosis.hangs.mutual_wait_finding import mutual_wait_finding
from hangwatch_coordinator.diagnosis.hangs.stall import overlap_of
from hangwatch_coordinator.diagnosis.hangs.wait_graph import build_wait_graph
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.collectives import (
    Departure,
    DepartureKind,
    Edge,
    MatchedCollective,
)
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import MutualWait
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.terms import Cause, Kind
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds
from hangwatch_coordinator.model.waits import Waiters, WaitGraph


def find_recorded_deadlock(
    job: Job,
    graph: WaitGraph,
    records: Mapping[int, Record],
    assessments: Sequence[Assessment],
    waiting: Sequence[Assessment],
    thresholds: Thresholds,
) -> MutualWait | None:
    """Return the deadlock that the records show, whatever the ranks outside it do.

    The surest sign comes first: members that made different calls as one collective, then a cycle
    of waits, then calls of unequal sizes, and last calls that are queued in different orders.
    """
    if not records:
        return None
    by_number = {each.rank.rank: each for each in waiting}
    # A rank may have made a wrong call and not wait for it.
    recorded = {each.rank.rank: each for each in assessments if each.rank.rank in records}
    involved = [m for m in graph.mismatches if _is_awaited(m, by_number)]
    # Sizes that have differed before, or that a member has yet to come to, prove nothing.
    unequal_in_size = [
        m for m in involved if not m.absent and were_sizes_equal(m, records) is not False
    ]
    # The deadlock is due after this share of its threshold. None means that it is not proven.
    threshold_share: float | None
    if mismatched := [each for each in involved if each.is_mismatched]:
        compared, threshold_share = sides_by_calls(mismatched, records, recorded), PROVEN_SHARE
    elif cycle := graph.cycle(Edge.RECORDED):
        compared = sides_in_cycle(cycle, graph, records, by_number)
        threshold_share = _confirm_share_of_cycle(cycle, compared, by_number)
    elif unequal_in_size:
        compared = sides_by_calls(unequal_in_size, records, recorded)
        threshold_share = NEW_ORDER_SHARE if _is_plain_skip(compared.departure) else None
    elif queued := _sides_by_order(graph, records, assessments, by_number):
        compared = queued
        threshold_share = (
            _confirm_share_of_crossed_calls(compared)
            if compared.departure or compared.transfers
            else None
        )
    else:
        return None
    # Unequal sizes and orders may be meant, unless they are new or a member is also missing.
    is_unintended = compared.departure or any(each.absent for each in compared.collectives)
    threshold = Threshold.CONFIRM if threshold_share or is_unintended else Threshold.STALL
    members = [m for side in compared.sides for m in side.members if m.rank.rank in by_number]
    since, until = overlap_of(members, ())
    is_one_line = len(set(map(_line_or_call, compared.sides))) == 1
    is_drift = compared.departure is not None and compared.departure.calls_since > 0
    is_mismatch = is_one_line and not is_drift and not compared.transfers
    is_mismatch |= any(each.counterpart and not each.is_queued for each in compared.transfers)
    cause = Cause.MISMATCHED_CALL if is_mismatch else Cause.DIVERGENT_CALL
    finding = mutual_wait_finding(
        job,
        Kind.DEADLOCK,
        cause,
        waiting,
        since,
        suspects_by_sides(compared),
        compared,
        rules_out_slow_call=True,
    )
    # Calls that differ or cross stay so whatever the hosts do, so it is enough that no count moves.
    is_shown_by_calls = mismatched or threshold_share == NEW_ORDER_SHARE
    counted_from = max(map(_calls_stopped_at, members)) if is_shown_by_calls else since
    is_due = until - counted_from >= thresholds[threshold] * (threshold_share or 1)
    return replace(finding, is_due=is_due, threshold=threshold)


def _line_or_call(side: StackGroup) -> object:
    """Return where a side's call was made, or else its operation and group: a log has no lines."""
    if side.stack:
        return side.stack.place
    return side.call and (side.call.operation, side.call.group)


def _sides_by_order(
    graph: WaitGraph,
    records: Mapping[int, Record],
    assessments: Sequence[Assessment],
    waiting: Mapping[int, Assessment],
) -> ComparedSides | None:
    """Return the sides of a cycle that holds only if a stream runs its calls in their order.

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
    compared = sides_in_cycle(cycle, graph, records, waiting)
    if not compared.transfers:
        return compared
    firsts = [side.numbers[0] for side in compared.sides if side.numbers[0] in records]
    is_new = any(has_new_calls(records[number], graph.calls.get(number)) for number in firsts)
    return compared if (is_new or compared.departure) and not is_explained else None


def _confirm_share_of_cycle(
    cycle: Sequence[Waiters], compared: ComparedSides, waiting: Mapping[int, Assessment]
) -> float:
    """Return for what share of `confirm_after_s` a cycle must last before it is reported."""
    if any(_has_busy_thread(waiting[number]) for node in cycle for number in node.ranks):
        return 1.0  # That thread may yet make the missing call.
    return _confirm_share_of_crossed_calls(compared) if compared.transfers else PROVEN_SHARE


def _confirm_share_of_crossed_calls(compared: ComparedSides) -> float:
    """Return for what share of `confirm_after_s` calls in different orders must stay stuck.

    The end of a send or recv may be noted a second late, and seems unmatched until then.
    """
    return NEW_ORDER_SHARE if compared.departure else 1.0


def _is_plain_skip(departure: Departure | None) -> bool:
    """Return whether ranks left out a call that they always made, which explains unequal sizes."""
    if departure is None or departure.is_contested:
        return False
    return departure.kind is DepartureKind.SKIPPED


def _is_awaited(collective: MatchedCollective, waiting: Mapping[int, Assessment]) -> bool:
    """Return whether any rank that has made this collective now waits."""
    return any(number in waiting for made in collective.calls for number in made.ranks)


def _calls_stopped_at(assessment: Assessment) -> float:
    """Return when a rank's counts of calls stopped, or when it did itself if that was earlier."""
    counts, since = assessment.rank.call_counts, assessment.since
    return counts.changed_at if counts and NEVER < counts.changed_at < since else since


def _has_busy_thread(assessment: Assessment) -> bool:
    """Return whether another thread of a rank has worked since the rank began to wait."""
    others = (t for t in assessment.rank.process.threads if t is not assessment.thread)
    return any(max(thread.busy_at, thread.io_at) > assessment.since for thread in others)
