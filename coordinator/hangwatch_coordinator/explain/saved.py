"""Puts into words what a dead job's logs and Flight Recorder dumps show, and what they do not."""

import signal
from collections.abc import Sequence

from hangwatch_coordinator.catalog.errors import OUT_OF_MEMORY
from hangwatch_coordinator.diagnosis.ranks.stack_groups import group_by_stack
from hangwatch_coordinator.diagnosis.saved import shows_calls, sighting_of
from hangwatch_coordinator.explain import calls, phrases
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.wording import agree, ranks_phrase, sentence, signal_name
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.errors import ErrorKind, KnownError
from hangwatch_coordinator.model.findings import (
    Crash,
    Death,
    Finding,
    MutualWait,
    NoHangShown,
    OomKill,
)
from hangwatch_coordinator.model.saved import Absence, Clue, SavedJob, UnplacedEnd, Watchdog
from hangwatch_coordinator.model.stacks import user_frame_of
from hangwatch_coordinator.model.terms import Cause, Confidence, Kind

_WATCH = "Run the job under `hangwatch run`, which names the line as soon as it hangs."
_WATCH_DEATH = "Run the job under `hangwatch run`, which names the rank and its last line."
_ADD_LOGS = "Add the logs of the other nodes, if there are any."
_ASK_KERNEL = (
    "On {node}, run `sudo dmesg -T | grep -i 'killed process'`: an OOM kill is listed there. "
    "`hangwatch analyze` reads that output along with this log."
)


def explain_absence(finding: Absence, job: SavedJob) -> Explanation:
    absent, waiting = finding.absent, finding.waiting
    observed = calls.collective_lines(finding.collectives, job)
    observed += calls.transfer_lines(finding.transfers) + _last_call_lines(absent, job)
    if finding.kind is Kind.DEATH:
        return _explain_lost_peer(finding, job, observed)
    named, they = phrases.who_of(absent), agree(len(absent), "It was", "They were")
    waits = _waits(waiting, finding)
    if not absent and not shows_calls(job):
        return _explain_bare_timeouts(finding, job)
    if not absent:
        likely = (
            f"Either a rank above {job.world_size - 1} never arrived, or a link or a GPU is down. "
            "The input does not say how many ranks the job had."
        )
        if finding.transfers:
            likely = "A send or a receive waits for a call that its peer left out."
        elif job.is_size_known:
            likely = "They wait for one another in different groups, or a link or a GPU is down."
        summary = f"{sentence(waits)} The input does not show for whom."
        return Explanation(summary, observed, [likely], [f"{_ADD_LOGS} {_WATCH}"])
    victims = agree(len(waiting), "is only a victim", "are only victims")
    # With the dumps of only a few ranks, it may be their call that is wrong.
    is_few = job.has_records and not finding.is_recorded and len(waiting) <= len(absent)
    cleared = sentence(waits if is_few else f"{waits}, and {victims}")
    if len(finding.culprits) > len(absent):
        summary = f"{sentence(waits)} {sentence(f'{named} never arrived')}"
        likely = "Either they were held up elsewhere, or it is a call that they do not make."
    elif finding.clue is Clue.BEHIND:
        summary = f"{sentence(f'{named} timed out in an earlier call')} {sentence(waits)}"
        likely = "A link or a GPU is down there, or the calls before differed."
    elif finding.confidence is Confidence.LIKELY:
        is_shown = finding.is_recorded or finding.clue is Clue.NAMED
        arrival = "never arrived" if is_shown else "probably never arrived"
        arrival = "probably arrived too late" if finding.clue is Clue.LATE else arrival
        summary = f"{sentence(f'{named} {arrival}')} {cleared}"
        likely = (
            f"{they} stuck or slow outside any collective, as in loading data or saving a "
            "checkpoint, or had left the loop. The input does not show where."
        )
    else:
        look = agree(len(absent), "Look at", "Look among")
        summary = f"{cleared} {look} {named}."
        likely = "Any of them may never have arrived, or the input may just lack their part."
    return Explanation(summary, observed + _silence_lines(absent, job), [likely], [_WATCH])


