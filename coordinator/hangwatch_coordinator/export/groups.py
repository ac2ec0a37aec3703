"""Describes a job's stack groups: the ranks that are at the same place form one group."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

from hangwatch_coordinator.catalog.frames import library_path
from hangwatch_coordinator.diagnosis.pace.steps import StepReading, own_step, present_steps
from hangwatch_coordinator.explain import phrases
from hangwatch_coordinator.explain.readings import is_current
from hangwatch_coordinator.export.pace import age_s
from hangwatch_coordinator.model.assessment import Assessment, Role
from hangwatch_coordinator.model.documents import (
    FrameDocument,
    GpuRangeDocument,
    GroupDocument,
    ThreadDocument,
)
from hangwatch_coordinator.model.evidence import Job, Process, Rank, Thread
from hangwatch_coordinator.model.findings import (
    Death,
    Diagnosis,
    Finding,
    Hang,
    JobSlowdown,
    Slowdown,
)
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.model.terms import Activity

_DETAILED_GROUPS = 16
_OTHER_THREADS = 16


def group_documents(
    diagnosis: Diagnosis, finding: Finding | None, *, native: bool = False
) -> list[GroupDocument]:
    """Return groups that hold each rank once: the culprits first, and then by size."""
    if isinstance(finding, Slowdown):
        return _slow_groups(finding, diagnosis.job)
    if isinstance(finding, JobSlowdown):
        stack, ranks = finding.fall.stack, list(range(diagnosis.job.world_size))
        frames = _frames(stack.frames if stack else ())
        return [_EMPTY | {"ranks": ranks, "frames": frames, "activity": Activity.WORKING}]
    job, assessments, now = diagnosis.job, diagnosis.assessments, diagnosis.now
    blamed = {culprit.rank.rank: culprit.pid for culprit in finding.culprits} if finding else {}
    is_death = isinstance(finding, Death)
    alike: dict[tuple[bool, Stack | None, Activity], list[Assessment]] = defaultdict(list)
    for assessment in assessments:
        rank, stack = assessment.rank, assessment.stack
        if native and rank.native_stack:
            stack = rank.native_stack
        if rank.exit:
            stack = rank.exit.stack or stack
        if is_death and rank.uncaught:
            stack = rank.uncaught.stack or stack
        alike[rank.rank not in blamed, stack, assessment.activity].append(assessment)
    # Thousands of ranks share one stack, so only the distinct stacks are compared by their places.
    found: dict[tuple[bool, str, Activity], list[Assessment]] = defaultdict(list)
    stacks: dict[tuple[bool, str, Activity], Stack | None] = {}
    for (is_other, stack, activity), members in alike.items():
        key = is_other, stack.place if stack else "", activity
        found[key] += members
        stacks[key] = stack
    # The ranks of a hang stand still, and the steps in which they differ are part of its evidence.
    steps = {} if isinstance(finding, Hang) else present_steps(assessments)
    groups: list[GroupDocument] = []
    for key in sorted(found, key=lambda key: (key[0], -len(found[key]), key)):
        members = found[key]
        numbers = [member.rank.rank for member in members]
        ranks = sorted(numbers)
        lowest = members[numbers.index(ranks[0])]
        group = _group(members, lowest, stacks[key], steps, now)
        group["ranks"], group["is_culprit"] = ranks, not key[0]
        if len(groups) < _DETAILED_GROUPS:
            group["waits_for"], group["others"] = _other_threads(lowest, blamed.get(ranks[0]), now)
        groups.append(group)
    if missing := job.missing_ranks():
        groups.append(_EMPTY | {"ranks": missing, "stack_error": "no agent reports them"})
    return groups


_EMPTY: GroupDocument = {
    "ranks": [],
    "thread": None,
    "frames": [],
    "activity": "unknown",
    "is_culprit": False,
    "steps": None,
    "step_age_s": None,
    "gpu": None,
    "stack_age_s": None,
    "stack_error": None,
    "waits_for": [],
    "others": [],
}


def _slow_groups(finding: Slowdown, job: Job) -> list[GroupDocument]:
    """Return where slow ranks spend their extra time, and where their peers wait meanwhile."""
    worker, waits = finding.worker_stack, [s for p in finding.peers for s in p.stacks if s.is_wait]
    pid, sampled = finding.own[-1].worker_pid, sorted({peer.rank for peer in finding.peers})
    waits_for = [_thread_document(phrases.DATA_WORKER, pid, worker, None)] if worker else []
    stack = finding.stack or next((each.stack for each in finding.own[-1].stacks), None)
    culprits = _EMPTY | {
        "ranks": finding.blamed,
        "frames": _frames(stack.frames if stack else ()),
        "activity": Activity.WORKING,
        "is_culprit": True,
        "waits_for": waits_for,
    }
    peers = _EMPTY | {
        "ranks": sampled,
        "frames": _frames(max(waits, key=lambda s: s.share).stack.frames if waits else ()),
        "activity": Activity.WAITING,
    }
    others = set(range(job.world_size)).difference(finding.blamed, sampled)
    rest = _EMPTY | {"ranks": sorted(others), "stack_error": "they were not sampled"}
    return [group for group in (culprits, peers, rest) if group["ranks"]]


def _group(
    members: Sequence[Assessment],
    shown: Assessment,
    stack: Stack | None,
    steps: Mapping[int, StepReading],
    now: float,
) -> GroupDocument:
    """Describe a group's readings. `shown` is the member that stands for all.

    Without `steps`, each rank shows its own step counter. An age is that of the oldest reading.
    """
    first, thread = shown.rank, shown.thread
    counting = [member for member in members if member.step]
    if steps:
        readings = [steps[member.rank.rank] for member in counting]
        values = {reading.value for reading in readings}
    else:
        # A group may have a hundred thousand ranks, so only the one that was read first is dated.
        values = {member.step.value for member in counting if member.step}
        oldest = min(counting, key=attrgetter("step.read_at"), default=shown)
        readings = list(filter(None, [own_step(oldest)]))
    if first.exit:
        ended_at, seen_at = first.exit.at, first.exit.stack_at
    else:
        ended_at, seen_at = now, min(member.thread.confirmed_at for member in members)
    if first.failure and stack is first.failure.stack:
        seen_at = first.failure.at
    return _EMPTY | {
        "thread": (thread.name or "MainThread") if stack else None,
        "frames": _frames(stack.frames if stack else ()),
        "activity": shown.activity,
        "steps": (min(values), max(values)) if values else None,
        "step_age_s": age_s(min((reading.at for reading in readings), default=None), ended_at),
        "gpu": _gpus(members, now),
        "stack_age_s": age_s(seen_at, ended_at) if stack else None,
        "stack_error": first.process.stack_error or None,
    }


def _gpus(members: Sequence[Assessment], now: float) -> GpuRangeDocument | None:
    """Return the range of a group's current GPU readings. A range has no one age to show."""
    readings = set()
    for member in members:
        for gpu in member.rank.gpus:
            reading = gpu.activity, gpu.utilization_percent, gpu.power_watts
            if reading not in readings and is_current(gpu, member, now):
                readings.add(reading)
    if not readings:
        return None
    percents = [percent for _, percent, _ in readings if percent is not None]
    watts = [power for _, _, power in readings if power is not None]
    return {
        "pictures": sorted({activity for activity, _, _ in readings}),
        "utilization_percent": (min(percents), max(percents)) if percents else None,
        "power_watts": (round(min(watts)), round(max(watts))) if watts else None,
    }


