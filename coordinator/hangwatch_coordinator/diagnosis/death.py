"""The first failure of a job, apart from all that followed from it."""

import re
import signal
from collections.abc import Mapping, Sequence
from typing import Literal

from hangwatch_coordinator.diagnosis import frames, phrases
from hangwatch_coordinator.diagnosis.finding import Culprit, Finding
from hangwatch_coordinator.diagnosis.oom import explain_oom, infer_oom
from hangwatch_coordinator.evidence import NEVER, Exit, Job, Part, Rank
from hangwatch_coordinator.stacks import Stack
from hangwatch_coordinator.wording import agree, duration, ranks_phrase, sentence, signal_name, size

_SETTLE_S = 1.0
"""Time for the other nodes to tell of a failure that came earlier."""
_KNOCK_ON_S = 30.0
_SILENCE_S = 3.0
_TOO_CLOSE_S = 0.02
_REQUESTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PEER_ERROR = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|Broken pipe|ncclRemoteError|remote "
    r"process exited"
    r"|DistNetworkError|Failed to recv"
)
_SIGNAL_ADVICE = {
    signal.SIGKILL: (
        "A person, a scheduler, or a daemon such as systemd-oomd or earlyoom sent it.",
        "Look in the scheduler's log and `journalctl` for that moment. A smaller batch will "
        "not help.",
    ),
    signal.SIGTERM: (
        "Something asked this one rank to stop, and not its launcher.",
        "Look in the scheduler's log and `journalctl` for that moment.",
    ),
    signal.SIGSEGV: (
        "Native code crashed.",
        "Run with PYTHONFAULTHANDLER=1 to get the exact line.",
    ),
    signal.SIGABRT: (
        "Native code aborted: a C++ exception, a failed assertion, or NCCL's watchdog.",
        "Read the last lines of that rank's log.",
    ),
    signal.SIGBUS: (
        "A mapped file was truncated, or its file system is full.",
        "Check `df /dev/shm`, and any file that the job maps.",
    ),
}

Death = Finding | Literal["cancelled"] | None


def find_death(job: Job, now: float) -> Death:
    ended = [rank for rank in job.ranks if rank.exit or rank.child_exits]
    silent = [part for part in job.parts if part.silent]
    if not ended and not silent:
        return None
    if any(part.killed for part in job.parts):
        return "cancelled"
    ranks = {rank.rank: rank for rank in job.ranks}
    parts = {number: part for part in job.parts for number in part.ranks}
    failed = _failed(job, ended)
    finding = _oom(job, ended, failed, parts, ranks) or _with_the_agent(
        job, silent, failed, ranks, now
    )
    if finding is None and failed:
        if _is_cancel(job, failed[0]):
            return "cancelled"
        finding = _first_failure(job, failed, ended, parts.get(failed[0].rank))
    if finding is None:
        return None
    everyone = len(job.ranks) == job.world_size and all(rank.exit for rank in job.ranks)
    finding.is_due = finding.is_due and (everyone or now - finding.since >= _SETTLE_S)
    blamed = {culprit.rank.rank for culprit in finding.culprits}
    later = [
        rank.rank for rank in failed if rank.rank not in blamed and _exit(rank).at >= finding.since
    ]
    if later:
        finding.observed.append(
            sentence(
                f"{ranks_phrase(later)} failed or {agree(len(later), 'was', 'were')} stopped "
                "afterwards"
            )
        )
    return finding


def _exit(rank: Rank) -> Exit:
    assert rank.exit is not None
    return rank.exit


def _failed(job: Job, ended: Sequence[Rank]) -> list[Rank]:
    """The ranks that failed, the first one first."""
    gone = [rank for rank in ended if rank.exit]
    failed = [rank for rank in gone if _exit(rank).code or (rank.failure and rank.failure.uncaught)]
    # An unknown status is a failure only if what followed shows that something failed.
    last_at = min((_exit(rank).at for rank in failed), default=None)
    launcher_failed = any(part.launcher_exit_code for part in job.parts)
    unknown = [
        rank
        for rank in gone
        if _exit(rank).code is None and not (rank.failure and rank.failure.uncaught)
    ]
    if last_at is not None:
        failed += [rank for rank in unknown if last_at - _KNOCK_ON_S < _exit(rank).at < last_at]
    elif launcher_failed:
        failed += unknown

    def order(rank: Rank) -> tuple[bool, float, int]:
        raised = rank.failure if rank.failure and rank.failure.uncaught else None
        secondary = raised is not None and bool(_PEER_ERROR.search(raised.text))
        return secondary, min(_exit(rank).at, raised.at if raised else -NEVER), rank.process.pid

    # A rank that has raised is slow to exit, and may be overtaken by the peers that it took down.
    return sorted(failed, key=order)


