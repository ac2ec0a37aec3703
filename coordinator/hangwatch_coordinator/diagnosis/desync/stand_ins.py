"""Tells a dummy call, which stands in for that of a dropped batch, from a call too many.

A rank that makes one, and does not count that batch as a step, has the same offset and the same
record as a rank that makes an extra call. Only the source around the two calls tells them apart.
"""

from collections.abc import Collection
from itertools import takewhile, zip_longest

from hangwatch_coordinator.diagnosis.desync.limits import CALLS_WHILE_READ
from hangwatch_coordinator.model.desync import Offset
from hangwatch_coordinator.model.findings import Mispairing
from hangwatch_coordinator.model.stacks import Stack, loops_of, skips_of
from hangwatch_proto.frames.facts import BRANCHES, LOOPS, BlockKind, object_id

_LATER_BRANCHES = (BlockKind.ELIF, BlockKind.ELSE)


def is_stand_in(site: Stack | None, usual: Stack | None, offset: Offset) -> bool:
    """Return whether a call is made in place of the usual one, and leaves the ranks even.

    That is so if it is in a branch that skips the usual call. If the loop ends by the step that
    was not counted, the rank still makes one call too many, at the end.
    """
    if not (site and usual and _may_have_stand_in(usual, offset)) or _ends_by_count(usual, offset):
        return False
    skips = {(frame.location.short, block) for frame, block in skips_of(usual)}
    return any(
        (frame.location.short, block) in skips and not (inner and inner.kind in _LATER_BRANCHES)
        for frame in site.frames
        for block, inner in zip_longest(frame.facts.blocks, frame.facts.blocks[1:])
    )


def may_be_dummy(finding: Mispairing) -> bool:
    """Return whether the calls that are blamed as extra could be dummies, for all that is known.

    After a dummy call the same lines pair up again. They do so after an extra call too, if a step
    makes all its calls from one line.
    """
    offset, (own, theirs) = finding.offset, finding.calls
    usual = theirs if offset.calls > 0 else own
    is_brief = finding.is_extra and finding.count <= abs(offset.calls) + CALLS_WHILE_READ
    return is_brief and _may_have_stand_in(usual.site, offset)


def _may_have_stand_in(usual: Stack | None, offset: Offset) -> bool:
    """Return whether a round of a loop may go without both its usual call and its step."""
    if not (usual and usual.user_frame and usual.user_frame.facts.knows_function):
        return True
    loops = loops_of(usual)
    if loops and has_step(loops[0][0].facts.loop_targets, offset):
        return False
    frames = (frame for frame in usual.frames if not frame.location.package)
    blocks = (block for frame in frames for block in frame.facts.blocks[::-1])
    in_round = takewhile(lambda block: block.kind not in LOOPS, blocks)
    return bool(skips_of(usual)) or any(block.kind in BRANCHES for block in in_round)


def _ends_by_count(usual: Stack, offset: Offset) -> bool:
    """Return whether the loop around a call tests a step to end, and does not only run out."""
    for frame, loop in loops_of(usual)[:1]:
        breaks = any(block.kind in BRANCHES for block in frame.facts.loop_exits)
        if breaks or loop.kind is BlockKind.WHILE:
            return has_step(frame.facts.loop_bounds, offset)
    return False


def has_step(variables: Collection[int], offset: Offset) -> bool:
    """Return whether one of a loop's variables is a step by which the ranks were compared."""
    return any(object_id(name) in variables for name in offset.step_names)
