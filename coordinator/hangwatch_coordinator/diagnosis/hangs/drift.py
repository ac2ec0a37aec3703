"""Finds ranks that are out of step although their pattern of calls never broke.

Where a step makes only one call, or is left out whole, a record looks the same with the step as
without it. The ranks then drift apart until one reaches a rarer call, which is not at fault.
"""

import itertools

from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.hangs.deadlock_sides import ComparedSides, repeats_its_call
from hangwatch_coordinator.diagnosis.hangs.limits import MOST_SKIPPED_STEPS
from hangwatch_coordinator.diagnosis.ranks.progress import called_at
from hangwatch_coordinator.diagnosis.ranks.stack_groups import is_transfer
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.collectives import DepartureKind, Drift, DriftKind
from hangwatch_coordinator.model.evidence import NEVER, Rank
from hangwatch_coordinator.model.stacks import (
    Frame,
    Stack,
    blocks_of,
    loops_of,
    parting_depth,
    skips_of,
    skips_open_to,
)
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.counter_names import is_named_epoch
from hangwatch_proto.frames.facts import CLEAN_UPS, BlockKind, object_id


def find_drift(compared: ComparedSides) -> Drift | None:
    """Return how two sides got out of step, unless their calls already show where they parted."""
    sides, departure = compared.sides, compared.departure
    if departure and (departure.calls_since or departure.kind is not DepartureKind.EXTRA):
        return None
    if len(sides) != 2 or compared.key or any(is_transfer(side.stack) for side in sides):
        return None
    return _drift_by_missed_calls(sides[1], sides[0]) or _drift_by_missed_calls(sides[0], sides[1])


def find_passed_call(compared: ComparedSides, suspects: frozenset[int]) -> Drift | None:
    """Return the drift if the suspects have gone past a new call in which the other side waits.

    The suspects' own call is then merely their next one.
    """
    sides = compared.sides
    if len(sides) != 2 or compared.key or compared.departure:
        return None
    for short, rest in (sides[::-1], sides):
        site, own = rest.stack, short.stack
        is_innocent = suspects.issuperset(short.numbers) and not short.guard
        if not (site and own and is_innocent) or rest.is_usual or is_transfer(site):
            continue
        ways = skips_open_to(own, site)
        ways += [(rest.guard.frame, rest.guard.condition)] if rest.guard else []
        if ways and _is_past(short.members[0], own, rest.members[0], site):
            return Drift(DriftKind.PASSED_OVER, short.numbers, rest.numbers, site, None, 0, ways)
    return None


def _is_past(one: Assessment, stack: Stack, other: Assessment, site: Stack) -> bool:
    """Return whether a rank is further on in the program than another, and has left no loop."""
    loops = {(frame.location.short, block.line) for frame, block in loops_of(site)}
    lead = _lead_in_steps(one, other, site) if loops else 0
    frames = _parting_frames(stack, site)
    is_further_down = frames is not None and frames[0].line > frames[1].line
    return loops <= blocks_of([stack]) and (lead == 1 or (lead == 0 and is_further_down))


def _drift_by_missed_calls(short: StackGroup, rest: StackGroup) -> Drift | None:
    """Return the drift if one side has made a repeated call fewer times than the other side.

    `rest` is the side that waits in that call, and `short` is the side that may have missed it.
    Steps show this if `short` is as far on with fewer calls. Otherwise the sign is that `short` has
    already left the loop around the call.
    """
    site, guard = rest.stack, None if short.was_visited and _is_usual(short) else short.guard
    is_own_call = guard and (guard.block.checks_rank or guard.block.kind in CLEAN_UPS)
    if not (site and short.stack and _is_usual(rest)) or is_own_call:
        return None
    one, other = short.members[0], rest.members[0]
    lead = _lead_in_steps(one, other, site)
    if not lead and _are_in_branches_of_one_if(short.stack, site):
        return None
    loops, entered = loops_of(site), blocks_of([short.stack])
    left = [frame for frame, block in loops if (frame.location.short, block.line) not in entered]
    # A rank that has left the loop at the others' step may have ended it there.
    may_have_stopped = bool(left and left[0].facts.loop_exits) and not lead
    recorded, is_few, steps = _length_if_too_short(short), short.size <= rest.size, None
    kind: DriftKind | None = None
    if lead is not None and not may_have_stopped and _has_made_fewer(one, other, rest, lead):
        # With fewer batches in each of several epochs, a rank also gets ahead.
        is_whole = bool(one.rank.record and not recorded and len(left) < 2)
        kind = _drift_kind_by_steps(lead, site, is_few=is_few, is_all_recorded=is_whole)
        steps = (one.step.value, other.step.value) if one.step and other.step else None
    elif left and not guard and (lead or 0) >= 0:
        if is_few and skips_of(site):
            kind = DriftKind.MAY_HAVE_SKIPPED
        elif recorded and not may_have_stopped:
            kind = DriftKind.UNEXPLAINED
    if kind is None or (kind is DriftKind.UNEXPLAINED and not one.rank.record):
        return None
    return Drift(kind, short.numbers, rest.numbers, site, steps, recorded)


