"""Puts into words how the first rank to fail came to its end."""

import re
import signal
from collections.abc import Iterator

from hangwatch_coordinator.diagnosis.deaths.error import error_of
from hangwatch_coordinator.diagnosis.deaths.exceptions import Standing, standing_of
from hangwatch_coordinator.explain import phrases
from hangwatch_coordinator.explain.calls import describe_call
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.wording import (
    agree,
    duration,
    ranks_phrase,
    sentence,
    signal_name,
    size,
)
from hangwatch_coordinator.model.errors import KnownError
from hangwatch_coordinator.model.evidence import NEVER, Job, OomVerdict
from hangwatch_coordinator.model.findings import (
    Crash,
    EarlyExit,
    Hangup,
    NodeLoss,
    UncaughtException,
    UnseenFailure,
)
from hangwatch_coordinator.model.saved import SavedJob
from hangwatch_coordinator.model.stacks import user_frame_of

_EXCEPTION_TYPE = re.compile(r"[\w.]+(?:Error|Exception)\b")
"""Tells an exception that a log gives without its traceback from any other error line."""


def explain_crash(finding: Crash, job: Job) -> Explanation:
    """Explain a rank or a worker that ended with a signal, or a bad or unknown exit code."""
    first, dead = finding.culprits[0], finding.exit
    number, named = first.rank.rank, phrases.who([first.rank])
    if finding.is_worker:
        named = f"DataLoader worker {dead.pid} of {named}"
    if dead.code is None:
        result = Explanation(
            sentence(
                f"{named} ended first. This kernel does not tell its exit status; Linux 6.15 and "
                "newer do"
            ),
            [sentence(f"not an OOM kill: {dead.oom_proof}")] if dead.oom is OomVerdict.NO else [],
            next=[f"Read rank {number}'s log, and the launcher's last lines for its exit code."],
        )
    elif dead.code < 0:
        result = _explain_signal(finding, error_of(finding, job), named, -dead.code)
    else:
        result = Explanation(
            sentence(f"{named} failed first, with exit code {dead.code}"),
            next=[
                f"Read rank {number}'s log.{_note_on_peers(job)}"
                + (
                    ""
                    if first.rank.has_probe
                    else (
                        " With the probe, which `hangwatch run` loads, this report would quote "
                        "the exception."
                    )
                )
            ],
        )
    if first.frame and dead.stack_at > NEVER and not dead.stack_is_exact:
        age = duration(dead.at - dead.stack_at)
        result.observed.append(
            f"Its last stack, at {first.frame.place}, was taken {age} before the end."
        )
    return result


def _note_on_peers(job: Job) -> str:
    return " The other ranks' errors follow from this one." if job.world_size > 1 else ""


def _explain_signal(finding: Crash, error: KnownError, named: str, number: int) -> Explanation:
    dead, memory = finding.exit, finding.memory
    summary, observed = sentence(f"{named} was killed by {signal_name(number)}"), []
    advice = error.advice
    if number == signal.SIGKILL:
        if dead.oom is OomVerdict.NO:
            summary += " It was not the kernel's OOM killer."
        observed.append(
            sentence(
                dead.oom_proof
                or "it could not be checked whether the kernel killed it for lack of memory"
            )
        )
        if memory:
            used, limit = size(memory.used_bytes), size(memory.limit_bytes)
            observed.append(f"{used} of {limit} ({memory.scope}) was in use at the last reading.")
    if number == signal.SIGBUS and memory and memory.shm_size_bytes:
        used, limit = size(memory.shm_used_bytes), size(memory.shm_size_bytes)
        observed.append(f"/dev/shm held {used} of {limit} at the last reading.")
    if dead.stack_is_exact and (frame := user_frame_of(dead.stack)):
        summary += f" It was in {phrases.call_of(dead.stack)} at {frame.place}."
        if number == signal.SIGSEGV:
            advice = f"Look at {frame.place}, and the last lines of that rank's log."
    observed += [
        sentence(
            f"the last collective of {ranks_phrase(ranks)} was "
            f"{describe_call(call)}{phrases.at(user_frame_of(call.site))}"
        )
        for call, ranks in finding.peer_calls[:2]
    ]
    return Explanation(summary, observed, [error.cause] if error.cause else [], [advice])