def _other_threads(
    assessment: Assessment, blamed_pid: int | None, now: float
) -> tuple[list[ThreadDocument], list[ThreadDocument]]:
    """Return the threads and children that a rank's wait leads through, and all its others."""
    rank = assessment.rank
    ended_at = rank.exit.at if rank.exit else now
    chain = assessment.link.chain[1:] if assessment.link else []
    waits_for = [_thread(link.role, link.process, link.thread, ended_at) for link in chain]
    shown = {link.thread.id for link in chain}
    if (caller := _calling_thread(assessment)) and caller.id not in shown:
        waits_for.append(_thread(Role.THREAD, rank.process, caller, ended_at))
        shown.add(caller.id)
    others = [
        _thread(Role.THREAD, rank.process, thread, ended_at)
        for thread in rank.process.threads
        if thread.id not in shown and thread is not assessment.thread
    ] + [
        _thread(Role.CHILD, child, child.main_thread, ended_at)
        for child in rank.children
        if child.pid not in shown
    ]
    if blamed_pid not in (None, rank.process.pid) and not chain:
        waits_for = _blamed_child(rank, blamed_pid, ended_at)
    return waits_for, others[:_OTHER_THREADS]


def _calling_thread(assessment: Assessment) -> Thread | None:
    """Return another thread of the rank, if that made one of its unfinished collectives."""
    record = assessment.rank.record
    names = {record.history[position].thread for position in record.unfinished} if record else ()
    others = (t for t in assessment.rank.process.threads[1:] if t is not assessment.thread)
    return next((thread for thread in others if thread.name and thread.name in names), None)


def _blamed_child(rank: Rank, pid: int | None, now: float) -> list[ThreadDocument]:
    """Return the living or dead child with this pid, in a list that is empty if it is unknown."""
    known = [
        (dead.name, dead.stack, age_s(dead.stack_at, dead.at))
        for dead in rank.child_exits
        if dead.pid == pid
    ]
    known += [
        (child.name, child.main_thread.stack, age_s(child.main_thread.confirmed_at, now))
        for child in rank.children
        if child.pid == pid
    ]
    return [
        _thread_document(phrases.child_named(name), pid, stack, age)
        for name, stack, age in known[:1]
    ]


def _thread(role: Role, process: Process, thread: Thread, now: float) -> ThreadDocument:
    named = phrases.role_of(role, process, thread)
    return _thread_document(named, process.pid, thread.stack, age_s(thread.confirmed_at, now))


def _thread_document(
    role: str, pid: int | None, stack: Stack | None, stack_age_s: float | None
) -> ThreadDocument:
    return {
        "role": role,
        "pid": pid,
        "frames": _frames(stack.own_frames if stack else ()),
        "stack_age_s": stack_age_s if stack else None,
    }


def _frames(frames: Sequence[Frame]) -> list[FrameDocument]:
    return list(map(frame_document, frames))


def frame_document(frame: Frame) -> FrameDocument:
    document: FrameDocument = {"file": frame.file, "line": frame.line, "function": frame.function}
    if frame.source:
        document["source"] = list(frame.source)
    if frame.edited:
        document["edited"] = True
    if path := library_path(frame):
        document["library_path"] = path
    return document
