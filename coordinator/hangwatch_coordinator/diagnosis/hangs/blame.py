"""Decides which of the ranks that wait for one another went the wrong way, and how sure that is.

Each `suspects_by_...` function weighs one kind of evidence, and returns `Suspects`. Only
`decide_blame` turns those into the `Blame` of a report, whose confidence nothing changes
afterwards. A side is the ranks that wait in the same call.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.diagnosis.calls.limits import HABIT
from hangwatch_coordinator.diagnosis.hangs.deadlock_sides import ComparedSides
from hangwatch_coordinator.diagnosis.hangs.drift import find_drift, find_passed_call
from hangwatch_coordinator.diagnosis.ranks.stack_groups import is_transfer
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.collectives import DepartureKind, Drift, DriftKind, GroupConflict
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.records import Record
from hangwatch_coordinator.model.saved import SavedJob
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import RECORDED_REASONS, Cause, Confidence, Kind, Reason

_STRONG_REASONS = (Reason.RANK_CHECK, Reason.STEP, Reason.GUARD, Reason.OCCASIONAL_CALL)
"""These reasons show why a rank went another way, and not only that it is the odd one out."""
_DEPENDENT_REASONS = (
    Reason.LONE_CALL,
    Reason.UNUSUAL_PLACE,
    Reason.GUARD,
    Reason.OCCASIONAL_CALL,
    Reason.AHEAD,
)
"""These all hold for an innocent rank in a call that its peer skipped, so they count as one."""


class Suspects(NamedTuple):
    """The ranks that one kind of evidence points at, and how firmly."""

    ranks: frozenset[int]
    reasons: tuple[Reason, ...] = ()
    is_decided: bool = True
    """Whether the evidence singles these ranks out. If not, they are only the candidates."""
    is_sure: bool = False
    """Whether the evidence leaves no doubt who went wrong, if the ranks are deadlocked."""


class Blame(NamedTuple):
    """The ranks that a report blames, why, and how sure that is."""

    ranks: frozenset[int]
    reasons: tuple[Reason, ...]
    confidence: Confidence
    drift: Drift | None
    """How they got out of step, if that came before the call at which they now differ."""


def decide_blame(
    job: Job,
    kind: Kind,
    cause: Cause,
    suspects: Suspects,
    compared: ComparedSides,
    *,
    rules_out_slow_call: bool,
) -> Blame:
    """Return the ranks that the report blames, with its reasons and its confidence.

    These are the suspects, unless the ranks drifted out of step earlier or saved files leave out
    too much. `rules_out_slow_call` says that no call that is merely slow could explain the wait.

    The blame is certain only for a deadlock with sure suspects, where a slow call is ruled out, and
    where the job is live or has saved the records of all its ranks.
    """
    if (
        kind is Kind.DEADLOCK
        and cause is not Cause.RANK_EXITED
        and _lacks_evidence_to_blame(job, compared)
    ):
        return Blame(_ranks_of(compared.sides), (), Confidence.UNDECIDED, None)
    drift = _drift_that_fits(compared, suspects) if cause is Cause.DIVERGENT_CALL else None
    if drift:
        suspects = _suspects_by_drift(drift, suspects, compared.sides)
    is_all_seen = not isinstance(job, SavedJob) or job.has_whole_records
    if not suspects.is_decided:
        confidence = Confidence.UNDECIDED
    elif suspects.is_sure and kind is Kind.DEADLOCK and rules_out_slow_call and is_all_seen:
        confidence = Confidence.CERTAIN
    else:
        confidence = Confidence.LIKELY
    return Blame(suspects.ranks, suspects.reasons, confidence, drift)


def as_suspects(ranks: Iterable[Assessment]) -> Suspects:
    """Return these ranks as suspects, with no reason that a report could give."""
    return Suspects(frozenset(each.rank.rank for each in ranks))


def suspects_by_exits(gone: Sequence[Assessment], waiting: Sequence[Assessment]) -> Suspects:
    """Return as suspects the ranks that have exited while the others wait for them.

    If most have finished, it may be the rest that make one call too many.
    """
    return as_suspects(gone)._replace(is_sure=len(gone) < len(waiting))


def suspects_by_conflict(conflict: GroupConflict, records: Mapping[int, Record]) -> Suspects:
    """Return the suspects among ranks that describe one process group differently."""
    counts = [len(ranks) for _, ranks in conflict.versions]
    has_majority = len(counts) > 1 and (counts[0] > counts[1] or conflict.is_about_store)
    blamed = {n for _, ranks in conflict.versions[has_majority:] for n in ranks}
    if conflict.shared_rank in blamed:  # That rank is right to claim its own number.
        blamed, has_majority = blamed - {conflict.shared_rank}, True
    usual, most = conflict.versions[0]
    got_through = not any(records[n].joining for n in blamed)
    if got_through and blamed.isdisjoint(usual.ranks()) and all(records[n].joining for n in most):
        # The odd ranks connected to a group that the rest had made without them.
        blamed = set(most)
    return Suspects(frozenset(blamed), is_decided=has_majority)


def suspects_by_sides(compared: ComparedSides) -> Suspects:
    """Return the suspects among ranks that wait in different calls.

    Each reason points at some of the ranks. The strongest picks the suspects, and each weaker one
    narrows them down, or else counts against them.
    """
    suspected = everyone = _ranks_of(compared.sides)
    supporting: list[Reason] = []
    against: list[Reason] = []
    for reason, ranks in _reasons(compared):
        if not ranks or ranks == everyone:
            continue
        if not supporting:
            suspected = ranks  # A record may point at any rank, even one that only waits behind.
        elif ranks.isdisjoint(suspected):
            against.append(reason)
            continue
        elif supporting[0] not in RECORDED_REASONS:
            suspected &= ranks
        supporting.append(reason)
    return _weigh_reasons(compared, suspected, supporting, against)


def _reasons(compared: ComparedSides) -> Iterator[tuple[Reason, frozenset[int]]]:
    """Yield each reason with the ranks that it points at, the strongest reason first."""
    sides = compared.sides
    if key := compared.key:
        # In a tie the ranks that logged the value are suspected, as they have a line to show.
        yield (
            Reason.LOGGED_KEY,
            frozenset(key.lacking if len(key.lacking) < len(key.having) else key.having),
        )
    if compared.departure:
        yield Reason.LEFT_PATTERN, frozenset(compared.departure.ranks)
    step = compared.step
    leads = {id(s): s.step - step for s in sides if step is not None and s.step is not None}
    ahead = [s for s in sides if leads.get(id(s), 0) > 0 and _is_outnumbered(s, sides)]
    # Stages of a pipeline are under checks of their rank by design, so steps say more there.
    passed_by = _past_a_transfer(sides)
    ahead, has_check = passed_by or ahead, not passed_by and any(map(_has_rank_check, sides))
    # Where one rank has run on into the next step, the rest may be right to be under their `if`.
    guarded = [s for s in sides if s.guard and not s.is_usual and (not ahead or s in ahead)]
    found = {
        Reason.CALL_COUNT: (side for side in sides if side.has_odd_count),
        Reason.RANK_CHECK: filter(_has_rank_check, sides) if has_check else (),
        Reason.LONE_CALL: (s for s in sides if s.is_lone and s.size <= sides[-1].size),
        Reason.UNUSUAL_PLACE: _at_unusual_places(sides, guarded)
        if not (has_check or passed_by)
        else (),
        Reason.STEP: (side for side in sides if abs(leads.get(id(side), 0)) > 1),
        Reason.AHEAD: ahead,
        Reason.GUARD: (guarded or _past_a_usual_call(sides)) if not has_check else (),
        Reason.OCCASIONAL_CALL: (s for s in sides if has_mark(s.stack, Mark.OCCASIONAL)),
        Reason.FEWER: (side for side in sides if _is_outnumbered(side, sides)),
    }
    for reason, pointed in found.items():
        yield reason, _ranks_of(pointed)


def _ranks_of(sides: Iterable[StackGroup]) -> frozenset[int]:
    return frozenset[int]().union(*(side.numbers for side in sides))


def _past_a_transfer(sides: Sequence[StackGroup]) -> list[StackGroup]:
    """Return the sides that are at a later step than another, if all wait to send or receive."""
    steps = [side.step for side in sides if side.step is not None and is_transfer(side.stack)]
    if len(steps) < len(sides) or not steps:
        return []
    return [side for side, step in zip(sides, steps, strict=True) if step > min(steps)]


def _has_rank_check(side: StackGroup) -> bool:
    """Return whether a side is under a check of the rank that the healthy job was not seen in."""
    return side.is_under_rank_check and not side.was_visited


def _is_outnumbered(side: StackGroup, sides: Sequence[StackGroup]) -> bool:
    """Return whether a side is smaller than the one largest. `sides` has the largest first."""
    return side.size < sides[0].size and (len(sides) < 2 or sides[1].size < sides[0].size)


def _at_unusual_places(
    sides: Sequence[StackGroup], guarded: Sequence[StackGroup]
) -> list[StackGroup]:
    """Return the sides at a place where the healthy job was not seen, if another side was.

    When most ranks reach a new place under no condition, that is where the program leads.
    """
    if not any(side.is_usual for side in sides):
        return []
    is_majority = _is_outnumbered(sides[-1], sides)
    return [
        s
        for s in sides
        if not s.is_usual and (s in guarded or s is not sides[0] or not is_majority)
    ]


def _past_a_usual_call(sides: Sequence[StackGroup]) -> list[StackGroup]:
    """Return the sides that left out a conditional call in which the job has often been seen."""
    guarded = [side for side in sides if side.guard and side.was_visited]
    return [s for s in sides if not s.guard and guarded and s.size <= guarded[0].size]


def _weigh_reasons(
    compared: ComparedSides,
    suspected: frozenset[int],
    supporting: Sequence[Reason],
    against: Sequence[Reason],
) -> Suspects:
    """Return these ranks as suspects, as decided and sure as the reasons for and against allow."""
    blamed = [side for side in compared.sides if not suspected.isdisjoint(side.numbers)]
    if supporting and supporting[0] in RECORDED_REASONS:
        is_sure = _is_proven(compared, suspected, supporting)
    elif len(blamed) != 1 or not supporting:
        return Suspects(suspected, tuple(supporting), is_decided=False)
    else:
        is_sure = (
            not against and len(compared.sides) == 2 and _is_corroborated(blamed[0], supporting)
        )
    # When two threads race, the rank that came out differently did nothing that the rest did not.
    is_race = len({side.call.thread for side in compared.sides if side.call}) > 1
    return Suspects(suspected, tuple(supporting), is_sure=is_sure and not is_race)


def _is_proven(
    compared: ComparedSides, suspected: frozenset[int], supporting: Sequence[Reason]
) -> bool:
    """Return whether the records leave no doubt about the suspects.

    A record shows who did something new. That may yet be right, and the others wrong to miss it,
    unless the suspects are the few, or have left out what all ranks always did.
    """
    others = sum(side.size for side in compared.sides) - len(suspected)
    departure = compared.departure
    if (key := compared.key) and supporting[0] is Reason.LOGGED_KEY:
        return len(suspected) < others and (key.is_hook_shared or key.having[0] in suspected)
    if departure is None:
        return False
    if departure.is_contested or departure.times < HABIT:
        return False
    if departure.kind in (DepartureKind.SKIPPED, DepartureKind.REORDERED):
        return len(suspected) <= others
    is_few = len(suspected) < others and departure.group.size > 2
    return is_few or Reason.RANK_CHECK in supporting


def _is_corroborated(side: StackGroup, supporting: Sequence[Reason]) -> bool:
    """Return whether two independent reasons point at a side, and one is in `_STRONG_REASONS`.

    Being the smaller side does not count in a subgroup, where the larger may only wait behind.
    """
    reasons = set(supporting)
    if may_be_in_subgroup(side):
        reasons -= {Reason.FEWER, Reason.STEP}
    count = len(reasons.difference(_DEPENDENT_REASONS)) + (
        not reasons.isdisjoint(_DEPENDENT_REASONS)
    )
    return count >= 2 and not reasons.isdisjoint(_STRONG_REASONS)


def may_be_in_subgroup(side: StackGroup) -> bool:
    """Return whether a side's call may be on a group of only some of the job's ranks."""
    frame = user_frame_of(side.stack)
    is_named = frame is not None and frame.facts.names_group
    return is_named or has_mark(side.stack, Mark.SUBGROUP)


def _lacks_evidence_to_blame(job: Job, compared: ComparedSides) -> bool:
    """Return whether saved files leave out too much to tell which side went the wrong way."""
    if not isinstance(job, SavedJob):
        return False
    # A rank without a place may be anywhere, and a log does not name the peer of a send or recv.
    is_unplaced = any(side.call is None and side.stack is None for side in compared.sides)
    has_unknown_peer = job.has_only_log and any(is_transfer(s.stack) for s in compared.sides)
    has_mismatch = any(each.is_mismatched for each in compared.collectives)
    return is_unplaced or has_unknown_peer or (job.may_cross_groups and not has_mismatch)


def _drift_that_fits(compared: ComparedSides, suspects: Suspects) -> Drift | None:
    """Return how the sides got out of step, unless other evidence blames the larger side.

    A drift blames the smaller side. In a subgroup that may be wrong, since most of the larger side
    may only wait behind. Steps that are far apart still count, as they explain why the larger side
    came early.
    """
    drift = find_drift(compared) or find_passed_call(compared, suspects.ranks)
    if drift is None or compared.sides[0].size == compared.sides[1].size:
        return drift
    larger = compared.sides[0]
    is_plain = drift.kind is DriftKind.STEPS_APART and not larger.bystanders
    return drift if is_plain or suspects.ranks != frozenset(larger.numbers) else None


def _suspects_by_drift(drift: Drift, suspects: Suspects, sides: Sequence[StackGroup]) -> Suspects:
    """Return the suspects of a drift, which replace those that the present calls point at.

    The call at which they now differ is then only where the drift came to light.
    """
    if drift.kind is DriftKind.MAY_HAVE_SKIPPED and suspects.ranks == frozenset(drift.short):
        basis = Suspects(suspects.ranks) if drift.recorded_calls else suspects
        return basis._replace(reasons=(Reason.DRIFT,))
    is_tie = sides[0].size == sides[1].size
    if drift.kind is DriftKind.UNEXPLAINED and is_tie:
        return Suspects(frozenset((*drift.short, *drift.rest)), is_decided=False)
    ranks = frozenset(drift.short if is_tie else sides[1].numbers)
    is_sure = (
        suspects.is_sure and suspects.ranks == ranks and drift.is_skip and not drift.recorded_calls
    )
    return Suspects(ranks, (Reason.DRIFT,), is_sure=is_sure)
