"""Lets counts and records overrule the readings of a rank that stands on an unfinished collective.

Such a rank may seem to work, because its GPU reads as computing or bytes move, or be unknown,
because its GPU gives no reading. A long kernel or a slow transfer looks the same. So it is supposed
to wait, its record is read, and the supposition is kept only where the records bear it out.
"""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.calls.collectives import records_of
from hangwatch_coordinator.diagnosis.hangs.hang import Standstill, find_hang
from hangwatch_coordinator.diagnosis.hangs.wait_graph import WaitGraph, build_wait_graph
from hangwatch_coordinator.diagnosis.ranks.assess import STILL_S
from hangwatch_coordinator.diagnosis.ranks.local_waits import wait_of, waits_locally
from hangwatch_coordinator.diagnosis.ranks.progress import advanced_at
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.collectives import Edge
from hangwatch_coordinator.model.evidence import GpuActivity, Job
from hangwatch_coordinator.model.findings import Hang
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Activity, Cause, Kind, Wait
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds

_UNEXPLAINED = (Cause.UNKNOWN, Cause.COMMUNICATION)
_COUNTS_STILL_S, _THREAD_STILL_S = 0.6, 0.25
"""For how long the counts and the thread of a rank with unfinished work must be seen to stand.

That is short, since it only has the record read, which costs a host that waits nothing.
"""


def find_hang_by_counts(
    job: Job, assessments: list[Assessment], limits: Thresholds, now: float
) -> Standstill:
    """As `find_hang`. The assessments that the records overrule are replaced in the list."""
    supposed = [_as_waiting(each, job.resumed_at) or each for each in assessments]
    doubtful = [at for at, each in enumerate(assessments) if supposed[at] is not each]
    if not doubtful or job.has_duplicates:
        return find_hang(job, assessments, limits, now)
    graph = build_wait_graph(supposed, records_of(job))
    supposed_hang, supposed_since, wanted = find_hang(job, supposed, limits, now)
    if supposed_hang and supposed_hang.kind is Kind.DEADLOCK and _proves_deadlock(graph):
        assessments[:] = supposed
        return Standstill(supposed_hang, supposed_since)
    held = _held_up_for_good(graph, supposed)
    for at in doubtful:
        if supposed[at].rank.rank in held:
            assessments[at] = supposed[at]
    hang, stuck_since, also_wanted = find_hang(job, assessments, limits, now)
    unread = [assessments[at] for at in doubtful if assessments[at].detail is Detail.GPU_UNREAD]
    if unread and hang and hang.cause in _UNEXPLAINED and _may_be_long_kernel(supposed_hang, graph):
        lasted_s = min(each.until for each in unread) - hang.since
        hang = replace(hang, threshold=Threshold.BUSY, is_due=lasted_s >= limits.busy_after_s)
    return Standstill(hang, stuck_since, sorted({*wanted, *also_wanted}))


def _as_waiting(each: Assessment, resumed_at: float) -> Assessment | None:
    """None unless its counts and its thread stand still while its readings say something else."""
    rank, thread, counts = each.rank, each.thread, each.rank.call_counts
    if thread.stack is None:
        return None
    # gloo does not count unfinished calls, so there the line has to show a wait for the device.
    if not counts or not (counts.unfinished or meaning_of(thread.stack).wait is Wait.DEVICE):
        return None
    if each.activity is not Activity.WORKING and each.detail is not Detail.GPU_UNREAD:
        return None
    stepped_at = advanced_at(rank.process, each.step)
    # Another thread that gets on may be capturing a CUDA graph, which reading a record can break.
    moved_at = max(min(other.frozen_since, other.busy_at) for other in rank.process.threads)
    since = max(resumed_at, counts.changed_at, stepped_at, moved_at)
    since = max(since, thread.frozen_since, thread.io_at)
    until = min(counts.read_at, thread.confirmed_at)
    activities = {gpu.activity for gpu in rank.gpus}
    works_on_cpu = activities == {GpuActivity.IDLE} and wait_of(thread) not in WAITS_ON_PEERS
    has_stood = until - since >= (_THREAD_STILL_S if counts.unfinished else STILL_S)
    has_stood &= counts.read_at - counts.changed_at >= _COUNTS_STILL_S
    if not has_stood or works_on_cpu or waits_locally(rank, thread):
        return None
    detail = Detail.GPU_SPINS if GpuActivity.SPINNING in activities else None
    return replace(
        each, activity=Activity.WAITING, detail=detail, since=since, until=until, link=None
    )


def _proves_deadlock(graph: WaitGraph) -> bool:
    """Unequal sizes and calls queued in another order may both run well once a kernel ends."""
    return any(each.is_mismatched for each in graph.mismatches) or bool(graph.cycle(Edge.RECORDED))


def _held_up_for_good(graph: WaitGraph, assessments: Sequence[Assessment]) -> set[int]:
    """The ranks whose collective lacks a member that is gone or blocked, or is held up itself.

    A member that polls may be waiting for what their GPUs compute.
    """
    stuck = {
        each.rank.rank
        for each in assessments
        if each.activity is Activity.GONE
        or (
            each.activity is Activity.BLOCKED
            and each.blocked_by
            and not each.blocked_by.may_await_a_rank
        )
    }
    held: set[int] = set()
    while stuck:
        stuck = {
            member.rank.rank
            for node in graph.nodes
            if node.needs and not stuck.isdisjoint(node.needs)
            for member in node.members
        } - held
        held |= stuck
    return held


def _may_be_long_kernel(supposed: Hang | None, graph: WaitGraph) -> bool:
    """With no reading, a kernel that runs before a matched collective looks like a dead link."""
    return supposed is not None and supposed.cause is Cause.COMMUNICATION and graph.may_complete()
