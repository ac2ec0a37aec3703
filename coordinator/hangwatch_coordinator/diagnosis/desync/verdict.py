"""Judges the records that were read from a running job on suspicion."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from hangwatch_coordinator.diagnosis.desync.limits import LOGGED_ELEMENTS, SHARED_STREAM_SHARE
from hangwatch_coordinator.diagnosis.desync.pairing import Crossing, find_crossing
from hangwatch_coordinator.diagnosis.desync.shifted_steps import Shift, find_shift
from hangwatch_coordinator.diagnosis.desync.stand_ins import may_be_dummy
from hangwatch_coordinator.model.collectives import Origin
from hangwatch_coordinator.model.desync import Moment, Offset, Suspicion
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import Bypass, Culprit, Desync, Mispairing, ShiftedSteps
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.stacks import Frame, user_frame_of, ways_past
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind

_DDP_FILE = "nn/parallel/distributed.py"


def find_desync(job: Job, suspicion: Suspicion | None) -> Desync | None:
    """Return what the records of a suspicion prove, if anything."""
    if suspicion is None or not suspicion.records:
        return None
    if suspicion.offset:
        offset = suspicion.offset
        return _mispairing(job, suspicion, offset) or _shifted_steps(job, suspicion, offset)
    return _bypass(job, suspicion)


def _mispairing(job: Job, suspicion: Suspicion, offset: Offset) -> Mispairing | None:
    crossings = _crossings_with_peers(suspicion)
    if not crossings:
        return None
    first, origin, is_extra = crossings[0], None, False
    blamed: Sequence[int] = ()
    if {each.has_suspect_left for each in crossings} in ({True}, {False}):
        has_left = bool(first.has_suspect_left)
        blamed = offset.ranks if has_left else offset.rest
        is_extra = has_left == (offset.calls > 0)
        # Either way, the line is that of the side which has made more calls.
        frame = user_frame_of((first.own if offset.calls > 0 else first.theirs).site)
        origin = frame and Origin(blamed, frame)
    # By the call before it, since an extra call at the end of a step looks like the next one.
    start = _moment_of(first.issued - 1, suspicion.timeline) if first.is_origin else None
    if start is None and offset.agreed:
        start = _moment_of(offset.agreed.issued, suspicion.timeline) or offset.agreed
    is_recorded = set(blamed) <= {each.rank for each in suspicion.records}
    is_sure = is_recorded and first.is_origin and len(crossings) > 1
    found = Mispairing(
        kind=Kind.DESYNC,
        cause=Cause.DIVERGENT_CALL,
        confidence=Confidence.LIKELY if blamed else Confidence.UNDECIDED,
        culprits=_culprits(job, set(blamed), origin.frame if origin else None),
        since=start.at if start else job.known_since,
        step=start.step if start else None,
        is_dated=start is not None,
        origin=origin,
        offset=offset,
        group=first.group,
        sequence=first.sequence,
        calls=(first.own, first.theirs),
        count=first.total,
        is_extra=is_extra,
    )
    is_certain = blamed and is_sure and not may_be_dummy(found)
    return replace(found, confidence=Confidence.CERTAIN) if is_certain else found


@lru_cache(maxsize=16)
def _crossings_with_peers(suspicion: Suspicion) -> list[Crossing]:
    """Return what each peer's record shows. A job is diagnosed often, and its records stay."""
    (own, *peers), offset = suspicion.records, suspicion.offset
    assert offset is not None
    return list(filter(None, (find_crossing(own.record, each.record, offset) for each in peers)))


def _shifted_steps(job: Job, suspicion: Suspicion, offset: Offset) -> ShiftedSteps | None:
    """Return shifted steps, and blame the side with fewer calls if only a skip explains them."""
    shift = _shift_against_peer(suspicion)
    if not (shift and shift.call.site and offset.agreed):
        return None
    ways = ways_past(shift.call.site)
    is_rare = _calls_per_step(suspicion.timeline) <= SHARED_STREAM_SHARE * abs(offset.calls)
    if is_rare and any(block.checks_rank for _, block in ways):
        return None  # The ranks share out one stream, and each skips the others' batches.
    blamed = offset.behind if ways and shift.reaches_back else ()
    frame = shift.call.site.user_frame if blamed else None
    start = _moment_of(offset.agreed.issued, suspicion.timeline) or offset.agreed
    end = _moment_of(offset.differed.issued + abs(offset.calls), suspicion.timeline)
    return ShiftedSteps(
        kind=Kind.DESYNC,
        cause=Cause.DIVERGENT_CALL,
        confidence=Confidence.LIKELY if blamed else Confidence.UNDECIDED,
        culprits=_culprits(job, set(blamed), frame),
        since=start.at,
        step=start.step,
        is_dated=True,
        origin=frame and Origin(blamed, frame),
        offset=offset,
        site=shift.call.site,
        last_step=end.step if end else None,
        reaches_back=shift.reaches_back,
    )


@lru_cache(maxsize=16)
def _shift_against_peer(suspicion: Suspicion) -> Shift | None:
    (own, *peers), offset = suspicion.records, suspicion.offset
    assert offset is not None
    return find_shift(own.record, peers[0].record, offset) if peers else None


def _calls_per_step(timeline: Sequence[Moment]) -> float:
    pairs = [(a, b) for a, b in pairwise(timeline) if (b.step or 0) > (a.step or 0)]
    steps = sum((b.step or 0) - (a.step or 0) for a, b in pairs)
    return sum(b.issued - a.issued for a, b in pairs) / max(1, steps)


def _moment_of(issued: int, timeline: Sequence[Moment]) -> Moment | None:
    """Return the time and the step at which the job had made so many calls."""
    for before, after in pairwise(timeline):
        if before.issued <= issued < after.issued:
            share, step = (issued - before.issued) / (after.issued - before.issued), before.step
            if step is not None and after.step is not None:
                step += int(share * max(0, after.step - step))
            return Moment(before.at + share * (after.at - before.at), issued, step)
    return None


def _bypass(job: Job, suspicion: Suspicion) -> Bypass | None:
    records = [each.record for each in suspicion.records]
    frame = user_frame_of(records[0].bypass)
    if len(records) < 2 or not all(map(_has_reduced_nothing, records)):
        return None
    numbers = sorted(rank.rank for rank in job.ranks)
    return Bypass(
        kind=Kind.DESYNC,
        cause=Cause.NO_REDUCTION,
        confidence=Confidence.LIKELY,
        culprits=_culprits(job, set(numbers), frame),
        since=job.known_since,
        step=None,
        is_dated=False,
        origin=frame and Origin(numbers, frame),
        recorded=[each.rank for each in suspicion.records],
    )


def _has_reduced_nothing(record: Record) -> bool:
    """Return whether a rank bypasses DDP, and exchanges no gradients or weights in another way."""
    if record.bypass is None or record.bypass.frames[0].facts.without_gradients:
        return False
    if not all(group.has_calls for group in record.groups):
        return False
    for position in range(len(record.history) - 1, -1, -1):
        call = record.history[position]
        if f"{_DDP_FILE}:" in call.place:
            return record.groups[call.group].size > 1  # The wrapper was made here.
        if call.is_p2p or call.elements > LOGGED_ELEMENTS:
            return False
    return len(record.history) > 0


def _culprits(job: Job, blamed: Collection[int], frame: Frame | None) -> tuple[Culprit, ...]:
    return tuple(Culprit(r, r.process.pid, frame) for r in job.ranks if r.rank in blamed)