def explain_exception(finding: UncaughtException, job: Job) -> Explanation:
    """Explain an exception by its root cause, which need not be on the rank that exited first."""
    failure, error = finding.failure, error_of(finding, job)
    where = phrases.at(user_frame_of(failure.stack))
    helper = f" in {failure.raised_in}" if failure.raised_in else ""
    named = phrases.who([culprit.rank for culprit in finding.culprits]) if finding.culprits else ""
    likely = [error.cause] if error.cause else []
    noun = "exception" if failure.stack or _EXCEPTION_TYPE.match(failure.text) else "error"
    advice = f"Fix the {noun}{where}.{_note_on_peers(job)}"
    if standing_of(failure) is Standing.LOST_PEER:
        summary = f"{named} lost its connection to a peer{where}"
        likely = likely or ["Another rank went away first, and was not seen to fail."]
        advice = "Read the other ranks' logs, and the launcher's last lines on each node."
    elif failure.is_passed_on:
        origin = ranks_phrase(failure.raised_by) if failure.raised_by else "another rank"
        summary = f"{named or origin} failed first, with an {noun}{where}"
    elif len(finding.culprits) > 1 and not (isinstance(job, SavedJob) and job.as_early):
        summary = f"{named} all failed with the same {noun}{helper}{where}"
        advice = f"Fix the {noun}{where}."
    else:
        summary = f"{named} failed first, with an {noun}{helper}{where}"
    observed = list(map(sentence, _notes_on_exception(finding)))
    return Explanation(
        f"{sentence(summary)} {failure.text}", observed, likely, [error.advice or advice]
    )


def _notes_on_exception(finding: UncaughtException) -> Iterator[str]:
    for lead, other in (("it followed from", finding.failure.cause), ("it led to", finding.led_to)):
        if other:
            yield f"{lead} an exception{phrases.at(user_frame_of(other.stack))}: {other.text}"
    if finding.passed_to:
        yield f"a library passed the error on to {ranks_phrase(finding.passed_to)}"
    if alike := set(finding.alike).difference(finding.blamed):
        yield f"{ranks_phrase(sorted(alike))} raised the same, at the same line"
    if finding.as_early:
        yield f"{ranks_phrase(finding.as_early)} raised something else at about the same time"


def explain_hangup(finding: Hangup, job: Job) -> Explanation:
    error = error_of(finding, job)
    summary = f"The job was ended by SIGHUP, which took down {phrases.who(finding.struck)}."
    return Explanation(f"{summary} No rank is at fault.", [], [error.cause], [error.advice])


def explain_unseen_failure(finding: UnseenFailure, job: Job) -> Explanation:
    missing = job.missing_ranks()
    return Explanation(
        f"The launcher stopped its ranks and ended with exit code {finding.launcher_exit_code}, "
        "though none that was watched had failed.",
        [sentence(f"{ranks_phrase(missing)} {agree(len(missing), 'was', 'were')} never seen")],
        ["A rank failed as soon as it started, or on a node that is not watched."],
        ["Read the launcher's last lines, on each node."],
    )


def explain_early_exit(finding: EarlyExit, job: Job) -> Explanation:
    """Explain ranks that exited cleanly while their peers still needed them."""
    leavers = phrases.who([culprit.rank for culprit in finding.culprits])
    return Explanation(
        sentence(
            f"{leavers} exited with code 0 before the others were done, and rank "
            f"{finding.first_failed.rank} then failed"
        ),
        likely=[
            "It ran out of data, stopped early or swallowed an exception, and its peers lost their "
            "connection to it."
        ],
        next=["Read the end of its log. Have all ranks stop at the same step."],
    )


def explain_node_loss(finding: NodeLoss, job: Job) -> Explanation:
    return Explanation(
        f"Node {finding.node.name} fell silent, agent included, just before rank "
        f"{finding.first_failed.rank} failed. That probably ended the job.",
        next=["Check whether the node or its container went down, and why."],
    )