def _drift_kind_by_steps(
    lead: int, site: Stack, *, is_few: bool, is_all_recorded: bool
) -> DriftKind | None:
    """Return why a side has made fewer calls, though it is `lead` steps ahead of the other.

    `is_few` says that it is not the larger side, and `is_all_recorded` that its record reaches back
    to when the sides were in step.
    """
    if lead > MOST_SKIPPED_STEPS:
        return DriftKind.STEPS_APART
    if not loops_of(site):  # A trainer's loop, on which its library has advice of its own.
        return None
    if is_few and (skips_of(site) or (is_all_recorded and lead < 2)):
        return DriftKind.SKIPPED
    return DriftKind.STEPS_APART if is_all_recorded and lead > 1 else DriftKind.UNEXPLAINED


def _is_usual(side: StackGroup) -> bool:
    """Return whether a side has made its call before, by its record or else by its samples."""
    return repeats_its_call(side) if side.call else side.is_usual


def _lead_in_steps(one: Assessment, other: Assessment, site: Stack) -> int | None:
    """Return how many steps one rank is ahead of another, if their counters can be compared."""
    if not (one.step and other.step) or _has_old_step(other):
        return None
    lead, epochs = one.step.value - other.step.value, (_epoch_of(one.rank), _epoch_of(other.rank))
    if lead <= 0 and _has_old_step(one):
        return None
    is_far = lead > MOST_SKIPPED_STEPS and other.step.value > MOST_SKIPPED_STEPS
    if None not in epochs and epochs[0] != epochs[1]:
        may_restart = other.step.loop_variable or _counts_innermost_loop(other, site)
        return lead if is_far and not may_restart else None
    # The other rank may have begun an epoch, and with it a new count.
    may_have_restarted = None in epochs and len(loops_of(site)) != 1 and lead > 1 and not is_far
    counts_outer_loop = other.step.loop_variable and not _counts_innermost_loop(other, site)
    return None if may_have_restarted or (counts_outer_loop and not is_far) else lead


def _has_old_step(each: Assessment) -> bool:
    """Return whether a rank's step was last read before its last call, as after a `return`."""
    stuck_at = min(each.since, called_at(each.rank)) if each.rank.call_counts else each.since
    return each.step is not None and NEVER < each.step.read_at < stuck_at


def _epoch_of(rank: Rank) -> int | None:
    return next((c.value for c in rank.process.counters if is_named_epoch(c.name)), None)


def _counts_innermost_loop(each: Assessment, site: Stack) -> bool:
    """Return whether a rank's step is the variable of the innermost loop around a call."""
    step, loops = each.step, loops_of(site)
    if not (step and loops and loops[0][0].function == step.function):
        return False
    # A host that has run ahead may be out of the loop, and `loop_variable` is about where it is.
    is_target = object_id(step.name) in loops[0][0].facts.loop_targets
    return is_target or (step.loop_variable and len(loops) == 1)


def _has_made_fewer(one: Assessment, other: Assessment, side: StackGroup, lead: int) -> bool:
    """Return whether `one` is at least as far in its loop as `other`, yet made fewer calls.

    A host runs ahead of its GPU. So this goes by where each host is now, and by the calls that it
    has issued since the one that is stuck.
    """
    site, call = side.stack, side.call
    if not (site and one.stack and other.stack):
        return False
    if call and one.rank.record and other.rank.record:
        fewer = _issued_since(other.rank, site) - _issued_since(one.rank, site)
    else:
        is_in_call = meaning_of(site).wait in (Wait.COLLECTIVE, Wait.BACKWARD)
        fewer = 1 if is_in_call and not (one.rank.gpus or other.rank.gpus) else -1
    is_at_one_place = one.stack.place == other.stack.place
    if fewer == 0:
        return lead > 0 and is_at_one_place
    frames = _parting_frames(one.stack, site)
    is_past = is_at_one_place or (frames is not None and frames[0].line > frames[1].line)
    is_past &= _counts_innermost_loop(other, site)
    return fewer > 0 and (lead > 0 or (lead == 0 and is_past))


def _issued_since(rank: Rank, site: Stack) -> int:
    """Return how many calls a rank has made from a place, from its oldest unfinished call on."""
    if not (record := rank.record) or not record.unfinished:
        return 0
    positions = range(record.unfinished[0], len(record.history))
    return sum(record.history[position].place == site.place for position in positions)


def _parting_frames(stack: Stack, other: Stack) -> tuple[Frame, Frame] | None:
    """Return the frames at which two stacks part, if these are of one function."""
    depth = parting_depth(stack, [other])
    if depth >= min(len(stack.frames), len(other.frames)):
        return None
    own, theirs = stack.frames[~depth], other.frames[~depth]
    is_one_function = (own.location.short, own.function) == (theirs.location.short, theirs.function)
    return (own, theirs) if is_one_function else None


def _are_in_branches_of_one_if(stack: Stack, other: Stack) -> bool:
    """Return whether two calls are in different branches of one `if`, so that none is left out."""
    frames = _parting_frames(stack, other)
    if frames is None:
        return False
    own, theirs = (frame.facts.blocks for frame in frames)
    return any(
        branch.kind in (BlockKind.ELSE, BlockKind.ELIF) and head in others and branch not in others
        for blocks, others in ((own, theirs), (theirs, own))
        for head, branch in itertools.pairwise(blocks)
    )


def _length_if_too_short(side: StackGroup) -> int:
    """Return the length of a side's record if the drift may have begun before it, or else 0.

    The sides were in step at their first call, and when they last met in this side's present call.
    A record that holds either is long enough.
    """
    record, call = side.members[0].rank.record, side.call
    if not (record and call) or repeats_its_call(side):
        return 0
    return len(record.history) if record.history.find(call.group, 1) is None else 0
