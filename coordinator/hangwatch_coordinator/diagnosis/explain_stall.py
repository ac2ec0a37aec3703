"""Puts into words who holds a job up, and what that rank is waiting for."""

from collections.abc import Mapping, Sequence

from hangwatch_coordinator.diagnosis import frames, phrases, xids
from hangwatch_coordinator.diagnosis.advice import Situation, advise
from hangwatch_coordinator.diagnosis.assess import Activity, Assessment
from hangwatch_coordinator.diagnosis.blame import sides_of
from hangwatch_coordinator.diagnosis.finding import Finding
from hangwatch_coordinator.diagnosis.waits import Link
from hangwatch_coordinator.evidence import Job
from hangwatch_coordinator.wording import agree, listing, ranks_phrase, sentence

_STATES = {
    "dataloader": "waiting for the DataLoader",
    "child": "waiting for a child process",
    "barrier": "waiting at a barrier",
    "join": "waiting for a thread",
    "future": "waiting for a future",
    "queue": "waiting on a queue or an event",
    "lock": "waiting on a lock",
    "file_lock": "waiting on a lock file",
    "futex": "waiting on a lock in native code",
    "sleep": "sleeping or polling",
    "io": "blocked on I/O",
    "stdin": "waiting for input on stdin",
    "exiting": "trying to exit",
    "stopped": "stopped by a signal or a debugger",
    "collective": "waiting in a collective",
    "setup": "setting up communication",
}


def explain(
    finding: Finding,
    job: Job,
    suspects: Sequence[Assessment],
    by: Mapping[Activity, list[Assessment]],
) -> None:
    waiting = by["waiting"]
    missing = (
        sorted(set(range(job.world_size)).difference(r.rank for r in job.ranks))
        if len(job.ranks) < job.world_size
        else []
    )
    lead = suspects[0] if suspects else None
    if finding.cause == "unknown" and not by["blocked"]:
        finding.summary = _unknown_summary(finding, suspects, waiting, missing)
    else:
        finding.summary = sentence(_predicament(finding, suspects))
        if waiting:
            them = agree(len(suspects), "it", "them")
            finding.summary += " " + sentence(
                f"{phrases.numbers_of(waiting)} {agree(len(waiting), 'waits', 'wait')} for {them}"
            )
    finding.observed += phrases.exception_lines(suspects)
    finding.observed += _chain_of_groups(suspects, waiting)
    if lead:
        finding.observed += _kernel_lines(lead) + _gpu_lines(lead) + _lingering_lines(lead)
    blamed = {id(suspect) for suspect in suspects}
    for side in sides_of(a for a in by["blocked"] if id(a) not in blamed)[:2]:
        verb = agree(len(side.members), "is", "are")
        finding.observed.append(
            sentence(f"{ranks_phrase(side.numbers)} {verb} also {describe(side.members[0])}")
        )
    if by["gone"]:
        finding.observed.append(sentence(f"{phrases.numbers_of(by['gone'])} already exited"))
    if missing and finding.cause != "unknown":
        finding.observed.append(f"No agent reports {ranks_phrase(missing)}.")
    unread = [a for a in (*by["unknown"], *by["blocked"]) if a.rank.process.stack_error]
    if unread:
        finding.observed.append(
            sentence(
                f"no stacks of {phrases.numbers_of(unread)}: {unread[0].rank.process.stack_error}"
            )
        )
    chain = lead.link.chain if lead and lead.link else []
    situation = Situation(
        cause="missing"
        if finding.cause == "unknown" and missing and not suspects
        else finding.cause,
        stack=lead.stack if lead else None,
        frame=finding.culprits[0].frame if finding.culprits else None,
        other_stacks=tuple(side.stack for side in sides_of(waiting[:256])[:8] if side.stack),
        wait=chain[-1].wait if chain else "",
        end_stack=chain[-1].thread.stack if chain else None,
        target=chain[-1].thread.target if chain else "",
        has_exception=any(suspect.rank.failure for suspect in suspects),
        pid=finding.culprits[0].pid if finding.culprits else 0,
    )
    finding.likely, finding.next = advise(situation)


