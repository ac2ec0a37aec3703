"""Builds the finding on ranks that wait for one another, with the line at which they parted."""

from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.hangs.blame import Blame, Suspects, decide_blame
from hangwatch_coordinator.diagnosis.hangs.deadlock_sides import ComparedSides
from hangwatch_coordinator.diagnosis.ranks.culprits import culprit_of
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.collectives import Departure, DriftKind, KeyDifference, Origin
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import MutualWait
from hangwatch_coordinator.model.stacks import Stack, user_frame_of
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind, Reason
from hangwatch_coordinator.model.thresholds import Threshold


def mutual_wait_finding(
    job: Job,
    kind: Kind,
    cause: Cause,
    waiting: Sequence[Assessment],
    since: float,
    suspects: Suspects,
    compared: ComparedSides,
    gone: Sequence[Assessment] = (),
    *,
    rules_out_slow_call: bool,
) -> MutualWait:
    """Return the finding on ranks that wait for one another. The caller decides when it is due."""
    blame = decide_blame(
        job, kind, cause, suspects, compared, rules_out_slow_call=rules_out_slow_call
    )
    # Blame mostly falls on the smallest sides, so the rest need not be searched.
    found: dict[int, Assessment] = {}
    for members in (gone, *(side.members for side in reversed(compared.sides)), waiting):
        if len(found) < len(blame.ranks):
            found |= {each.rank.rank: each for each in members if each.rank.rank in blame.ranks}
    blamed = [found[number] for number in sorted(found)]
    key = compared.key if Reason.LOGGED_KEY in blame.reasons else None
    departure = compared.departure if blame.reasons[:1] == (Reason.LEFT_PATTERN,) else None
    return MutualWait(
        kind=kind,
        cause=cause,
        confidence=blame.confidence,
        culprits=tuple(map(culprit_of, blamed)),
        since=since,
        is_due=False,
        threshold=Threshold.STALL,
        suspects=blamed,
        waiting=waiting,
        sides=compared.sides,
        collectives=compared.collectives,
        transfers=compared.transfers,
        reasons=blame.reasons,
        departure=departure,
        drift=blame.drift,
        key=key,
        origin=_origin(blame, compared.sides, departure, key),
    )


def _origin(
    blame: Blame,
    sides: Sequence[StackGroup],
    departure: Departure | None,
    key: KeyDifference | None,
) -> Origin | None:
    """Return where the ranks parted. With no earlier sign, that is the blamed ranks' call."""
    ranks, site = sorted(blame.ranks), None
    if key:
        ranks, site = key.having, key.value.site
    elif drift := blame.drift:
        site = drift.site if drift.is_skip or drift.kind is DriftKind.MAY_HAVE_SKIPPED else None
    elif departure:
        site = departure.call.site
    elif blame.confidence is not Confidence.UNDECIDED:
        site = next(filter(None, (_site_of(s) for s in sides if s.numbers[0] in blame.ranks)), None)
    frame = user_frame_of(site)
    return Origin(ranks, frame) if frame else None


def _site_of(side: StackGroup) -> Stack | None:
    """Return where the side made the call that its record shows it in."""
    record = side.members[0].rank.record
    return side.call.site if side.call else side.stack if record and record.joining else None
