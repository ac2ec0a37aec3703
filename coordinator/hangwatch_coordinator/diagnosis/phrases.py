"""Pieces of sentences that the explanations share."""

from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.assess import Assessment
from hangwatch_coordinator.diagnosis.blame import Side
from hangwatch_coordinator.evidence import Rank
from hangwatch_coordinator.stacks import Frame
from hangwatch_coordinator.wording import agree, listing, ranks_phrase


def who(ranks: Sequence[Rank]) -> str:
    """`rank 5 (gpu-02, pid 41207)`, or `ranks 4-7 (gpu-02)`."""
    named = ranks_phrase([rank.rank for rank in ranks])
    if len(ranks) == 1:
        node, pid = ranks[0].node, ranks[0].process.pid
        return f"{named} ({node}, pid {pid})" if node else f"{named} (pid {pid})"
    nodes = {rank.node for rank in ranks}
    return f"{named} on {nodes.pop()}" if len(nodes) == 1 and all(nodes) else named


def who_of(assessments: Sequence[Assessment]) -> str:
    return who([assessment.rank for assessment in assessments])


def numbers_of(assessments: Sequence[Assessment]) -> str:
    return ranks_phrase([assessment.rank.rank for assessment in assessments])


def at(frame: Frame | None) -> str:
    return f" at {frame.place}" if frame else ""


def inside(side: Side) -> str:
    """`in all_reduce at train.py:12`."""
    call, stack = side.members[0].call, side.stack
    if stack is None:
        return f"in {call}"
    packages = [frame.origin.package for frame in stack.library_frames]
    caller = next((name for name in reversed(packages) if name not in ("torch", "python")), "")
    through = f" (through {caller})" if caller and call != "backward" else ""
    return f"in {call}{through}{at(stack.user_frame)}"


def waiting_sides(sides: Sequence[Side]) -> str:
    return listing(
        [
            f"{ranks_phrase(s.numbers)} {agree(len(s.members), 'waits', 'wait')} {inside(s)}"
            for s in sides[:3]
        ]
        + ["…"] * len(sides[3:])
    )


def exception_lines(assessments: Sequence[Assessment]) -> list[str]:
    lines: list[str] = []
    for assessment in assessments:
        if (failure := assessment.rank.failure) and len(lines) < 2:
            verb = "raised" if failure.uncaught else "is still handling"
            where = at(failure.stack.user_frame if failure.stack else None)
            lines.append(f"Rank {assessment.rank.rank} {verb} an exception{where}: {failure.text}")
    return lines
