"""Puts into words why ranks that wait for one another cannot meet."""

from collections.abc import Sequence

from hangwatch_coordinator.catalog.advice import GENERAL_ADVICE
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of, signal_handler_of
from hangwatch_coordinator.diagnosis.hangs.deadlock_sides import repeats_its_call
from hangwatch_coordinator.diagnosis.ranks.stack_groups import is_transfer
from hangwatch_coordinator.explain import calls, phrases
from hangwatch_coordinator.explain.advice import Situation, advise, facts_that_hold, library_entry
from hangwatch_coordinator.explain.cut import cut_advice, cut_lines, cut_verdict
from hangwatch_coordinator.explain.drift import advice_for_drift, drift_lines, usual_call
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.loops import advice_for_leaving, advice_for_skip
from hangwatch_coordinator.explain.wording import agree, ranks_phrase, sentence
from hangwatch_coordinator.model.advice import Fact
from hangwatch_coordinator.model.assessment import Assessment, Detail, StackGroup
from hangwatch_coordinator.model.collectives import DepartureKind
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import MutualWait
from hangwatch_coordinator.model.stacks import Stack, skips_open_to, user_frame_of
from hangwatch_coordinator.model.terms import Cause, Confidence, Reason, Wait
from hangwatch_proto.frames.facts import CLEAN_UPS

_COMPARED_SIDES = 8


def explain_mutual_wait(finding: MutualWait, job: Job) -> Explanation:
    """Return the summary, the evidence and the advice for a deadlock or a stuck link."""
    numbers = set(finding.blamed)
    blamed = [side for side in finding.sides if not numbers.isdisjoint(side.numbers)]
    others = [side for side in finding.sides if side not in blamed]
    lead = blamed[0] if blamed and finding.cause is Cause.DIVERGENT_CALL else None
    shown = lead or finding.sides[0]
    origin, culprit = finding.origin, next(iter(finding.culprits), None)
    drift, has_exited = finding.drift, finding.cause is Cause.RANK_EXITED
    other_stacks = tuple(side.stack for side in others[:_COMPARED_SIDES] if side.stack)
    is_decided = finding.confidence is not Confidence.UNDECIDED
    own_advice = advice_for_drift(drift) if drift else cut_advice(finding)
    advice = GENERAL_ADVICE[finding.cause]
    skipped = _skipped_site(finding)
    is_guarded = lead is not None and (lead.guard or _others_returned(lead, other_stacks))
    # A rank that has gone on since its skip may have left any loop in the usual way.
    has_gone_on = skipped and (drift or (finding.departure and finding.departure.calls_since))
    if has_exited or (lead and is_decided and not (is_guarded or has_gone_on)):
        left, may_skip = lead.stack if lead else None, has_exited or drift is not None
        advice = advice_for_leaving(left, other_stacks, may_have_skipped=may_skip) + advice
    if not any(suspect.rank.failure for suspect in finding.suspects):
        own_advice += advice_for_skip(skipped)
    situation = Situation(
        cause=finding.cause,
        stack=finding.suspects[0].stack if finding.suspects and not lead else shown.stack,
        frame=origin.frame if origin else culprit.frame if culprit else user_frame_of(shown.stack),
        facts=_facts(finding, job, lead, other_stacks),
        other_stacks=other_stacks,
        skipped=skipped if lead else None,
        is_decided=is_decided,
        own_advice=own_advice,
    )
    return Explanation(
        sentence(_summary(finding, job, blamed, others)),
        _observed(finding, job, lead if len(blamed) == 1 else None, others),
        *advise(situation, advice),
    )


def _skipped_site(finding: MutualWait) -> Stack | None:
    """Return where the call is made that the culprits are known to have left out."""
    drift, departure = finding.drift, finding.departure
    if drift and drift.is_skip:
        return drift.site
    return departure.call.site if departure and departure.kind is DepartureKind.SKIPPED else None


def _others_returned(lead: StackGroup, others: Sequence[Stack]) -> bool:
    """Return whether the lead's call is new, and stands after a `return` under a rank check."""
    if lead.stack is None or lead.is_usual or not others:
        return False
    return any(block.checks_rank for _, block in skips_open_to(others[0], lead.stack))


