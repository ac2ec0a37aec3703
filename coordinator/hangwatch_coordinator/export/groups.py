"""Describes a job's stack groups: the ranks that are at the same place form one group."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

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
from hangwatch_coordinator.model.evidence import GpuActivity, Job, Process, Rank, Thread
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


@dataclass(slots=True)
class _Members:
    """The ranks of one group, and what their readings come to."""

    stack: Stack | None = None
    assessments: list[Assessment] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    steps: set[int] = field(default_factory=set)
    gpus: set[tuple[GpuActivity, int | None, float | None]] = field(default_factory=set)
    """The current readings: each an activity, a utilization and a power."""
    confirmed_at: float = inf
    """Of the stack that was confirmed longest ago."""
    step_read_at: float = inf
    with_oldest_step: Assessment | None = None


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
    found = _gather(assessments, blamed, now, is_death=isinstance(finding, Death), native=native)
    # The ranks of a hang stand still, and the steps in which they differ are part of its evidence.
    steps = {} if isinstance(finding, Hang) else present_steps(assessments)
    groups: list[GroupDocument] = []
    for key in sorted(found, key=lambda key: (key[0], -len(found[key].numbers), key)):
        members = found[key]
        ranks = sorted(members.numbers)
        lowest = members.assessments[members.numbers.index(ranks[0])]
        group = _group(members, lowest, steps, now)
        group["ranks"], group["is_culprit"] = ranks, not key[0]
        if len(groups) < _DETAILED_GROUPS:
            group["waits_for"], group["others"] = _other_threads(lowest, blamed.get(ranks[0]), now)
        groups.append(group)
    if missing := job.missing_ranks():
        groups.append(_EMPTY | {"ranks": missing, "stack_error": "no agent reports them"})
    return groups


def _gather(
    assessments: Sequence[Assessment],
    blamed: Container[int],
    now: float,
    *,
    is_death: bool,
    native: bool,
) -> dict[tuple[bool, str, Activity], _Members]:
    """Sort the ranks by whether they are innocent, by their place and by their activity.

    It is all one pass, because the ranks of a large job do not fit in the processor's cache.
    """
    found: dict[tuple[bool, str, Activity], _Members] = defaultdict(_Members)
    # Thousands of ranks share one stack, so only the distinct stacks are compared by their places.
    alike: dict[tuple[bool, Stack | None, Activity], _Members] = {}
    for each in assessments:
        rank, stack, step = each.rank, each.stack, each.step
        if native and rank.native_stack:
            stack = rank.native_stack
        if rank.exit:
            stack = rank.exit.stack or stack
        if is_death and rank.uncaught:
            stack = rank.uncaught.stack or stack
        key = rank.rank not in blamed, stack, each.activity
        if (members := alike.get(key)) is None:
            members = alike[key] = found[key[0], stack.place if stack else "", each.activity]
            members.stack = stack
        members.assessments.append(each)
        members.numbers.append(rank.rank)
        if (confirmed_at := each.thread.confirmed_at) < members.confirmed_at:
            members.confirmed_at = confirmed_at
        if step:
            members.steps.add(step.value)
            if step.read_at < members.step_read_at:
                members.step_read_at, members.with_oldest_step = step.read_at, each
        for gpu in rank.gpus:
            reading = gpu.activity, gpu.utilization_percent, gpu.power_watts
            if reading not in members.gpus and is_current(gpu, each, now):
                members.gpus.add(reading)
    return found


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
    members: _Members, shown: Assessment, steps: Mapping[int, StepReading], now: float
) -> GroupDocument:
    """Describe a group's readings. `shown` is the member that stands for all.

    Without `steps`, each rank shows its own step counter. An age is that of the oldest reading.
    """
    first, thread, stack = shown.rank, shown.thread, members.stack
    if steps:
        readings = [steps[each.rank.rank] for each in members.assessments if each.step]
        values = {reading.value for reading in readings}
    else:
        # A group may have a hundred thousand ranks, so only the one that was read first is dated.
        values = members.steps
        readings = list(filter(None, [own_step(members.with_oldest_step or shown)]))
    if first.exit:
        ended_at, seen_at = first.exit.at, first.exit.stack_at
    else:
        ended_at, seen_at = now, members.confirmed_at
    if first.failure and stack is first.failure.stack:
        seen_at = first.failure.at
    return _EMPTY | {
        "thread": (thread.name or "MainThread") if stack else None,
        "frames": _frames(stack.frames if stack else ()),
        "activity": shown.activity,
        "steps": (min(values), max(values)) if values else None,
        "step_age_s": age_s(min((reading.at for reading in readings), default=None), ended_at),
        "gpu": _gpus(members),
        "stack_age_s": age_s(seen_at, ended_at) if stack else None,
        "stack_error": first.process.stack_error or None,
    }


def _gpus(members: _Members) -> GpuRangeDocument | None:
    """Return the range of a group's current GPU readings. A range has no one age to show."""
    readings = members.gpus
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