def _is_cancel(job: Job, first: Rank) -> bool:
    code = _exit(first).code or 0
    number = -code if code < 0 else code - 128
    if any(
        p.interrupted or (p.launcher_stack and frames.shows_cancel(p.launcher_stack))
        for p in job.parts
    ):
        return True
    if first.failure and first.failure.text.startswith("KeyboardInterrupt"):
        return True
    return number in _REQUESTS and not (code == -signal.SIGTERM and _exit(first).alone)


def _oom(
    job: Job,
    ended: Sequence[Rank],
    failed: Sequence[Rank],
    parts: Mapping[int, Part],
    ranks: Mapping[int, Rank],
) -> Finding | None:
    kills = [
        (killed, rank)
        for rank in ended
        for killed in (rank.exit, *rank.child_exits)
        if killed and killed.is_oom and killed.at > job.deaths_after and rank.rank in parts
    ]
    if not kills:
        return None
    killed, victim = min(kills, key=lambda kill: kill[0].at)
    # A large process takes seconds to die, so its peers may be seen to fail first.
    if failed and _exit(failed[0]).at < killed.at - 5:
        return None
    return explain_oom(victim, killed, parts[victim.rank], ranks)


def _with_the_agent(
    job: Job, silent: Sequence[Part], failed: Sequence[Rank], ranks: Mapping[int, Rank], now: float
) -> Finding | None:
    """A node that fell silent, where there is more to go on than the silence."""
    for part in sorted(silent, key=lambda part: part.heard_at):
        lost = [ranks[number] for number in part.ranks if number in ranks and ranks[number].silent]
        if (
            not lost
            or part.heard_at < job.deaths_after
            or (failed and _exit(failed[0]).at < part.heard_at)
        ):
            continue
        went_on = any(rank.collective_at > part.heard_at + _SILENCE_S for rank in job.ranks)
        finding = None if went_on else infer_oom(part, ranks)
        if finding is not None:
            has_witness = len(lost) < len(job.ranks) and not failed
            finding.is_due = now - part.heard_at >= _SILENCE_S * (2 if has_witness else 1)
            return finding
        if failed and not went_on and _exit(failed[0]).at - part.heard_at < _KNOCK_ON_S:
            culprits = [Culprit(rank, rank.process.pid, None) for rank in lost]
            return Finding(
                "death",
                "node_lost",
                "likely",
                culprits,
                part.heard_at,
                summary=f"Node {part.node} fell silent, agent included, just before rank "
                f"{failed[0].rank} failed. That it took the job down is inferred.",
                next=["Check whether the node or its container went down, and why."],
                part=part,
            )
    return None


def _first_failure(
    job: Job, failed: Sequence[Rank], ended: Sequence[Rank], part: Part | None
) -> Finding:
    first = failed[0]
    exit_ = _exit(first)
    if left := _left_early(job, failed, ended):
        return left
    crashes = [
        c
        for c in first.child_exits
        if exit_.at - _KNOCK_ON_S < c.at < exit_.at and exit_.code == 1 and _is_worker(c)
    ]
    dead = crashes[0] if crashes else exit_
    raised = first.failure if first.failure and first.failure.uncaught and not crashes else None
    stack: Stack | None = raised.stack if raised and raised.stack else dead.stack or exit_.stack
    frame = stack.user_frame if stack else None
    named = (
        phrases.who([first])
        if dead is exit_
        else f"DataLoader worker {dead.pid} of {phrases.who([first])}"
    )
    is_signal = dead.code is not None and dead.code < 0 and raised is None
    finding = Finding(
        "death",
        "signal" if is_signal else "exit",
        "certain",
        [Culprit(first, dead.pid, frame)],
        dead.at,
    )
    if raised:
        finding.summary = (
            f"{sentence(f'{named} failed first, with an exception{phrases.at(frame)}')} "
            f"{raised.text}"
        )
        finding.next = [
            f"Fix the exception{phrases.at(frame)}. The other ranks' errors follow from it."
        ]
    elif dead.code is None:
        finding.confidence = "likely"
        finding.summary = sentence(
            f"{named} ended first. This kernel does not tell its exit status; Linux 6.15 and "
            "newer do"
        )
        finding.next = [
            f"Read rank {first.rank}'s log, and the launcher's last lines for its exit code."
        ]
    elif is_signal:
        _explain_signal(finding, named, dead, part)
    else:
        finding.summary = sentence(f"{named} failed first, with exit code {dead.code}")
        finding.next = [
            f"Read rank {first.rank}'s log: the other ranks' errors follow from it. Under "
            "`hangwatch run`, an exception is shown here."
        ]
        rivals = [
            r
            for r in failed[1:]
            if _exit(r).code == dead.code and abs(_exit(r).at - dead.at) < _TOO_CLOSE_S
        ]
        finding.confidence = "undecided" if rivals else "likely" if dead.code == 1 else "certain"
        finding.culprits += [
            Culprit(r, r.process.pid, s.user_frame if (s := _exit(r).stack) else None)
            for r in rivals
        ]
    if dead.code is None and dead.oom == "no":
        finding.observed.append(sentence(f"not an OOM kill: {dead.oom_proof}"))
    if not raised and frame and dead.stack_at > NEVER:
        finding.observed.append(
            f"Its last stack, at {frame.place}, was taken {duration(dead.at - dead.stack_at)} "
            "before the end."
        )
    return finding


