"""Words a desync: what is wrong, and from when the results are not to be trusted."""

from hangwatch_coordinator.diagnosis.desync.stand_ins import may_be_dummy
from hangwatch_coordinator.explain.calls import call_at, group_name
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.loops import SKIP_TOGETHER, name_ways_past
from hangwatch_coordinator.explain.phrases import at, call_of
from hangwatch_coordinator.explain.wording import agree, counted, ranks_phrase, sentence
from hangwatch_coordinator.model.desync import Offset
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import Bypass, Desync, Mispairing, ShiftedSteps

_FIND_THE_CALL = "Look for a collective that an `if`, `continue` or `except` lets some ranks miss."
_ORIGIN_IS_LOST = (
    "No rank is blamed, because the last 2,000 calls, which Flight Recorder holds, do not show "
    "where this began. Some ranks made a call too many, or the others left one out."
)
_MAY_BE_DUMMY = (
    "This is not certain: a dummy call for a batch that was dropped and not counted leaves the "
    "same record. If it is one, the results are sound, but a loop that ends by its step makes one "
    "call too many there. Count that step too."
)
_MAY_BE_LOCAL_SGD = (
    "This is not certain: local SGD looks the same between two averagings. If the ranks average "
    "their weights now and then, the results are sound."
)


def explain_mispairing(finding: Mispairing, job: Job) -> Explanation:
    offset, (own, theirs) = finding.offset, finding.calls
    suspects, rest = ranks_phrase(offset.ranks), ranks_phrase(offset.rest)
    observed = [
        _offset_line(offset),
        sentence(
            f"collective {finding.sequence} of {group_name(finding.group)} paired {call_at(own)} "
            f"on {suspects} with {call_at(theirs)} on {rest}"
        ),
    ]
    if finding.count > 1:
        observed.append(
            f"In {finding.count} recorded collectives, the ranks were calling from different lines."
        )
    if finding.blamed:
        call = call_at(own if offset.calls > 0 else theirs)
        did = f"made an extra {call}" if finding.is_extra else f"left out {call}"
        what = f"{ranks_phrase(finding.blamed)} {did}, and the calls have paired up wrongly since"
        fix = (
            "Have all ranks make that call, or none. If its condition can differ between ranks, "
            "all_reduce the condition first."
        )
    else:
        what = f"the calls of {suspects} pair up with other calls of {rest}"
        observed.append(_ORIGIN_IS_LOST)
        fix = _FIND_THE_CALL
    start = _start(finding)
    return Explanation(
        f"{sentence(what)} Do not trust results from {start}.",
        observed,
        [
            "The paired calls have the same size, so nothing hangs yet, but they mix unrelated "
            "values.",
            *([_MAY_BE_DUMMY] if may_be_dummy(finding) else []),
        ],
        [_resume(finding), fix]
        if finding.is_dated
        else ["Stop the job. No checkpoint of this run is known to be sound.", fix],
    )


def explain_shifted_steps(finding: ShiftedSteps, job: Job) -> Explanation:
    offset, site = finding.offset, finding.site
    call = call_of(site) + at(site.user_frame)
    behind = ranks_phrase(offset.behind)
    observed = [_offset_line(offset), f"Each {call} now pairs up with that of another step."]
    if finding.step is not None and (finding.last_step or 0) > finding.step:
        observed.append(f"The ranks diverged between steps {finding.step} and {finding.last_step}.")
    likely = [
        "Nothing hangs yet, but whatever depends on the step, such as a learning rate, differs "
        f"between the ranks. The job will hang when the loop ends on {behind}."
    ]
    if finding.blamed:
        what = f"{behind} skipped {call}, and different steps have been reduced together since"
        likely.insert(0, f"It was skipped because of {' or '.join(name_ways_past(site))}.")
        fix = SKIP_TOGETHER
    else:
        what, fix = f"the ranks make {call} together, but at different steps", _FIND_THE_CALL
        observed.append(
            "The source shows no way to skip that call, so no rank is blamed."
            if finding.reaches_back
            else _ORIGIN_IS_LOST
        )
    summary = f"{sentence(what)} Do not trust results from {_start(finding)}."
    return Explanation(summary, observed, likely, [_resume(finding), fix])


def _offset_line(offset: Offset) -> str:
    suspects, rest = ranks_phrase(offset.ranks), ranks_phrase(offset.rest)
    more = f"{counted(abs(offset.calls), 'call')} {'more' if offset.calls > 0 else 'fewer'}"
    has = agree(len(offset.ranks), "has", "have")
    return sentence(f"at the same step and line, {suspects} {has} made {more} than {rest}")


def _resume(finding: Desync) -> str:
    return f"Stop the job, and resume from a checkpoint that is older than {_limit(finding)}."


def _start(finding: Desync) -> str:
    if not finding.is_dated:
        return "this run: the ranks were never seen in step"
    return f"{_limit(finding)} on" + (
        "" if finding.blamed else ", when they were last seen in step"
    )


def _limit(finding: Desync) -> str:
    return "the time given" if finding.step is None else f"about step {finding.step}"


def explain_bypass(finding: Bypass, job: Job) -> Explanation:
    where = at(finding.origin.frame if finding.origin else None)
    return Explanation(
        "No gradients are reduced: the model is called directly, bypassing its "
        f"DistributedDataParallel wrapper{where}. Do not trust results from the first step on.",
        [
            sentence(
                f"on {ranks_phrase(finding.recorded)}, the wrapper has never been called, while "
                "the model inside it runs and backward passes go on"
            ),
            "None of their recent collectives is large enough to carry gradients or weights.",
        ],
        [
            "Each rank trains a model of its own on its share of the data, and they drift apart.",
            _MAY_BE_LOCAL_SGD,
        ],
        [
            "Call the wrapper itself, and not its `.module` or the model from before wrapping.",
            "If the ranks are meant to train apart and average later, run the wrapper under "
            "`no_sync()` or leave it out.",
        ],
    )
