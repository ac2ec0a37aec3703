"""The aligned stacks: ranks that are at the same place form one group."""

from collections import defaultdict
from collections.abc import Sequence

from hangwatch_coordinator.diagnosis.assess import Activity, Assessment
from hangwatch_coordinator.diagnosis.finding import Finding
from hangwatch_coordinator.evidence import NEVER, Job, Process, Rank, Thread
from hangwatch_coordinator.report.lines import Document
from hangwatch_coordinator.stacks import Frame, Stack

_DETAILED_GROUPS = 16
_OTHER_THREADS = 16


def group_documents(
    job: Job,
    assessments: Sequence[Assessment],
    finding: Finding | None,
    now: float,
    *,
    native: bool = False,
) -> list[Document]:
    """Each rank once. The culprits come first, and then the largest groups."""
    blamed = {culprit.rank.rank: culprit.pid for culprit in finding.culprits} if finding else {}
    is_death = finding is not None and finding.kind == "death"
    found: dict[tuple[bool, str, Activity], list[Assessment]] = defaultdict(list)
    stacks: dict[tuple[bool, str, Activity], Stack | None] = {}
    for assessment in assessments:
        rank = assessment.rank
        stack = rank.native_stack if native and rank.native_stack else assessment.stack
        if rank.exit:
            stack = rank.exit.stack or stack
        if is_death and rank.failure and rank.failure.uncaught:
            stack = rank.failure.stack or stack
        key = rank.rank not in blamed, stack.place if stack else "", assessment.activity
        found[key].append(assessment)
        stacks[key] = stack
    groups: list[Document] = []
    for key in sorted(found, key=lambda key: (key[0], -len(found[key]), key)):
        members = sorted(found[key], key=lambda member: member.rank.rank)
        group = _group(members, stacks[key], now) | {"is_culprit": not key[0]}
        if len(groups) < _DETAILED_GROUPS:
            group |= _beyond_the_main_thread(members[0], blamed.get(members[0].rank.rank))
        groups.append(group)
    if len(assessments) < job.world_size:
        missing = sorted(set(range(job.world_size)).difference(rank.rank for rank in job.ranks))
        groups.append(_EMPTY | {"ranks": missing, "stack_error": "no agent reports them"})
    return groups


_EMPTY: Document = {
    "ranks": [],
    "thread": None,
    "frames": [],
    "activity": "unknown",
    "is_culprit": False,
    "steps": None,
    "gpu": None,
    "stack_age_s": None,
    "stack_error": None,
    "waits_for": [],
    "others": [],
}


def _group(members: Sequence[Assessment], stack: Stack | None, now: float) -> Document:
    first = members[0].rank
    thread = first.process.threads[0]
    steps = [member.step.value for member in members if member.step]
    ended_at = first.exit.at if first.exit else now
    seen_at = first.exit.stack_at if first.exit else thread.confirmed_at
    if first.failure and stack is first.failure.stack:
        seen_at = first.failure.at
    return _EMPTY | {
        "ranks": [member.rank.rank for member in members],
        "thread": (thread.name or "MainThread") if stack else None,
        "frames": _frames(stack.frames if stack else ()),
        "activity": members[0].activity,
        "steps": [min(steps), max(steps)] if steps else None,
        "gpu": _gpus(members),
        "stack_age_s": round(max(0, ended_at - seen_at), 1) if stack and seen_at > NEVER else None,
        "stack_error": first.process.stack_error or None,
    }


def _gpus(members: Sequence[Assessment]) -> Document | None:
    gpus = [gpu for member in members if not member.rank.exit for gpu in member.rank.gpus]
    if not gpus:
        return None
    percents = [gpu.utilization_percent for gpu in gpus if gpu.utilization_percent is not None]
    watts = [round(gpu.power_watts) for gpu in gpus if gpu.power_watts is not None]
    return {
        "pictures": sorted({gpu.picture for gpu in gpus}),
        "utilization_percent": [min(percents), max(percents)] if percents else None,
        "power_watts": [min(watts), max(watts)] if watts else None,
    }


def _beyond_the_main_thread(assessment: Assessment, blamed_pid: int | None) -> Document:
    """For the group's first rank: where its wait leads, and its other threads and children."""
    rank = assessment.rank
    chain = assessment.link.chain[1:] if assessment.link else []
    waits_for = [_thread(link.role, link.process, link.thread) for link in chain]
    shown = {link.thread.id for link in chain}
    others = [
        _thread(f"thread {thread.name or thread.id}", rank.process, thread)
        for thread in rank.process.threads[1:]
        if thread.id not in shown
    ] + [
        _thread(f"child {child.name}", child, child.threads[0])
        for child in rank.children
        if child.pid not in shown
    ]
    if blamed_pid not in (None, rank.process.pid) and not chain:
        waits_for = _blamed_child(rank, blamed_pid)
    return {"waits_for": waits_for, "others": others[:_OTHER_THREADS]}


def _blamed_child(rank: Rank, pid: int | None) -> list[Document]:
    known = [(dead.name, dead.stack) for dead in rank.child_exits if dead.pid == pid]
    known += [(child.name, child.threads[0].stack) for child in rank.children if child.pid == pid]
    return [
        {
            "role": "DataLoader worker" if name == "pt_data_worker" else f"child {name}",
            "pid": pid,
            "frames": _frames(stack.own_frames if stack else ()),
        }
        for name, stack in known[:1]
    ]


def _thread(role: str, process: Process, thread: Thread) -> Document:
    frames = thread.stack.own_frames if thread.stack else ()
    return {"role": role, "pid": process.pid, "frames": _frames(frames)}


def _frames(frames: Sequence[Frame]) -> list[Document]:
    return [
        {"file": frame.file, "line": frame.line, "function": frame.function}
        | ({"source": [list(line) for line in frame.source]} if frame.source else {})
        | ({"edited": True} if frame.edited else {})
        for frame in frames
    ]


def stack_of(frames: Sequence[Document]) -> Stack:
    """The way back, for those who show a document."""
    return Stack(
        Frame(
            frame["file"],
            frame["line"],
            frame["function"],
            tuple((number, text) for number, text in frame.get("source", ())),
            edited=frame.get("edited", False),
        )
        for frame in frames
    )