def _facts(
    finding: MutualWait, job: Job, lead: StackGroup | None, others: Sequence[Stack]
) -> frozenset[Fact]:
    departure, conflict = finding.departure, finding.conflict
    threads = {bool(side.call.thread) for side in finding.sides if side.call}
    # A call that the others have never made before is not one that the lead has passed over.
    has_new_call = any(
        side.call and not side.was_visited for side in finding.sides if side is not lead
    )
    # Advice that rests on a guard would take one side.
    decided = lead if finding.confidence is not Confidence.UNDECIDED else None
    guard, stack = (decided.guard, decided.stack) if decided else (None, None)
    others_returned = decided and _others_returned(decided, others)
    return facts_that_hold(
        {
            Fact.GUARDED: guard or others_returned,
            Fact.RANK_CHECK: (guard and guard.condition.checks_rank)
            or others_returned
            or has_mark(stack, Mark.ON_ONE_RANK),
            Fact.HIDDEN_CALL: library_entry(stack),
            Fact.IN_TRAINER_STEP: has_mark(stack, Mark.IN_TRAINER_STEP),
            Fact.IN_SIGNAL_HANDLER: signal_handler_of(stack),
            Fact.MADE_BY_ALL: decided and repeats_its_call(decided),
            Fact.IN_CLEAN_UP: guard and guard.block.kind in CLEAN_UPS,
            Fact.RAISED: any(suspect.rank.failure for suspect in finding.suspects),
            Fact.IN_SETUP: Detail.IN_SETUP in [each.detail for each in finding.waiting],
            Fact.WAITS_FOR_GPU: lead and not lead.call and _waits_for_its_gpu(lead),
            Fact.SNAPSHOT: job.is_snapshot,
            Fact.HAS_PROBE: any(rank.has_probe for rank in job.ranks),
            Fact.ONE_NODE: all(rank.node == job.ranks[0].node for rank in job.ranks)
            and not finding.cut,
            Fact.CALLS_MATCH: any(not (c.absent or c.unrecorded) for c in finding.collectives),
            Fact.MOST_EXITED: len(finding.suspects) > len(finding.waiting),
            Fact.KEYS_DIFFER: finding.key,
            Fact.GROUPS_CONFLICT: conflict,
            Fact.STORES_DIFFER: conflict and conflict.is_about_store,
            Fact.SKIPPED: (departure and departure.kind is DepartureKind.SKIPPED)
            or (finding.drift and finding.drift.is_skip),
            Fact.AHEAD: Reason.AHEAD in finding.reasons[:1]
            and lead
            and not (lead.guard or has_new_call),
            Fact.ALL_TRANSFER_ALIKE: _all_transfer_alike(finding),
            Fact.DRIFTED: departure and departure.calls_since,
            Fact.TWO_THREADS: len(threads) > 1
            and any(c.is_mismatched for c in finding.collectives),
            Fact.SIZES_DIFFER: _difference(finding) == _ANOTHER_SIZE,
            Fact.TRANSFERS: finding.transfers,
            Fact.ALL_QUEUED: finding.transfers
            and all(each.is_queued for each in finding.transfers),
        }
    )


def _steps(side: StackGroup) -> str:
    low, high = min(side.steps, default=None), max(side.steps, default=None)
    return f"step {low}" if low == high else f"steps {low} to {high}"


def _observed(
    finding: MutualWait, job: Job, lead: StackGroup | None, others: Sequence[StackGroup]
) -> list[str]:
    lines = calls.collective_lines(finding.collectives, job, finding.sides)
    lines += calls.transfer_lines(finding.transfers)
    lines += phrases.exception_lines(finding.suspects)
    lines += _metric_lines(finding.suspects)
    if lead and others and Reason.AHEAD in finding.reasons:
        steps = f"{_steps(lead)}, and {ranks_phrase(others[0].numbers)} on {_steps(others[0])}"
        verb = agree(len(lead.members), "is", "are")
        lines.append(sentence(f"{ranks_phrase(lead.numbers)} {verb} on {steps}"))
    if finding.departure:
        lines.append(calls.departure_line(finding.departure))
    lines += _hidden_call_lines("The skipped line", _skipped_site(finding))
    if finding.drift:
        lines += drift_lines(finding.drift)
    elif lead and others and finding.reasons and not finding.key:
        lines += _how_it_differs(lead, others[0], is_recorded=finding.departure is not None)
    if lead and not (finding.key or finding.drift):
        lines += _how_it_came_to_call(lead)
    if finding.cut:
        lines += cut_lines(finding.cut)
    elif (
        finding.cause is Cause.COMMUNICATION
        and len(finding.sides) > 1
        and not (job.is_snapshot or finding.collectives)
    ):
        lines.append(
            "The ranks are on different lines, but nothing shows that to be unusual for them."
        )
    lines += calls.run_ahead_lines(finding.sides)
    return lines + calls.missing_record_lines(finding.waiting)