def _is_worker(child: Exit) -> bool:
    return child.name == "pt_data_worker" or (
        child.stack is not None and frames.read(child.stack).is_data_worker
    )


def _explain_signal(finding: Finding, named: str, dead: Exit, part: Part | None) -> None:
    number, memory = -(dead.code or 0), part.memory if part else None
    finding.summary = sentence(f"{named} was killed by {signal_name(number)}")
    likely, todo = next(
        (advice for s, advice in _SIGNAL_ADVICE.items() if s == number),
        ("", "Read the last lines of that rank's log."),
    )
    if number == signal.SIGKILL:
        if dead.oom == "no":
            finding.summary += " It was not the kernel's OOM killer."
        else:
            finding.confidence, likely = (
                "likely",
                "Either the OOM killer or another process sent it.",
            )
        finding.observed.append(sentence(dead.oom_proof or "no OOM evidence could be read"))
        if memory:
            finding.observed.append(
                f"{size(memory.used_bytes)} of {size(memory.limit_bytes)} ({memory.scope}) "
                "was in use."
            )
    if number == signal.SIGBUS and memory and memory.shm_size_bytes:
        finding.observed.append(
            f"/dev/shm held {size(memory.shm_used_bytes)} of {size(memory.shm_size_bytes)} at the "
            "last reading."
        )
        if _is_worker(dead) or memory.shm_used_bytes > 0.8 * memory.shm_size_bytes:
            likely = "/dev/shm is full: DataLoader workers pass their batches through it."
            todo = (
                "Enlarge it (`--shm-size` in Docker, a `medium: Memory` emptyDir in Kubernetes), "
                "or use fewer workers."
            )
    finding.likely, finding.next = [likely] if likely else [], [todo]


def _left_early(job: Job, failed: Sequence[Rank], ended: Sequence[Rank]) -> Finding | None:
    """A clean exit is the first failure if its peers then lose their connection to it."""
    first = failed[0]
    at = _exit(first).at
    leavers = [
        r
        for r in ended
        if r.exit and r.exit.code == 0 and at - _KNOCK_ON_S < r.exit.at < at + _SETTLE_S
    ]
    if not leavers or _exit(first).code not in (1, -signal.SIGABRT):
        return None
    stack = _exit(first).stack
    was_waiting = (
        stack is not None
        and frames.read(stack).wait in ("collective", "backward")
        and _exit(first).stack_at > at - 3
    )
    if not (
        _PEER_ERROR.search(first.failure.text)
        if first.failure
        else was_waiting or len(leavers) * 2 < job.world_size
    ):
        return None
    culprits = [
        Culprit(r, r.process.pid, s.user_frame if (s := _exit(r).stack) else None) for r in leavers
    ]
    return Finding(
        "death",
        "exit",
        "likely",
        culprits,
        min(at, *(_exit(rank).at for rank in leavers)),
        summary=sentence(
            f"{phrases.who(leavers)} exited with code 0 before the others were done, and rank "
            f"{first.rank} then failed"
        ),
        likely=[
            "It ran out of data, or returned early, and its peers lost their connection to it."
        ],
        next=["Give every rank the same number of steps, and end with a barrier."],
    )
