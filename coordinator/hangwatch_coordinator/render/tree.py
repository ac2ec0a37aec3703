"""Merges the groups' stacks into one tree, which branches where they part."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.explain.wording import age_note, counted, is_old, listing
from hangwatch_coordinator.model.documents import FrameDocument, GroupDocument, ThreadDocument
from hangwatch_coordinator.model.stacks import Frame, Stack


class Member(NamedTuple):
    """One group of ranks in the tree, with its stack."""

    group: GroupDocument
    stack: Stack


@dataclass
class Branch:
    """Frames that some groups share, and the branches into which those groups then part."""

    frames: list[Frame]
    """Outermost first."""
    members: list[Member]
    branches: list["Branch"] = field(default_factory=list)
    """None at a leaf, which has one member."""

    @property
    def ranks(self) -> list[int]:
        return [rank for member in self.members for rank in member.group["ranks"]]

    @property
    def size(self) -> int:
        return sum(len(member.group["ranks"]) for member in self.members)

    @property
    def has_culprit(self) -> bool:
        return any(member.group["is_culprit"] for member in self.members)


class Fold(NamedTuple):
    """Neighbouring frames that need not be read."""

    frames: list[Frame]

    @property
    def label(self) -> str:
        packages = dict.fromkeys(f.location.package or f.location.short for f in self.frames)
        return f"… {counted(len(self.frames), 'frame')} in {listing(list(packages))}"


def frame_of(document: FrameDocument) -> Frame:
    """Return the frame that a document describes."""
    return make_frame(
        document["file"],
        document["line"],
        document["function"],
        ((number, text) for number, text in document.get("source", ())),
        edited=document.get("edited", False),
        package_path=document.get("library_path", ""),
        installed=True,
    )


def stack_of(frames: Sequence[FrameDocument]) -> Stack:
    """Return the stack that a document's `frames` describe."""
    return Stack(map(frame_of, frames))


def choose_groups(
    groups: Sequence[GroupDocument], most: int, *, for_comparison: int
) -> list[GroupDocument]:
    """Return the groups to show, the culprits first.

    However many culprits there are, up to `for_comparison` other groups are kept.
    """
    innocent = [group for group in groups if not group["is_culprit"]]
    room = most - min(len(innocent), for_comparison)
    return ([group for group in groups if group["is_culprit"]][:room] + innocent)[:most]


def dedented(source: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    """Return numbered source lines without the indentation that they share."""
    lines = [(number, text.expandtabs(4)) for number, text in source]
    margin = min((len(text) - len(text.lstrip()) for _, text in lines), default=0)
    return [(number, text[margin:]) for number, text in lines]


def thread_title(thread: ThreadDocument) -> str:
    pid = f" (pid {thread['pid']})" if thread["pid"] else ""
    age = f", stack {thread['stack_age_s']:.0f} s old" if is_old(thread["stack_age_s"]) else ""
    return thread["role"] + pid + age


def build_tree(groups: Sequence[GroupDocument]) -> list[Branch]:
    """Return the roots of the groups' tree, in order. Ranks with no stack get their own."""
    return _split([Member(group, stack_of(group["frames"])) for group in groups], 0)


def _split(members: list[Member], depth: int) -> list[Branch]:
    """Return the branches of groups that share their outermost `depth` frames."""
    by_frame: dict[object, list[Member]] = defaultdict(list)
    for member in members:
        by_frame[_key(member, depth)].append(member)
    branches = []
    for sharing in by_frame.values():
        frames = sharing[0].stack.frames[::-1]
        end = depth if len(sharing) > 1 else len(frames)
        while len(sharing) > 1 and len({_key(member, end) for member in sharing}) == 1:
            end += 1
        below = _split(sharing, end) if len(sharing) > 1 else []
        branches.append(Branch(list(frames[depth:end]), sharing, below))
    return branches


def _key(member: Member, depth: int) -> object:
    """Return what groups must have in common to share their frame at this depth."""
    frames = member.stack.frames
    return (frames[~depth].place, frames[~depth].function) if depth < len(frames) else id(member)


def call_frame(stack: Stack) -> Frame | None:
    """Return the library frame that best names what a thread is doing."""
    library, call = stack.library_frames, meaning_of(stack).call
    return next((f for f in library if f.function == call), next(iter(library), None))


def fold(frames: Sequence[Frame], shown: Sequence[bool]) -> Iterator[Frame | Fold]:
    """Yield the frames that are shown, and one fold for each run of those that are not."""
    for is_shown, pairs in groupby(zip(frames, shown, strict=True), key=lambda pair: pair[1]):
        run = [frame for frame, _ in pairs]
        yield from run if is_shown else [Fold(run)]


def facts(group: GroupDocument) -> str:
    """Sum up a group's readings, as in `waiting, step 1840, GPU 100%, 86 W (spinning)`."""
    parts = ["process ended" if group["activity"] == "gone" else group["activity"]]
    if group["steps"]:
        parts.append(f"step {_span(group['steps'])}{age_note(group['step_age_s'], 'old')}")
    if gpu := group["gpu"]:
        readings = [
            f"{_span(bounds)}{unit}"
            for bounds, unit in ((gpu["utilization_percent"], "%"), (gpu["power_watts"], " W"))
            if bounds
        ]
        pictures = "/".join(gpu["pictures"]).replace("_", " ")
        parts.append(f"GPU {', '.join(readings)} ({pictures})" if readings else f"GPU: {pictures}")
    if is_old(group["stack_age_s"]):
        parts.append(f"stack {group['stack_age_s']:.0f} s old")
    return ", ".join(parts)


def _span(bounds: Sequence[int]) -> str:
    low, high = bounds
    return str(low) if low == high else f"{low}-{high}"
