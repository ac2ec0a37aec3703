"""Lays out the tree of stacks for a page: what is shown at once, and what unfolds."""

from collections.abc import Sequence
from typing import NamedTuple

from hangwatch_coordinator.model.documents import GroupDocument, OriginDocument, ThreadDocument
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.render.tree import (
    Branch,
    Fold,
    build_tree,
    call_frame,
    choose_groups,
    dedented,
    facts,
    fold,
    frame_of,
    stack_of,
    thread_title,
)

_MOST_GROUPS = 32
_OPEN_GROUPS = 6
_OWN_FRAMES = 3


class Row(NamedTuple):
    """One frame on the page, with the source lines that it quotes."""

    frame: Frame
    is_own: bool
    source: list[tuple[int, str]]


class Folded(NamedTuple):
    """Frames that are hidden until they are clicked."""

    label: str
    rows: list[Row]


class Thread(NamedTuple):
    """A thread or child that is shown below a stack."""

    title: str
    rows: list[Row | Folded]


class PageBranch(NamedTuple):
    """One branch of the tree on the page."""

    ranks: list[int]
    rows: list[Row | Folded]
    branches: list["PageBranch"]
    is_open: bool
    colour: str = ""
    """This and the rest are set at a leaf only."""
    facts: str = ""
    stack_error: str = ""
    awaited: Sequence[Thread] = ()
    others: Sequence[Thread] = ()


def shown_groups(groups: Sequence[GroupDocument]) -> list[GroupDocument]:
    """Return the groups whose stacks a page shows."""
    return choose_groups(groups, _MOST_GROUPS, for_comparison=_OPEN_GROUPS)


def page_branches(
    groups: Sequence[GroupDocument], colours: Sequence[str], *, culprits_only: bool
) -> list[PageBranch]:
    """Return the roots of the groups' tree. With `culprits_only`, other groups start closed."""
    colour_of = {id(group): colour for group, colour in zip(groups, colours, strict=True)}
    opened = {id(g) for g in groups[:_OPEN_GROUPS] if g["is_culprit"] or not culprits_only}

    def page_branch(branch: Branch, *, parts_here: bool) -> PageBranch:
        stacks = [member.stack for member in branch.members]
        result = PageBranch(
            branch.ranks,
            _rows(branch.frames, stacks, parts_here=parts_here),
            [page_branch(below, parts_here=True) for below in branch.branches],
            any(id(member.group) in opened for member in branch.members),
        )
        if branch.branches:
            return result
        group = branch.members[0].group
        return result._replace(
            colour=colour_of[id(group)],
            facts=facts(group),
            stack_error="" if group["frames"] else group["stack_error"] or "none was taken",
            awaited=[_thread(thread) for thread in group["waits_for"]],
            others=[_thread(thread) for thread in group["others"]],
        )

    return [page_branch(root, parts_here=False) for root in build_tree(groups)]


def origin_row(origin: OriginDocument) -> Row:
    frame = frame_of(origin)
    return Row(frame, True, dedented(frame.source))


def _thread(thread: ThreadDocument) -> Thread:
    stack = stack_of(thread["frames"])
    rows = _rows(stack.frames[::-1], [stack], parts_here=False)
    return Thread(thread_title(thread), rows)


def _rows(frames: Sequence[Frame], stacks: list[Stack], *, parts_here: bool) -> list[Row | Folded]:
    """Return a row for each frame that matters, and fold the rest.

    `parts_here` says that the first frame is where these stacks part from the others.
    """
    innermost = {id(stack.user_frame) for stack in stacks}
    own = [id(frame) for frame in frames if not frame.location.package or id(frame) in innermost]
    quoted = innermost.union(own[:1] if parts_here else ())
    called = {id(f) for stack in stacks for f in (call_frame(stack), *stack.library_frames[-1:])}
    kept = quoted.union(own[-_OWN_FRAMES:], called, map(id, frames[:1] if parts_here else ()))

    def row(frame: Frame) -> Row:
        lines = frame.source if id(frame) in quoted else frame.source[-1:]
        return Row(frame, id(frame) in own, dedented(lines))

    return [
        Folded(item.label.removeprefix("… "), [row(frame) for frame in item.frames])
        if isinstance(item, Fold)
        else row(item)
        for item in fold(frames, [id(frame) in kept for frame in frames])
    ]
