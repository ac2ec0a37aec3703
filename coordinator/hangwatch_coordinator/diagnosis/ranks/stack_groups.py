"""Sorts ranks by where they stand, and notes what is peculiar to each place."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, meaning_of
from hangwatch_coordinator.model.assessment import Assessment, StackGroup
from hangwatch_coordinator.model.stacks import Frame, Guard, Stack, blocks_of, parting_depth
from hangwatch_proto.frames.facts import BRANCHES, CLEAN_UPS, BlockKind

_ENOUGH_SAMPLES = 3
"""Of a healthy rank, for a place that is not among them to be odd."""
_COMPARED = 16


def group_by_stack(assessments: Iterable[Assessment]) -> list[StackGroup]:
    """The largest first."""
    found: dict[str, StackGroup] = {}
    for assessment in assessments:
        stack = assessment.stack
        key = stack.place if stack else ""
        group = found.get(key)
        if group is None:
            group = found[key] = StackGroup(stack, [])
        group.members.append(assessment)
    return [found[key] for key in sorted(found, key=lambda key: (-len(found[key].members), key))]


def study(groups: Sequence[StackGroup], also_entered: Sequence[Stack] = ()) -> None:
    """`also_entered` are places that the others have just passed, so their blocks are no guards."""
    compared = [group.stack for group in groups[:_COMPARED] if group.stack]
    for group in groups:
        if group.stack is None:
            continue
        others = [stack for stack in compared if stack is not group.stack]
        group.guard = guard_of(group.stack, others, also_entered)
        # The agent keeps its samples of the main thread only.
        sampled = [m.rank for m in group.members if m.thread is m.rank.process.main_thread]
        group.was_visited = any(rank.visits for rank in sampled)
        group.is_usual = group.was_visited or has_mark(group.stack, Mark.ROUTINE)
        is_known = any(rank.healthy_samples >= _ENOUGH_SAMPLES for rank in sampled)
        group.is_odd = is_known and not group.is_usual


def usual_step(assessments: Iterable[Assessment]) -> int | None:
    """The step that more ranks are at than any other."""
    top = Counter(a.step.value for a in assessments if a.step).most_common(2)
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
    """Whether it is in a send or a receive."""
    return bool(re.search("send|recv", meaning_of(stack).call))


def are_alternatives(one: Stack | None, other: Stack | None) -> bool:
    """Whether they are the same collective in the two branches of one `if`, as a broadcast often is
    for its root and for the rest.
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
    return (
        bool(blocks and theirs)
        and frame.location.short == other.location.short
        and blocks[-1].kind in (BlockKind.ELSE, BlockKind.ELIF)
        and theirs[-1] in blocks[:-1]
    )
