"""Diagnoses a job from saved stacks alone: no times, no source lines, no GPU readings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hangwatch_coordinator.diagnosis import frames, phrases
from hangwatch_coordinator.diagnosis.assess import Assessment, assess
from hangwatch_coordinator.diagnosis.blame import sides_of
from hangwatch_coordinator.diagnosis.death import find_death
from hangwatch_coordinator.diagnosis.finding import Diagnosis, Finding
from hangwatch_coordinator.diagnosis.hang import find_hang
from hangwatch_coordinator.diagnosis.steps import choose_step
from hangwatch_coordinator.evidence import Job, Part, Rank, Thresholds
from hangwatch_coordinator.saved import caveats, numbering
from hangwatch_coordinator.saved.dumps import DumpedProcess
from hangwatch_coordinator.saved.members import NOW, STILL_SINCE, Member, members_of
from hangwatch_coordinator.saved.roles import Family, sort_out
from hangwatch_coordinator.wording import agree, listing, ranks_phrase, sentence
from hangwatch_proto import limits
from hangwatch_proto.errors import HangwatchError

_PIPELINE = re.compile(r"/pipe/|/pipelining/|pipeline_parallel/|^megatron/schedules\.py", re.M)
_TERMINATED = (-15, -2, -1)
_DUMP_AGAIN = (
    "Append a second dump to the same files in a minute, or run the job under `hangwatch run`."
)


class Snapshot(NamedTuple):
    job: Job
    diagnosis: Diagnosis
    finding: Finding
    numbered_by: str


def diagnose_dumps(dumps: Sequence[DumpedProcess]) -> Snapshot:
    family = sort_out(members_of(dumps))
    if not family.ranks:
        files = listing(list(dict.fromkeys(dump.file for dump in dumps)))
        raise HangwatchError(
            f"{files}: only launchers, workers or helper processes were dumped, and no rank",
            "Dump the launcher with `py-spy dump --subprocesses --pid PID`, or each rank's pid.",
        )
    numbers, numbered_by = numbering.number([(m.dumped, m.where) for m in family.ranks])
    members = dict(sorted(zip(numbers, family.ranks, strict=True)))
    job = _job(members, family)
    step_key = choose_step(job.ranks)
    # The dumps may be of a few ranks only, so even a single one is taken to have peers.
    assessments = [assess(rank, step_key, has_peers=True) for rank in job.ranks]
    _settle_unknown_lines(assessments, members)
    finding = _death(job) or _hang(job, assessments, members)
    finding.is_due = True
    if finding.confidence == "certain":
        finding.confidence = "likely"
    caveats.add(finding, members, family, numbered_by)
    diagnosis = Diagnosis("unknown", assessments, step_key, finding)
    return Snapshot(job, diagnosis, finding, numbered_by)


def _job(members: dict[int, Member], family: Family) -> Job:
    ranks = [
        Rank(
            number,
            member.where.node,
            member.process,
            NOW,
            children=tuple(c.process for c in family.children[member][: limits.CHILDREN_PER_RANK]),
            exit=member.dumped.exit and replace(member.dumped.exit, stack=member.stack),
            workers=len(family.children[member]),
            native_stack=member.native_stack,
        )
        for number, member in members.items()
    ]
    script = next((member.script for member in members.values() if member.script), "dumps")
    return Job("dumps", script, len(ranks), ranks, is_snapshot=True)


def _settle_unknown_lines(assessments: Sequence[Assessment], members: dict[int, Member]) -> None:
    """A rank that runs on a line that is no known wait computes, or spins until NCCL is done."""
    running, in_calls = [], []
    for assessment in assessments:
        member = members[assessment.rank.rank]
        wait = frames.read(assessment.stack).wait if assessment.stack else ""
        if assessment.activity == "gone":
            continue
        if member.has_moved:
            assessment.activity, assessment.cause, assessment.link = "working", "", None
        elif wait == "device" or (wait == "none" and member.waits_natively):
            assessment.activity, assessment.cause, assessment.link = "waiting", "", None
            in_calls.append(assessment)
        elif wait == "none" and member.is_active:
            assessment.activity, assessment.cause, assessment.link = "waiting", "spinning", None
            running.append(assessment)
        elif assessment.activity == "waiting":
            in_calls.append(assessment)
    if any(assessment.activity == "blocked" for assessment in assessments):
        return
    # On a CPU backend a waiter sleeps inside its collective, so whoever runs is not waiting.
    on_cpu = any(
        not members[a.rank.rank].is_active and a.stack and frames.read(a.stack).wait == "collective"
        for a in in_calls
    )
    if any(a.stack and _PIPELINE.search(a.stack.signature) for a in assessments) and not on_cpu:
        for assessment in in_calls:  # Stages are on different lines by design.
            assessment.cause = assessment.cause or "spinning"
    elif on_cpu or len(running) < len(in_calls):
        for assessment in running:
            assessment.activity, assessment.cause = "working", ""
    elif len(sides_of(running + in_calls)) == 2:
        for assessment in running:  # Two places are a pattern; many are a job at work.
            assessment.cause = ""


def _is_on_plain_line(member: Member) -> bool:
    stack = member.stack
    return stack is not None and frames.read(stack).wait == "none" and not member.waits_natively


def _death(job: Job) -> Finding | None:
    """Only the agent's dumps tell of exits, and not of their order."""
    failed = [rank.exit for rank in job.ranks if rank.exit and rank.exit.code]
    if not failed:
        return None
    for exit_ in failed:
        code = exit_.code or 0
        exit_.alone = len(failed) == 1
        # A crash comes first, then the errors of its peers, then the launcher stops the rest.
        exit_.at = STILL_SINCE + (2 if code in _TERMINATED else 1 if code > 0 else 0)
    job.parts = [Part("", tuple(rank.rank for rank in job.ranks), NOW)]
    death = find_death(job, NOW)
    return death if isinstance(death, Finding) else None


