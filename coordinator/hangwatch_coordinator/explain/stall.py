"""Puts into words who holds a job up, and what that rank is waiting for."""

from collections.abc import Sequence

from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark, signal_handler_of
from hangwatch_coordinator.catalog.stall_causes import NO_TASK, stall_cause_of
from hangwatch_coordinator.diagnosis.ranks.stack_groups import group_by_stack
from hangwatch_coordinator.explain import phrases
from hangwatch_coordinator.explain.advice import Situation, advise, facts_that_hold
from hangwatch_coordinator.explain.calls import missing_record_lines
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.gpus import gpu_lines
from hangwatch_coordinator.explain.wording import agree, listing, ranks_phrase, sentence
from hangwatch_coordinator.model.advice import Fact
from hangwatch_coordinator.model.assessment import Assessment, Detail, Role, WaitLink
from hangwatch_coordinator.model.evidence import GpuActivity, Job, Process
from hangwatch_coordinator.model.findings import Finding, NearTimeout, Stall
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Activity, Cause, Wait
from hangwatch_proto.formats.process_names import DATA_WORKER_NAME

_STATES = {
    Wait.DATALOADER: "waiting for the DataLoader",
    Wait.CHILD: "waiting for a child process",
    Wait.BARRIER: "waiting at a barrier",
    Wait.JOIN: "waiting for a thread",
    Wait.FUTURE: "waiting for a future",
    Wait.QUEUE: "waiting on a queue or an event",
    Wait.LOCK: "waiting on a lock",
    Wait.FILE_LOCK: "waiting on a lock file",
    Wait.FUTEX: "waiting on a lock in native code",
    Wait.SLEEP: "sleeping or polling",
    Wait.IO: "blocked on I/O",
    Wait.STDIN: "waiting for input on stdin",
    Wait.EXITING: "trying to exit",
    Wait.STOPPED: "stopped by a signal or a debugger",
    Wait.COLLECTIVE: "waiting in a collective",
    Wait.SETUP: "setting up communication",
}
_ON_UNREAD_GPU = "frozen{where} and burning CPU, on a GPU that gives no reading of its own"
_DETAILS = {
    Detail.GPU_UNREAD: _ON_UNREAD_GPU,
    Detail.MAY_RUN_LONG_KERNEL: _ON_UNREAD_GPU,
    Detail.GPU_SPINS: "unreadable, with a spinning GPU",
    Detail.OLD_STACK: "doing no work, and its last stack{where} is too old to tell where",
}
_COMPARED_RANKS, _COMPARED_GROUPS = 256, 8


def explain_stall(finding: Stall, job: Job) -> Explanation:
    """Return the words for a stall: who holds the job up, what was seen, and what to do."""
    suspects, waiting = finding.suspects, finding.waiting
    missing = job.missing_ranks()
    lead = suspects[0] if suspects else None
    end = lead.link.chain[-1] if lead and lead.link else None
    truths = {
        Fact.INSIDE_FORK: end and end.role is Role.DATA_WORKER and _is_inside_fork(end.process),
        Fact.RAISED: any(suspect.rank.failure for suspect in suspects),
        Fact.ENDED_WELL: all(each.rank.has_probe and not each.rank.failure for each in suspects),
        Fact.AWAITS_MISSING_THREAD: end and _awaits_missing_thread(end),
        Fact.RANKS_MISSING: missing and not suspects,
        Fact.RANK_TAKEN_TWICE: job.has_duplicates,
        Fact.IN_SETUP: waiting and all(each.detail is Detail.IN_SETUP for each in waiting),
        Fact.IN_SIGNAL_HANDLER: lead and signal_handler_of(lead.stack),
        Fact.SNAPSHOT: job.is_snapshot,
        Fact.WORKERS_UNSEEN: job.is_snapshot and lead and not lead.rank.children,
    }
    others = group_by_stack(waiting[:_COMPARED_RANKS])[:_COMPARED_GROUPS]
    situation = Situation(
        cause=finding.cause,
        stack=lead.stack if lead else None,
        frame=finding.culprits[0].frame if finding.culprits else None,
        facts=facts_that_hold(truths),
        other_stacks=tuple(group.stack for group in others if group.stack),
        end=end,
        pid=finding.culprits[0].pid if finding.culprits else 0,
    )
    advice = advise(situation, finding.stall_cause.advice)
    observed = _observed(finding, missing)
    if job.has_duplicates:
        observed.append("Two processes have the same rank number, and only one of them is shown.")
    return Explanation(_summary(finding, missing), observed, *advice)