def _explain_bare_timeouts(finding: Absence, job: SavedJob) -> Explanation:
    """Explains a log in which every rank timed out, and none says in which call."""
    timed_out = [rank.rank for rank in job.ranks if sighting_of(rank).has_timed_out]
    did = _waits(finding.waiting, finding)
    if len(timed_out) == len(job.ranks):
        mentioned = "" if job.is_size_known else ", as far as the input shows"
        did = f"all ranks timed out waiting for NCCL{mentioned}: {ranks_phrase(timed_out)}"
    summary = (
        f"{sentence(did)} This release of torch does not log in which calls, so the log does not "
        "show which rank is at fault."
    )
    likely = "The ranks made different calls, or a link or a GPU is down."
    if not job.is_size_known:
        likely += f" Or a rank above {job.world_size - 1} never arrived."
    raised = [
        sentence(f"{ranks_phrase(group.numbers)} raised the timeout {phrases.inside(group)}")
        for group in group_by_stack(finding.waiting)[:3]
        if group.stack
    ]
    return Explanation(summary, raised, [likely], [_WATCH])


def _explain_lost_peer(finding: Absence, job: SavedJob, observed: list[str]) -> Explanation:
    absent, count = finding.absent, len(finding.waiting)
    lost = sentence(
        f"{phrases.numbers_of(finding.waiting)} lost {agree(count, 'its', 'their')} connection to "
        f"a peer, and {agree(count, 'is only a victim', 'are only victims')}"
    )
    if len(absent) == 1:
        summary = f"{sentence(f'{phrases.who_of(absent)} probably went first')} {lost}"
    else:
        among = f" Look among {phrases.who_of(absent)}." if absent else ""
        summary = f"The first failure is not in the input. {lost}{among}"
    if finding.cause is Cause.OOM_KILL:
        return Explanation(summary, observed, next=[OUT_OF_MEMORY.advice])
    likely = (
        "That peer was killed, ended early without an error, or failed in another log. Or the "
        "network failed."
    )
    todo = [_ADD_LOGS, _ASK_KERNEL.format(node="its node")]
    return Explanation(summary, observed + _silence_lines(absent, job), [likely], todo)


def _waits(waiting: Sequence[Assessment], finding: Absence | MutualWait) -> str:
    """`ranks 0,2 timed out in all_reduce at train.py:35`."""
    operations = {
        n: made.call.operation for c in finding.collectives for made in c.calls for n in made.ranks
    }
    parts = []
    for group in group_by_stack(waiting)[:3]:
        timed_out = [m.rank.rank for m in group.members if sighting_of(m.rank).has_timed_out]
        verbs = {"timed out": timed_out, "waited": sorted(set(group.numbers) - set(timed_out))}
        did = " and ".join(
            f"{ranks_phrase(ranks)} {verb}" for verb, ranks in verbs.items() if ranks
        )
        operation = next(filter(None, map(operations.get, group.numbers)), "a collective")
        place = phrases.inside(group) if group.stack else f"in {operation}"
        parts.append(f"{did} {place}")
    return ", ".join(parts)


def _last_call_lines(absent: Sequence[Assessment], job: SavedJob) -> list[str]:
    return [
        f"The last call of rank {each.rank.rank} was {calls.call_at(record.history[-1])}."
        for each in absent[:2]
        if job.has_records and (record := each.rank.record) and len(record.history)
    ]


def _silence_lines(absent: Sequence[Assessment], job: SavedJob) -> list[str]:
    unheard = [each for each in absent if sighting_of(each.rank).is_unheard]
    if not unheard or job.has_records:
        return []
    return [f"The input has no timeout and no error from {phrases.numbers_of(unheard)}."]


def explain_unplaced_end(finding: UnplacedEnd, job: SavedJob) -> Explanation:
    failure = job.unplaced
    if failure is None:
        assert job.ending is not None
        return _explain_ending(job.ending)
    where, unknown = phrases.at(user_frame_of(failure.stack)), "The input does not give its rank."
    if failure.is_timeout or failure.has_lost_peer:
        did = "timed out waiting for its peers" if failure.is_timeout else "lost its connection"
        summary = f"A process {did}{where}, and is only a victim. The input does not show of whom."
        return Explanation(summary, [failure.text], next=[f"{_ADD_LOGS} {_WATCH}"])
    if failure.text:
        summary = f"A process failed with an exception{where}. {unknown} {failure.text}"
        return Explanation(summary, next=[f"Fix the exception{where}."])
    code = failure.code or 0
    how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    todo = _ASK_KERNEL.format(node="its node") if code == -signal.SIGKILL else _WATCH_DEATH
    todo = OUT_OF_MEMORY.advice if finding.cause is Cause.OOM_KILL else todo
    return Explanation(f"A process {how}{where}. {unknown}", next=[todo])


