"""Groups ranks by their place in the code, and notes what sets each place apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.diagnosis.ranks.limits import COMPARED_GROUPS, ENOUGH_SAMPLES
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.evidence import Rank
from hangwatch_coordinator.model.stacks import Frame, Guard, Stack, blocks_of, parting_depth
from hangwatch_proto.frames.facts import BRANCHES, CLEAN_UPS, BlockKind


def group_by_stack(assessments: Iterable[Assessment]) -> list[StackGroup]:
    """Return the ranks grouped by their place in the code, the largest group first."""
    found: dict[str, list[Assessment]] = defaultdict(list)
    for each in assessments:
        found[each.stack.place if each.stack else ""].append(each)
    places = sorted(found, key=lambda place: (-len(found[place]), place))
    return [StackGroup(found[place][0].stack, found[place]) for place in places]


def fill_in_guards_and_visits(
    groups: Sequence[StackGroup], also_entered: Sequence[Stack] = ()
) -> None:
    """Set each group's `guard`, `was_visited`, `is_usual` and `is_odd`.

    A guard is an `if`, `except` or `finally` that only this group is under. The other three say
    whether the job was seen at the group's place while it was healthy.

    `also_entered` are places that the others have just passed, so their blocks are no guards.
    """
    compared = [group.stack for group in groups[:COMPARED_GROUPS] if group.stack]
    for group in groups:
        if group.stack is None:
            continue
        others = [stack for stack in compared if stack is not group.stack]
        group.guard = guard_of(group.stack, others, also_entered)
        group.was_visited = any(rank.visits for rank in _ranks_on_main_thread(group))
        group.is_usual = group.was_visited or has_mark(group.stack, Mark.ROUTINE)
        is_known = any(
            rank.healthy_samples >= ENOUGH_SAMPLES for rank in _ranks_on_main_thread(group)
        )
        group.is_odd = is_known and not group.is_usual


def _ranks_on_main_thread(group: StackGroup) -> Iterator[Rank]:
    """Yield the members that train on their main thread, as healthy samples are only of that."""
    return (each.rank for each in group.members if each.thread is each.rank.process.main_thread)


def usual_step(groups: Iterable[StackGroup]) -> int | None:
    """Return the step that more ranks of these groups are at than any other."""
    steps: Counter[int] = Counter()
    for group in groups:
        steps.update(group.steps)
    top = steps.most_common(2)
    return top[0][0] if top and (len(top) == 1 or top[0][1] > top[1][1]) else None


def guard_of(
    stack: Stack, others: Sequence[Stack], also_entered: Sequence[Stack] = ()
) -> Guard | None:
    """Return the branch or clean-up that only this stack is under, from where the stacks part."""
    shared = blocks_of([*others, *also_entered])
    for frame in stack.frames[::-1][parting_depth(stack, others) :]:
        if not frame.location.package:
            for block in reversed(frame.facts.blocks):
                is_own = (frame.location.short, block.line) not in shared
                if is_own and block.kind in (*BRANCHES, *CLEAN_UPS):
                    return Guard(frame, block)
    return None


def is_transfer(stack: Stack | None) -> bool:
    """Return whether a stack is in a send or a receive."""
    return bool(re.search("send|recv", meaning_of(stack).call))


def are_alternatives(one: Stack | None, other: Stack | None) -> bool:
    """Return whether two stacks are in the same collective, in the two branches of one `if`.

    A broadcast is often written so, for its root and for the rest.
    """
    if not (one and other) or (call := meaning_of(one).call) != meaning_of(other).call:
        return False
    depth = parting_depth(one, [other])
    frames = [stack.frames[~depth] for stack in (one, other) if depth < len(stack.frames)]
    return (
        len(frames) == 2
        and not is_transfer(one)
        and not call.startswith("wait")
        and (_is_in_else_of(*frames) or _is_in_else_of(*frames[::-1]))
    )


def _is_in_else_of(frame: Frame, other: Frame) -> bool:
    """Return whether a frame is in a later branch of the `if` that another is directly under."""
    blocks, theirs = frame.facts.blocks, other.facts.blocks
    if not (theirs and theirs[-1] in blocks[:-1] and frame.location.short == other.location.short):
        return False
    later = blocks[blocks.index(theirs[-1]) + 1 :]
    return all(block.kind in (BlockKind.ELSE, BlockKind.ELIF) for block in later)
