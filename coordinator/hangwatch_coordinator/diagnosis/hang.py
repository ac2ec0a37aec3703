"""From what each rank is doing to a verdict on the job: deadlock, stall or neither."""

from collections import defaultdict
from collections.abc import Sequence

from hangwatch_coordinator.diagnosis import explain_deadlock, explain_stall
from hangwatch_coordinator.diagnosis.assess import Activity, Assessment
from hangwatch_coordinator.diagnosis.blame import Side, blame, sides_of, study, usual_step
from hangwatch_coordinator.diagnosis.collectives import find_mismatch
from hangwatch_coordinator.diagnosis.finding import Confidence, Culprit, Finding
from hangwatch_coordinator.diagnosis.steps import advanced_at
from hangwatch_coordinator.evidence import NEVER, Job, Thresholds

# A rank that polls or waits on a bare futex may be waiting for another; a stopped one is not.
_BLAME_ORDER = (
    "gpu", "stopped", "exiting", "disk", "stdin", "dataloader", "io", "child", "lock", "node_lost",
    "file_lock", "sleep", "futex", "unknown",
)  # fmt: skip
_GATHERING_S = 10.0
"""After a coordinator starts, the agents of a job need a moment to reach it."""

Sorted = dict[Activity, list[Assessment]]


def find_hang(
    job: Job, assessments: Sequence[Assessment], limits: Thresholds, now: float
) -> tuple[Finding | None, float | None]:
    """The finding, due or not, and when the longest present wait began."""
    by: Sorted = defaultdict(list)
    for assessment in assessments:
        by[assessment.activity].append(assessment)
    still = by["waiting"] + by["blocked"] + [a for a in by["unknown"] if not a.rank.silent]
    if not still:
        finding = _all_busy(job, by["working"], limits)
        return finding, finding.since if finding else None
    stuck_since = min(a.since for a in by["waiting"] or still)
    if by["working"]:
        return _some_busy(job, by, still, limits), stuck_since
    since = max(a.since for a in still + by["gone"])
    lasted_s = min(a.until for a in still) - since
    complete = len(assessments) == job.world_size and not job.has_duplicates
    if complete and not by["blocked"] and not by["unknown"]:
        return _all_wait(job, by, since, lasted_s, limits), stuck_since
    finding = _stall(job, by, since)
    silent_since = max((a.since for a in by["unknown"] if a.rank.silent), default=NEVER)
    gathered = complete or now - job.known_since >= min(_GATHERING_S, limits.stall_after_s)
    # With no stack at all, ranks that keep waking may be a healthy job that does very little.
    proven = any(
        a.cause != "unreadable" or a.until - a.rank.process.threads[0].ran_at >= min(lasted_s, 4)
        for a in still
    )
    lost_long_enough = now - silent_since >= min(_GATHERING_S, limits.stall_after_s)
    finding.is_due = lasted_s >= limits.stall_after_s and gathered and proven and lost_long_enough
    return finding, stuck_since


def culprit_of(assessment: Assessment) -> Culprit:
    """At the end of its wait, or as far along as the user's own code goes."""
    rank = assessment.rank
    if rank.failure and rank.failure.uncaught and rank.failure.stack:
        return Culprit(rank, rank.process.pid, rank.failure.stack.user_frame)
    if rank.exit and rank.exit.stack:
        return Culprit(rank, rank.process.pid, rank.exit.stack.user_frame)
    chain = assessment.link.chain if assessment.link else []
    for link in reversed(chain[1:]):
        if link.user_frame:
            return Culprit(rank, link.process.pid, link.user_frame)
    return Culprit(
        rank, rank.process.pid, assessment.stack.user_frame if assessment.stack else None
    )


def _all_wait(job: Job, by: Sorted, since: float, lasted_s: float, limits: Thresholds) -> Finding:
    waiting, gone = by["waiting"], by["gone"]
    sides = sides_of(waiting)
    study(sides)
    mismatch = find_mismatch(waiting)
    causes = {a.cause for a in waiting}
    all_spin = causes == {"spinning"}
    deaf_peers = sorted({a.rank.process.retransmitting_to for a in waiting} - {""})
    # Set-up can take minutes, a link that retransmits may come back, and unseen ranks may work.
    may_recover = (
        "setup" in causes or bool(deaf_peers) or any(part.may_be_partial for part in job.parts)
    )
    confidence: Confidence = "certain"
    suspects: list[Assessment] = []
    if gone:
        cause, suspects = "rank_exited", gone
    elif len(sides) > 1 and (mismatch or not all_spin or _shows_divergence(sides)):
        cause, (blamed, confidence) = "divergent_call", blame(sides)
        suspects = [member for side in blamed for member in side.members]
    elif mismatch:
        cause, camps = "mismatched_call", mismatch.camps
        decided = len(camps) > 1 and len(camps[0]) > len(camps[1])
        suspects = [member for camp in camps[decided:] for member in camp]
        confidence = "certain" if decided else "undecided"
    else:
        suspects = _out_of_step(waiting)
        cause, confidence = "divergent_call" if suspects else "communication", "likely"
    if deaf_peers and not (mismatch or gone):
        cause, suspects, confidence = "communication", [], "likely"
    proven = bool(gone or mismatch) or (len(sides) > 1 and not all_spin)
    if not proven or may_recover:
        confidence = "likely" if confidence == "certain" else confidence
    is_deadlock = cause != "communication" and not may_recover
    finding = Finding(
        "deadlock" if is_deadlock else "stall",
        cause,
        confidence,
        [culprit_of(suspect) for suspect in suspects],
        since,
        lasted_s >= (limits.confirm_after_s if is_deadlock and proven else limits.stall_after_s),
    )
    explain_deadlock.explain(finding, suspects, sides, mismatch, deaf_peers)
    return finding


