"""Puts into words how the first rank to fail came to its end."""

import re
import signal
from collections.abc import Sequence

from hangwatch_coordinator.diagnosis import frames, phrases
from hangwatch_coordinator.diagnosis.finding import Culprit, Finding
from hangwatch_coordinator.evidence import NEVER, Exit, Failure, Job, Part, Rank
from hangwatch_coordinator.wording import duration, sentence, signal_name, size

SETTLE_S = 1.0
"""Time for the other nodes to tell of a failure that came earlier."""
KNOCK_ON_S = 30.0
_TOO_CLOSE_S = 0.02
PEER_ERROR = re.compile(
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


def exit_of(rank: Rank) -> Exit:
    assert rank.exit is not None
    return rank.exit


def explain_failure(
    job: Job, failed: Sequence[Rank], ended: Sequence[Rank], part: Part | None
) -> Finding:
    first = failed[0]
    exit_ = exit_of(first)
    if left := _left_early(job, failed, ended) or _still_exiting(job, first):
        return left
    crashes = worker_crashes(first)
    dead = crashes[0] if crashes else exit_
    if first.failure and first.failure.uncaught and not crashes:
        return _exception(first, first.failure, exit_.at)
    stack = dead.stack or exit_.stack
    frame = stack.user_frame if stack else None
    named = (
        phrases.who([first])
        if dead is exit_
        else f"DataLoader worker {dead.pid} of {phrases.who([first])}"
    )
    is_signal = dead.code is not None and dead.code < 0
    finding = Finding(
        "death",
        "signal" if is_signal else "exit",
        "certain",
        [Culprit(first, dead.pid, frame)],
        dead.at,
    )
    if dead.code is None:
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
            f"Read rank {first.rank}'s log: the other ranks' errors follow from it. "
            "`hangwatch run` shows an exception here, unless multiprocessing started the rank."
        ]
        rivals = [
            r
            for r in failed[1:]
            if exit_of(r).code == dead.code and abs(exit_of(r).at - dead.at) < _TOO_CLOSE_S
        ]
        finding.confidence = "undecided" if rivals else "likely" if dead.code == 1 else "certain"
        finding.culprits += [_last_seen(rival) for rival in rivals]
    if dead.code is None and dead.oom == "no":
        finding.observed.append(sentence(f"not an OOM kill: {dead.oom_proof}"))
    if frame and dead.stack_at > NEVER:
        finding.observed.append(
            f"Its last stack, at {frame.place}, was taken {duration(dead.at - dead.stack_at)} "
            "before the end."
        )
    return finding


def _last_seen(rank: Rank) -> Culprit:
    stack = exit_of(rank).stack
    return Culprit(rank, rank.process.pid, stack.user_frame if stack else None)


def worker_crashes(rank: Rank) -> list[Exit]:
    """Those that took the rank down, or would have, had its launcher not stopped it first."""
    ending = exit_of(rank)
    if ending.code not in (1, -signal.SIGTERM):
        return []
    since = ending.at - KNOCK_ON_S
    return [c for c in rank.child_exits if since < c.at < ending.at and _is_worker(c)]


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


def _still_exiting(job: Job, first: Rank) -> Finding | None:
    """A teardown can cut off the peers long before the rank that raised is gone."""
    if not (first.failure and PEER_ERROR.search(first.failure.text)):
        return None
    raised = [
        (failure, rank)
        for rank in job.ranks
        if (failure := rank.failure) and failure.uncaught and not PEER_ERROR.search(failure.text)
    ]
    if not raised:
        return None
    failure, rank = min(raised, key=lambda each: each[0].at)
    return _exception(rank, failure, exit_of(first).at)


def _exception(rank: Rank, failure: Failure, at: float) -> Finding:
    frame = failure.stack.user_frame if failure.stack else None
    summary = sentence(f"{phrases.who([rank])} failed first, with an exception{phrases.at(frame)}")
    return Finding(
        "death",
        "exit",
        "certain",
        [Culprit(rank, rank.process.pid, frame)],
        at,
        summary=f"{summary} {failure.text}",
        next=[f"Fix the exception{phrases.at(frame)}. The other ranks' errors follow from it."],
    )


def _left_early(job: Job, failed: Sequence[Rank], ended: Sequence[Rank]) -> Finding | None:
    """A clean exit is the first failure if its peers then lose their connection to it."""
    first = failed[0]
    at = exit_of(first).at
    leavers = [
        r
        for r in ended
        if r.exit and r.exit.code == 0 and at - KNOCK_ON_S < r.exit.at < at + SETTLE_S
    ]
    if not leavers or exit_of(first).code not in (1, -signal.SIGABRT):
        return None
    stack = exit_of(first).stack
    was_waiting = (
        stack is not None
        and frames.read(stack).wait in ("collective", "backward")
        and exit_of(first).stack_at > at - 3
    )
    few = len(leavers) * 2 < job.world_size or (
        len(leavers) * 2 == job.world_size and all(exit_of(r).at > at - 2 for r in leavers)
    )
    if not (PEER_ERROR.search(first.failure.text) if first.failure else was_waiting or few):
        return None
    culprits = [_last_seen(leaver) for leaver in leavers]
    return Finding(
        "death",
        "exit",
        "likely",
        culprits,
        min(at, *(exit_of(rank).at for rank in leavers)),
        summary=sentence(
            f"{phrases.who(leavers)} exited with code 0 before the others were done, and rank "
            f"{first.rank} then failed"
        ),
        likely=[
            "It ran out of data, or returned early, and its peers lost their connection to it."
        ],
        next=["Give every rank the same number of steps, and end with a barrier."],
    )
