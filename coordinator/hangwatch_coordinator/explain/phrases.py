"""Pieces of sentences that the explanations share."""

from collections.abc import Sequence

from hangwatch_coordinator.catalog.meaning import meaning_of, signal_handler_of
from hangwatch_coordinator.catalog.phases import trainer_stage_of
from hangwatch_coordinator.explain.wording import agree, listing, ranks_phrase
from hangwatch_coordinator.model.assessment import Assessment, Role, StackGroup
from hangwatch_coordinator.model.evidence import Process, Rank, Thread
from hangwatch_coordinator.model.stacks import Frame, Stack, parting_depth, user_frame_of
from hangwatch_coordinator.model.terms import Wait
from hangwatch_proto.formats.process_names import DATA_WORKER_NAME

DATA_WORKER = "DataLoader worker"


def who(ranks: Sequence[Rank]) -> str:
    """Name ranks, as in `rank 5 (gpu-02, pid 41207)` or `ranks 4-7 on gpu-02`."""
    named = ranks_phrase([rank.rank for rank in ranks])
    if len(ranks) == 1:
        node, pid = ranks[0].node, ranks[0].process.pid
        about = ", ".join(filter(None, [node, f"pid {pid}" if pid else ""]))
        return f"{named} ({about})" if about else named
    nodes = {rank.node for rank in ranks}
    return f"{named} on {nodes.pop()}" if len(nodes) == 1 and all(nodes) else named


def who_of(assessments: Sequence[Assessment]) -> str:
    return who([assessment.rank for assessment in assessments])


def numbers_of(assessments: Sequence[Assessment]) -> str:
    return ranks_phrase([assessment.rank.rank for assessment in assessments])


def at(frame: Frame | None) -> str:
    """Return words such as ` at train.py:12`, or nothing without a frame."""
    return f" at {frame.place}" if frame else ""


def call_of(stack: Stack | None) -> str:
    """Name the call that a stack is in."""
    return (meaning_of(stack).call or "interpreter shutdown") if stack else "an unknown place"


def role_of(role: Role, process: Process, thread: Thread) -> str:
    """Name a thread, as in `thread loader`, `child ffmpeg` or `DataLoader worker`."""
    if role is Role.THREAD:
        return f"thread {thread.name or thread.id}"
    return DATA_WORKER if role is Role.DATA_WORKER else f"child {process.name}"


def child_named(name: str) -> str:
    return DATA_WORKER if name == DATA_WORKER_NAME else f"child {name}"


def inside(group: StackGroup, others: Sequence[StackGroup] = ()) -> str:
    """Say where a group is, as in `in all_reduce at train.py:12`.

    The caller is added if one of the others is on that line too.
    """
    stack, member = group.stack, group.members[0]
    meaning = meaning_of(stack)
    call = group.call.operation if group.call and meaning.wait is Wait.NONE else call_of(stack)
    is_main = member.thread is member.rank.process.main_thread
    thread = group.call.thread if group.call else "" if is_main else member.thread.name
    packages = [frame.location.package for frame in stack.library_frames] if stack else []
    caller = next((name for name in reversed(packages) if name not in ("torch", "python")), "")
    words = [
        f"in {call}",
        f" (through {caller})" if caller and call != "backward" else "",
        at(user_frame_of(stack)),
        _called_from(stack, others),
        f" during {stage.words}" if (stage := trainer_stage_of(stack)) else "",
        f" on thread {thread}" if thread else "",
    ]
    return "".join(words)


def _called_from(stack: Stack | None, others: Sequence[StackGroup]) -> str:
    frame = user_frame_of(stack)
    twins = [
        o.stack for o in others if o.stack and o.stack is not stack and o.stack.user_frame == frame
    ]
    if stack is None or frame is None or not twins:
        return ""
    parting = stack.frames[::-1][parting_depth(stack, twins) :][:1]
    return "".join(f" from {f.place}" for f in parting if f != frame and not f.location.package)


def waiting_groups(groups: Sequence[StackGroup], others: Sequence[StackGroup] = ()) -> str:
    """Say where the first few groups wait."""
    return listing(
        [
            f"{ranks_phrase(s.numbers)} {agree(len(s.members), 'waits', 'wait')} "
            f"{inside(s, [*groups[:3], *others])}"
            for s in groups[:3]
        ]
        + ["…"] * len(groups[3:])
    )


def signal_handler_lines(stack: Stack | None) -> list[str]:
    if (handler := signal_handler_of(stack)) is None:
        return []
    return [f"It is inside the signal handler `{handler.function}`{at(handler)}."]


def exception_lines(assessments: Sequence[Assessment]) -> list[str]:
    """Say which exceptions the first few of these ranks raised or are handling."""
    lines: list[str] = []
    for assessment in assessments:
        if (failure := assessment.rank.failure) and len(lines) < 2:
            verb = "raised" if failure.uncaught else "is still handling"
            where = at(user_frame_of(failure.stack))
            lines.append(f"Rank {assessment.rank.rank} {verb} an exception{where}: {failure.text}")
    return lines
