"""Finds ranks whose counts of calls show a wait that their stack and GPU do not show.

A rank whose counts have stopped on an unfinished collective may seem to work, because its GPU reads
as computing or bytes move. Or it is unknown, because its GPU gives no reading or its stack is old.
A long kernel or a slow transfer has the same counts, so the rank is taken to wait only if the
records confirm it.
"""

from collections.abc import Sequence

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.ranks.limits import COUNTED_STILL_S, STILL_S, THREAD_STILL_S
from hangwatch_coordinator.diagnosis.ranks.local_waits import wait_of, waits_locally
from hangwatch_coordinator.diagnosis.ranks.progress import advanced_at
from hangwatch_coordinator.model.assessment import Assessment, Detail
from hangwatch_coordinator.model.evidence import GpuActivity
from hangwatch_coordinator.model.terms import WAITS_ON_PEERS, Activity, Wait

_MAY_MISS_A_WAIT = frozenset({Activity.WORKING, Activity.UNKNOWN})


def waits_by_counts(seen: Sequence[Assessment], resumed_at: float) -> dict[int, Assessment]:
    """Return, by rank number, the waits that only the ranks' counts show."""
    return {
        each.rank.rank: wait
        for each in seen
        if each.activity in _MAY_MISS_A_WAIT and (wait := _wait_by_counts(each, resumed_at))
    }


def _wait_by_counts(view: Assessment, resumed_at: float) -> Assessment | None:
    """Return a wait if the rank's counts and thread stand still, though its readings show none."""
    rank, thread, counts = view.rank, view.thread, view.rank.call_counts
    if not counts or counts.read_at - counts.changed_at < COUNTED_STILL_S or thread.stack is None:
        return None
    if rank.silent:
        return None
    # gloo does not count unfinished calls, so there the line has to show a wait for the device.
    if not (counts.unfinished or meaning_of(thread.stack).wait is Wait.DEVICE):
        return None
    stepped_at = advanced_at(rank.process, view.step)
    # Another thread that gets on may be capturing a CUDA graph, which reading a record can break.
    moved_at = max(min(other.frozen_since, other.busy_at) for other in rank.process.threads)
    since = max(resumed_at, counts.changed_at, stepped_at, moved_at)
    since = max(since, thread.frozen_since, thread.io_at)
    until = min(counts.read_at, thread.confirmed_at)
    activities = {gpu.activity for gpu in rank.gpus}
    works_on_cpu = activities == {GpuActivity.IDLE} and wait_of(thread) not in WAITS_ON_PEERS
    has_stood = until - since >= (THREAD_STILL_S if counts.unfinished else STILL_S)
    if not has_stood or works_on_cpu or waits_locally(rank, thread):
        return None
    detail = Detail.GPU_SPINS if GpuActivity.SPINNING in activities else None
    return view.instead(Activity.WAITING, since, until, detail=detail)