def explain_near_timeout(finding: NearTimeout, job: Job) -> Explanation:
    """Return the words for ranks that are about to time out while they wait for one that works."""
    suspects, waiting = finding.suspects, finding.waiting
    where = phrases.at(finding.culprits[0].frame)
    advances = f"{phrases.who_of(suspects)} still {agree(len(suspects), 'advances', 'advance')}"
    timeout = f"{finding.timeout_s:,.0f} s"
    limit = (
        f"the process group's timeout of {timeout}"
        if finding.is_timeout_known
        else f"torch's default timeout of {timeout}"
    )
    have_waited = f"{phrases.numbers_of(waiting)} {agree(len(waiting), 'has', 'have')} waited"
    summary = f"{advances}{where}, but {have_waited} for nearly {limit}"
    observed = [sentence(phrases.waiting_groups(group_by_stack(waiting)))]
    if not finding.is_timeout_known:
        observed.append("The job's own timeout is not known, and may be longer.")
    return Explanation(
        sentence(summary),
        observed,
        ["The timeout ends the job unless that work finishes first."],
        [f"Pass a longer `timeout` to `init_process_group`, or share the work{where} among ranks."],
    )


def _is_inside_fork(worker: Process) -> bool:
    """Return whether a DataLoader worker has yet to start. torch renames it as soon as it runs."""
    stack = worker.main_thread.stack
    if stack is None:
        return worker.name != DATA_WORKER_NAME
    return stack.signature.startswith("multiprocessing/popen_fork.py:_launch")


def _awaits_missing_thread(link: WaitLink) -> bool:
    """Return whether a thread waits for another, in a process that runs no other of note."""
    stack = link.thread.stack
    if not (stack and stack.signature.startswith("threading.py:wait")):
        return False
    others = (each for each in link.process.threads if each is not link.thread and each.stack)
    return all(has_mark(each.stack, Mark.SENDER_THREAD) for each in others)


def _summary(finding: Stall, missing: Sequence[int]) -> str:
    suspects, waiting = finding.suspects, finding.waiting
    if finding.cause is Cause.UNKNOWN and not finding.blocked:
        return _unknown_summary(suspects, waiting, missing)
    summary = sentence(_what_holds_up(finding, suspects))
    if not waiting:
        return summary
    verb, them = agree(len(waiting), "waits", "wait"), agree(len(suspects), "it", "them")
    return f"{summary} {sentence(f'{phrases.numbers_of(waiting)} {verb} for {them}')}"


def _observed(finding: Stall, missing: Sequence[int]) -> list[str]:
    suspects = finding.suspects
    lines = phrases.exception_lines(suspects) + _chain_of_groups(suspects, finding.waiting)
    for lead in suspects[:1]:
        lines += _kernel_lines(lead) + gpu_lines(lead.rank) + _lingering_lines(lead)
        lines += phrases.signal_handler_lines(lead.stack)
    blamed = {id(suspect) for suspect in suspects}
    for group in group_by_stack(each for each in finding.blocked if id(each) not in blamed)[:2]:
        named, verb = ranks_phrase(group.numbers), agree(len(group.members), "is", "are")
        lines.append(sentence(f"{named} {verb} also {describe(group.members[0])}"))
    if finding.gone:
        lines.append(sentence(f"{phrases.numbers_of(finding.gone)} already exited"))
    if missing and finding.cause is not Cause.UNKNOWN:
        lines.append(f"No agent reports {ranks_phrase(missing)}.")
    if unread := [a for a in (*finding.unknown, *finding.blocked) if a.rank.process.stack_error]:
        reason = unread[0].rank.process.stack_error
        lines.append(sentence(f"no stacks of {phrases.numbers_of(unread)}: {reason}"))
    return lines + missing_record_lines(finding.waiting)