def _hang(job: Job, assessments: Sequence[Assessment], members: dict[int, Member]) -> Finding:
    finding, _ = find_hang(job, assessments, Thresholds(), NOW)
    waiting = [a for a in assessments if a.activity == "waiting"]
    blocked = [a for a in assessments if a.activity == "blocked"]
    plain = {a.rank.rank for a in waiting if _is_on_plain_line(members[a.rank.rank])}
    # Ranks that all run on plain lines are a job at work, unless a second dump finds them there.
    shows_a_wait = any(
        a.rank.rank not in plain or members[a.rank.rank].times_dumped > 1 for a in waiting
    )
    if finding is None or not (shows_a_wait or blocked or finding.cause == "rank_exited"):
        return _nothing_shown()
    if finding.cause == "communication":
        _explain_all_wait(finding, waiting)
    elif finding.cause == "busy":
        finding.likely = [
            "It may only be slow, or loop for ever. On a GPU, it may also be waiting for a "
            "collective that it started earlier."
        ]
        finding.next = [_DUMP_AGAIN]
    elif finding.cause == "unknown":
        # With no source line, `work.wait()` and a lock look the same.
        if len(blocked) > len(waiting):
            finding.confidence = "undecided"
        if blocked:
            finding.next = ["That line sleeps in a call: `py-spy dump --native` shows which."]
    elif finding.cause == "dataloader" and not finding.culprits[0].rank.children:
        pid = finding.culprits[0].pid
        finding.likely = ["One of its workers is stuck, often on a lock that was held at the fork."]
        finding.next = [
            f"Dump its workers too, with `py-spy dump --subprocesses --pid {pid}`, and pass that."
        ]
    if plain:
        verb = agree(len(plain), "is", "are")
        finding.likely.append(
            sentence(
                f"{ranks_phrase(list(plain))} {verb} on a processor at a plain line, which "
                "is how a wait for peers looks under NCCL: its calls return at once"
            )
        )
    return finding


def _explain_all_wait(finding: Finding, waiting: Sequence[Assessment]) -> None:
    finding.summary = sentence(
        f"{phrases.waiting_sides(sides_of(waiting))}. The stacks do not show who is at fault"
    )
    finding.observed = []
    finding.likely = [
        "A rank that was not dumped holds them up, a link or a GPU is down, or the calls differ "
        "in a way that stacks do not show."
    ]
    finding.next = [
        "Check that every rank was dumped, then the network and `dmesg` on each node. Under "
        "`hangwatch run`, mismatched calls are named."
    ]


def _nothing_shown() -> Finding:
    summary = (
        "Nothing here shows a hang: no rank stays in a known wait. A rank that runs may be "
        "computing, or waiting for peers on its GPU."
    )
    return Finding(
        "stall", "unknown", "undecided", [], STILL_SINCE, summary=summary, next=[_DUMP_AGAIN]
    )