def describe(assessment: Assessment) -> str:
    """What a rank is doing, to follow "is"."""
    where = phrases.at(assessment.stack.user_frame if assessment.stack else None)
    if assessment.activity == "working":
        return f"working{where}"
    if assessment.activity == "waiting":
        return f"waiting in {assessment.call}{where}"
    if assessment.activity == "gone":
        return "gone"
    if assessment.cause == "gpu":
        lost = any(gpu.picture == "lost" for gpu in assessment.rank.gpus)
        return f"stuck{where} on a GPU that {'no longer answers' if lost else 'makes no progress'}"
    if assessment.link is None:
        return {
            "node_lost": "no longer reported by its agent",
            "gpu_unread": f"frozen{where} and burning CPU, on a GPU that gives no reading "
            "of its own",
            "spinning": "unreadable, with a spinning GPU",
            "io": "blocked in the kernel (state D)",
            "stopped": _STATES["stopped"],
        }.get(assessment.cause, "unreadable and idle")
    first, *rest = assessment.link.chain
    text = _link_state(first)
    for link in rest:
        pid = f" (pid {link.process.pid})" if link.process is not first.process else ""
        text += f"; its {link.role}{pid} is {_link_state(link)}"
    return text


def _link_state(link: Link) -> str:
    thread = link.thread
    state = _STATES.get(link.wait, "not moving")
    if link.wait in ("io", "file_lock") and thread.target:
        state += f" ({thread.target})"
    if link.wait == "exiting" and thread.stack:
        state += f", in {frames.read(thread.stack).call}"
    return state + phrases.at(link.user_frame)


def _predicament(finding: Finding, suspects: Sequence[Assessment]) -> str:
    verb = agree(len(suspects), "is", "are")
    if finding.cause == "node_lost":
        nodes = sorted({suspect.rank.node for suspect in suspects})
        return (
            f"nothing is heard from {agree(len(nodes), 'node', 'nodes')} {listing(nodes)}, with "
            f"{phrases.numbers_of(suspects)}"
        )
    text = f"{phrases.who_of(suspects)} {verb} {describe(suspects[0])}"
    if len({culprit.frame for culprit in finding.culprits}) > 1:
        text = (
            f"{phrases.who_of(suspects)} {verb} held up alike: rank {suspects[0].rank.rank} is "
            f"{describe(suspects[0])}"
        )
        if finding.cause == "busy":
            text = f"{phrases.who_of(suspects)} {verb} working"
    step = suspects[0].step
    return (
        f"{text}, still on step {step.value:,}"
        if finding.cause == "busy" and step and step.rose
        else text
    )


def _unknown_summary(
    finding: Finding,
    suspects: Sequence[Assessment],
    waiting: Sequence[Assessment],
    missing: Sequence[int],
) -> str:
    parts = [sentence(phrases.waiting_sides(sides_of(waiting)))] if waiting else []
    if missing:
        parts.append(f"No agent reports {ranks_phrase(missing)}.")
    if suspects:
        verb = agree(len(suspects), "is", "are")
        parts.append(sentence(f"{phrases.who_of(suspects)} {verb} {describe(suspects[0])}"))
    return " ".join(parts if waiting else ["No rank moves.", *parts])


def _chain_of_groups(suspects: Sequence[Assessment], waiting: Sequence[Assessment]) -> list[str]:
    """Waiters in several places: the larger groups are usually further from the cause."""
    sides = sides_of(waiting)
    if len(sides) < 2 or not suspects:
        return []
    return [sentence(f"the wait has spread: {phrases.waiting_sides(sides[::-1])}")]


def _kernel_lines(assessment: Assessment) -> list[str]:
    link = assessment.link.chain[-1] if assessment.link else None
    process = link.process if link else assessment.rank.process
    thread = link.thread if link else process.threads[0]
    telling = thread.state == "D" or thread.stack is None or (link and link.wait in ("io", "none"))
    if not telling or assessment.activity == "working" or assessment.rank.silent:
        return []
    facts = [
        f"state {thread.state}" if thread.state else "",
        f"in {thread.system_call}()" if thread.system_call else "",
        f"on {thread.target}" if thread.target else "",
        f"wait channel {thread.wait_channel}" if thread.wait_channel else "",
    ]
    return (
        [f"Kernel's view of pid {process.pid}: {', '.join(filter(None, facts))}."]
        if any(facts)
        else []
    )


def _lingering_lines(assessment: Assessment) -> list[str]:
    names = [thread.name or str(thread.id) for thread in assessment.rank.process.threads[1:]]
    if assessment.cause != "exiting" or not names:
        return []
    return [f"Threads still alive in rank {assessment.rank.rank}: {listing(names, 5)}."]


def _gpu_lines(assessment: Assessment) -> list[str]:
    lines = []
    for gpu in assessment.rank.gpus:
        facts = [gpu.error] if gpu.error else []
        facts += [xids.describe(code) for code in sorted({xid.code for xid in gpu.xids})]
        if facts:
            name = f"GPU {gpu.index} ({gpu.uuid})" if gpu.uuid else "Its GPU"
            lines.append(f"{name} on {assessment.rank.node}: {'; '.join(facts)}.")
    return lines[:2]