def describe(assessment: Assessment) -> str:
    """Say what a rank is doing, in words that follow "is"."""
    where = phrases.at(user_frame_of(assessment.stack))
    if assessment.activity is Activity.WORKING:
        return f"working{where}"
    if assessment.activity is Activity.WAITING:
        return f"waiting in {phrases.call_of(assessment.stack)}{where}"
    if assessment.cause is Cause.GPU:
        lost = any(gpu.activity is GpuActivity.LOST for gpu in assessment.rank.gpus)
        return f"stuck{where} on a GPU that {'no longer answers' if lost else 'makes no progress'}"
    if assessment.cause is Cause.NO_TASK:
        return NO_TASK.doing
    if assessment.cause is Cause.ENGINE and assessment.link:
        engine = assessment.link.chain[1]
        return f"idle, but the server's engine (pid {engine.process.pid}) is {_link_state(engine)}"
    if assessment.link is None:
        if assessment.blocked_by:
            return (
                "blocked in the kernel (state D)"
                if assessment.cause is Cause.IO
                else _STATES[Wait.STOPPED]
            )
        detail = _DETAILS.get(assessment.detail) if assessment.detail else None
        return (detail or "unreadable and idle").format(where=where)
    first, *rest = assessment.link.chain
    text = _link_state(first)
    for link in rest:
        pid = f" (pid {link.process.pid})" if link.process is not first.process else ""
        role = phrases.role_of(link.role, link.process, link.thread)
        text += f"; its {role}{pid} is {_link_state(link)}"
    return text


def _link_state(link: WaitLink) -> str:
    thread = link.thread
    state = stall_cause_of(thread, link.wait).doing or _STATES.get(link.wait, "not moving")
    if link.wait in (Wait.IO, Wait.FILE_LOCK) and thread.target:
        state += f" ({thread.target})"
    if link.wait is Wait.EXITING and thread.stack:
        state += f", in {phrases.call_of(thread.stack)}"
    return state + phrases.at(link.user_frame)


def _what_holds_up(finding: Finding, suspects: Sequence[Assessment]) -> str:
    verb = agree(len(suspects), "is", "are")
    if finding.cause is Cause.NODE_LOST:
        nodes = sorted({suspect.rank.node for suspect in suspects})
        return (
            f"nothing is heard from {agree(len(nodes), 'node', 'nodes')} {listing(nodes)}, with "
            f"{phrases.numbers_of(suspects)}"
        )
    text = f"{phrases.who_of(suspects)} {verb} {describe(suspects[0])}"
    if len({culprit.frame for culprit in finding.culprits}) > 1:
        text = (
            f"{phrases.who_of(suspects)} {verb} held up in the same way: rank "
            f"{suspects[0].rank.rank} is {describe(suspects[0])}"
        )
        if finding.cause is Cause.BUSY:
            text = f"{phrases.who_of(suspects)} {verb} working"
    step = suspects[0].step
    return (
        f"{text}, still on step {step.value:,}"
        if finding.cause is Cause.BUSY and step and step.rose
        else text
    )


def _unknown_summary(
    suspects: Sequence[Assessment],
    waiting: Sequence[Assessment],
    missing: Sequence[int],
) -> str:
    parts = [sentence(phrases.waiting_groups(group_by_stack(waiting)))] if waiting else []
    if missing:
        parts.append(f"No agent reports {ranks_phrase(missing)}.")
    if suspects:
        verb = agree(len(suspects), "is", "are")
        parts.append(sentence(f"{phrases.who_of(suspects)} {verb} {describe(suspects[0])}"))
    return " ".join(parts if waiting else ["No rank makes progress.", *parts])


def _chain_of_groups(suspects: Sequence[Assessment], waiting: Sequence[Assessment]) -> list[str]:
    """Say where ranks wait in several places. Larger groups are usually further from the cause."""
    groups = group_by_stack(waiting)
    if len(groups) < 2 or not suspects:
        return []
    return [sentence(f"other ranks are held up in turn: {phrases.waiting_groups(groups[::-1])}")]


def _kernel_lines(assessment: Assessment) -> list[str]:
    link = assessment.link.chain[-1] if assessment.link else None
    process = link.process if link else assessment.rank.process
    thread = link.thread if link else assessment.thread
    telling = (
        thread.state == "D" or thread.stack is None or (link and link.wait in (Wait.IO, Wait.NONE))
    )
    if not telling or assessment.activity is Activity.WORKING or assessment.rank.silent:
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
    names = [
        f"{thread.name or thread.id}{phrases.at(user_frame_of(thread.stack))}"
        for thread in assessment.rank.process.threads[1:]
    ]
    if assessment.cause is not Cause.EXITING or not names:
        return []
    return [f"Threads still alive in rank {assessment.rank.rank}: {listing(names, 5)}."]