def _summary(
    finding: MutualWait, job: Job, blamed: Sequence[StackGroup], others: Sequence[StackGroup]
) -> str:
    suspects, sides = finding.suspects, finding.sides
    named, verb = phrases.who_of(suspects), agree(len(suspects), "is", "are")
    if finding.cause is Cause.COMMUNICATION:
        if job.is_snapshot:
            return f"{phrases.waiting_groups(sides)}. The stacks do not show who is at fault"
        waits, where = f"{phrases.waiting_groups(sides)}, and no data moves", cut_verdict(finding)
        return f"{where}. {sentence(waits)}" if where else waits
    if finding.cause is Cause.RANK_EXITED:
        codes = {suspect.rank.exit.code for suspect in suspects if suspect.rank.exit}
        how = "with code 0" if codes == {0} else "with a status that this kernel does not tell"
        if key := finding.key:
            logged = f'{ranks_phrase(key.having)} logged "{key.value.key}" with sync_dist'
            return f"{logged}, and {named} did not, and exited {how}"
        return f"{named} exited {how}, while {phrases.waiting_groups(sides)}"
    if finding.conflict:
        return (
            f"{calls.conflict_summary(finding.conflict)}. {sentence(phrases.waiting_groups(sides))}"
        )
    if finding.key:
        return calls.key_summary(finding.key, suspects)
    if finding.departure and (did := calls.departure_phrase(finding.departure)):
        return f"{named} {did}. Now {phrases.waiting_groups(sides)}"
    if finding.drift and finding.drift.is_skip:
        return f"{named} skipped {usual_call(finding.drift)}. Now {phrases.waiting_groups(sides)}"
    if _all_transfer_alike(finding):
        return f"{named} are {phrases.inside(blamed[0])}, and each waits for another of them"
    everyone = "all ranks"
    if sum(len(side.members) for side in sides) != job.world_size:
        everyone = ranks_phrase([number for side in sides for number in side.numbers])
    together = f"{everyone} are {phrases.inside(sides[0])}"
    if finding.cause is Cause.MISMATCHED_CALL and finding.transfers:
        return f"a send and its recv differ in size or type: {phrases.waiting_groups(sides)}"
    if finding.cause is Cause.MISMATCHED_CALL:
        if finding.confidence is Confidence.UNDECIDED:
            return f"{together}, but some of them called it {_difference(finding)}"
        return f"{together}, but {named} called it {_difference(finding)}"
    if len(sides) == 1:
        return f"{together}, but {named} {verb} at another step"
    if finding.confidence is Confidence.UNDECIDED or not others or not blamed:
        return (
            "the ranks wait for one another in different calls, and the evidence does not say "
            f"which is wrong: {phrases.waiting_groups(sides)}"
        )
    rest = phrases.waiting_groups(others, blamed[:1])
    return f"{named} {verb} {phrases.inside(blamed[0], others[:3])}, while {rest}"


_ANOTHER_SIZE = "with another size or type"


def _difference(finding: MutualWait) -> str:
    """Return how the calls that ranks make on one line differ."""
    mismatched = [each for each in finding.collectives if each.has_unequal_sizes]
    if not mismatched:
        return _ANOTHER_SIZE if finding.transfers else "on another group"
    operations = {made.call.operation for made in mismatched[0].calls}
    return "with another operation" if len(operations) > 1 else _ANOTHER_SIZE


def _all_transfer_alike(finding: MutualWait) -> bool:
    is_plain = finding.cause is Cause.DIVERGENT_CALL and not finding.reasons
    first = finding.sides[0]
    return is_plain and is_transfer(first.stack) and sorted(first.numbers) == finding.blamed


def _waits_for_its_gpu(side: StackGroup) -> bool:
    """Return whether a side waits for its GPU, and is not inside the collective's own call."""
    in_call = side.stack is None or meaning_of(side.stack).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
    return side.members[0].detail is Detail.GPU_SPINS and not in_call


def _metric_lines(suspects: Sequence[Assessment]) -> list[str]:
    return [
        f"Rank {each.rank.rank} is syncing the metric {value.key}."
        for each in suspects[:1]
        for value in (each.rank.record.synced if each.rank.record else ())
        if value.is_current and not value.hook
    ][:1]


def _how_it_came_to_call(side: StackGroup) -> list[str]:
    """Say which library frames hide a collective in a line, or run that line on one rank only."""
    stack, is_on_one_rank = side.stack, has_mark(side.stack, Mark.ON_ONE_RANK)
    lines = phrases.signal_handler_lines(stack)
    if side.guard or is_on_one_rank:
        lines += _hidden_call_lines("That line", stack)
    if is_on_one_rank:
        lines.append("It runs under `rank_zero_only`.")
    return lines


def _hidden_call_lines(subject: str, stack: Stack | None) -> list[str]:
    """Say which function of a library makes a line a collective, if its name does not."""
    if (entry := library_entry(stack)) is None:
        return []
    where = f"`{entry.function}` ({entry.location.short})"
    return [f"{subject} uses {where}, which calls {phrases.call_of(stack)}."]


def _how_it_differs(side: StackGroup, other: StackGroup, *, is_recorded: bool) -> list[str]:
    """Say what sets the blamed side apart from the other, such as an `if` that it is under."""
    named, count, lines = ranks_phrase(side.numbers), len(side.members), []
    if side.guard:
        frame, block = side.guard
        where = "" if frame.text_of(block) else f" at {frame.location.short}:{block.line}"
        lines.append(f"only {named} {agree(count, 'is', 'are')} inside {frame.quote(block)}{where}")
    if side.is_odd and other.is_usual and not is_recorded:
        lines.append(
            f"{named} {agree(count, 'was', 'were')} never seen on that line while the job was "
            "healthy"
        )
    return list(map(sentence, lines))