def _explain_ending(ending: KnownError) -> Explanation:
    if ending.kind is ErrorKind.OUT_OF_MEMORY:
        summary = f"{ending.cause} The input does not show which rank."
    else:
        summary = f"{ending.cause} No rank had failed before that."
    if ending.advice:
        return Explanation(summary, next=[ending.advice])
    likely = "It was still working, or it hung without a timeout. The input does not show which."
    todo = f"Compare the time of the job's last output with its end. {_WATCH}"
    return Explanation(summary, likely=[likely], next=[todo])


def add_limits_of_saved(explanation: Explanation, finding: Finding, job: SavedJob) -> None:
    """Takes out of a live job's words what logs and dumps do not bear out."""
    is_told = isinstance(finding, UnplacedEnd) and job.unplaced is None
    # Once one process fails, launchers cancel and signal the rest.
    if job.ending and job.ending.kind is not ErrorKind.TOLD_TO_STOP and not is_told:
        explanation.observed.append(job.ending.cause)
    if isinstance(finding, Death):
        _limit_death(explanation, finding, job)
    elif isinstance(finding, NoHangShown):
        why = "the job moved between the dumps" if job.has_moved else "no rank waits for another"
        explanation.summary = f"Nothing here shows a hang: {why}."
        explanation.next = [_WATCH]
    elif isinstance(finding, MutualWait) and finding.cause is Cause.COMMUNICATION:
        explanation.summary = f"{sentence(_waits(finding.waiting, finding))} No rank is missing."
        explanation.likely = [
            "A link or a GPU is down, or the calls differ in an argument that is not recorded."
        ]
        explanation.next = ["Check the network, `dmesg` and `nvidia-smi` on each node."]
    if job.watchdog and not job.has_records and finding.kind is not Kind.DEATH:
        explanation.next.insert(0, _how_to_get_dumps(job.watchdog))
    timed_out = [rank.rank for rank in job.ranks if sighting_of(rank).has_timed_out]
    is_proven = (
        isinstance(finding, MutualWait) and finding.kind is Kind.DEADLOCK and job.has_records
    )
    if finding.kind is not Kind.DEATH and not isinstance(finding, NoHangShown | UnplacedEnd):
        if not (timed_out or is_proven):
            explanation.summary += " One snapshot cannot prove a hang."
        elif (
            timed_out
            and not isinstance(finding, Absence)
            and finding.cause is not Cause.COMMUNICATION
        ):
            explanation.observed.append(sentence(f"{ranks_phrase(timed_out)} timed out"))


def _how_to_get_dumps(watchdog: Watchdog) -> str:
    if watchdog.dump_file is None:
        return (
            "The log tells of no Flight Recorder dump, which would show each rank's calls and "
            "lines. To get dumps next time, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and "
            "TORCH_NCCL_DUMP_ON_TIMEOUT=1. The backend nccl-lazy writes none even then."
        )
    where = (
        f"to files such as {watchdog.dump_file}"
        if watchdog.dump_file
        else "to $TORCH_FR_DUMP_TEMP_FILE followed by the rank, or by default to "
        "~/.cache/torch/comm_lib_trace_rank_N"
    )
    return (
        "Pass the Flight Recorder dumps to `hangwatch analyze` along with this log: they show each "
        f"rank's calls and lines. torch wrote them at the timeout, on each rank's node, {where}."
    )


def _limit_death(explanation: Explanation, death: Death, job: SavedJob) -> None:
    if job.alike:
        explanation.summary += f" {sentence(f'{ranks_phrase(job.alike)} raised the same')}"
    if job.as_early:
        explanation.summary += (
            f" But {ranks_phrase(job.as_early)} failed too, and the input does not show which was "
            "first."
        )
    if job.has_only_exit:
        explanation.likely = [
            "Its error is not in the input. A rank that times out ends in the same way, so it may "
            "be only a victim."
        ]
        explanation.next = ["Pass the whole log, with standard error and the other nodes' part."]
    elif isinstance(death, OomKill):
        explanation.likely = [
            "The kernel picks the largest process, which need not be the one that grew."
        ]
        explanation.next = [OUT_OF_MEMORY.advice]
    elif isinstance(death, Crash) and death.exit.code == -signal.SIGKILL:
        node = death.culprits[0].rank.node or "its node"
        explanation.likely = [
            "The kernel's OOM killer, a scheduler or a person sent it. SIGKILL leaves no traceback."
        ]
        explanation.next = [_ASK_KERNEL.format(node=node)]