def _shows_divergence(sides: Sequence[Side]) -> bool:
    """When every GPU spins, different lines may be only run-ahead, or pipeline stages."""
    if any(side.is_odd for side in sides) or _out_of_step([m for s in sides for m in s.members]):
        return True
    has_history = any(member.rank.healthy_samples for side in sides for member in side.members)
    return not has_history and any(s.guard for s in sides) and not all(s.guard for s in sides)


def _out_of_step(waiting: Sequence[Assessment]) -> list[Assessment]:
    step = usual_step(waiting)
    if step is None or not any(a.step and a.step.rose for a in waiting):
        return []
    odd = [a for a in waiting if a.step and abs(a.step.value - step) > 1]
    return (
        odd
        if len(odd) * 2 < len(waiting) and len({a.step.value for a in waiting if a.step}) <= 3
        else []
    )


def _blame_class(assessment: Assessment) -> str:
    link = assessment.link
    if assessment.cause == "io" and assessment.rank.process.threads[0].state == "D":
        return "disk"
    if assessment.cause == "lock" and link and link.wait in ("futex", "file_lock"):
        return link.wait
    return assessment.cause


def _prime_suspects(candidates: Sequence[Assessment]) -> list[Assessment]:
    classes = [_BLAME_ORDER.index(_blame_class(candidate)) for candidate in candidates]
    first = min(classes, default=0)
    return [c for c, position in zip(candidates, classes, strict=True) if position == first]


def _stall(job: Job, by: Sorted, since: float) -> Finding:
    """A blocked rank outranks any number of odd waiters."""
    unread = [a for a in by["unknown"] if not a.rank.silent]
    suspects = _prime_suspects(by["blocked"] + [a for a in by["unknown"] if a.rank.silent])
    confidence: Confidence = "certain"
    if suspects:
        cause = suspects[0].cause
        if _blame_class(suspects[0]) in ("futex", "unknown", "node_lost") or unread:
            confidence = "likely"
    else:
        cause, suspects = "unknown", _odd_ones_out(unread)
        confidence = "likely" if len(suspects) == 1 else "undecided"
    finding = Finding("stall", cause, confidence, [culprit_of(s) for s in suspects], since)
    explain_stall.explain(finding, job, suspects, by)
    return finding


def _odd_ones_out(unread: Sequence[Assessment]) -> list[Assessment]:
    """With no stacks: a rank whose GPU is idle among spinning ones, or that sleeps elsewhere."""
    looks: dict[tuple[str, str], list[Assessment]] = defaultdict(list)
    for assessment in unread:
        looks[assessment.cause, assessment.rank.process.threads[0].wait_channel].append(assessment)
    camps = sorted(looks.values(), key=len, reverse=True)
    decided = len(camps) > 1 and len(camps[0]) > len(camps[1])
    return [member for camp in camps[decided:] for member in camp]


def _some_busy(job: Job, by: Sorted, still: Sequence[Assessment], limits: Thresholds) -> Finding:
    longest = min(by["waiting"] or still, key=lambda assessment: assessment.since)
    stuck = [a for a in by["blocked"] if _blame_class(a) not in ("sleep", "file_lock", "futex")]
    # Ranks that work on while one is blocked and none waits are not what holds the job up.
    suspects = by["working"] if by["waiting"] or not stuck else _prime_suspects(stuck)
    cause = suspects[0].cause or "busy"
    finding = Finding("stall", cause, "likely", [culprit_of(s) for s in suspects], longest.since)
    finding.is_due = longest.until - longest.since >= limits.busy_after_s
    explain_stall.explain(finding, job, suspects, by)
    return finding


def _all_busy(job: Job, working: Sequence[Assessment], limits: Thresholds) -> Finding | None:
    """Only a step counter that we have seen rise can stand still."""
    since, until = NEVER, -NEVER
    for assessment in working:
        process = assessment.rank.process
        if assessment.step is None or not assessment.step.rose:
            return None
        since = max(since, advanced_at(process, assessment.step))
        until = min(until, process.threads[0].confirmed_at)
        if until - since < min(limits.stall_after_s, limits.busy_after_s):
            return None
    if not working:
        return None
    finding = Finding("stall", "busy", "likely", [culprit_of(a) for a in working], since)
    finding.is_due = until - since >= limits.busy_after_s
    by: Sorted = defaultdict(list, {"working": list(working)})
    explain_stall.explain(finding, job, working, by)
    return finding
