"""Puts a job's summary into a few sentences, from its document."""

from collections import Counter
from collections.abc import Sequence

from hangwatch_coordinator.explain.attribution import answer_of
from hangwatch_coordinator.explain.causes import cause_phrase
from hangwatch_coordinator.explain.time_spent import saving_sentence, split_sentence
from hangwatch_coordinator.explain.wording import (
    counted,
    duration,
    listing,
    ranks_phrase,
    sentence,
    size,
)
from hangwatch_coordinator.model.documents import (
    EndedRunDocument,
    IncidentOutlineDocument,
    RunSummaryDocument,
)
from hangwatch_coordinator.model.runs import Outcome, RunTotalsDocument
from hangwatch_coordinator.model.terms import Kind, Resolution

_HANGS = (Kind.DEADLOCK, Kind.STALL)
_TOLD_RUNS = 4
_OUTCOMES: dict[str, str] = {
    Outcome.FAILED: ", and failed",
    Outcome.HUNG: ", and hung",
    Outcome.CANCELLED: ", and was stopped",
}
_ENDINGS: dict[str | None, str] = {
    Resolution.KILLED: ", ended by --kill-on",
    Resolution.RECOVERED: ", which recovered",
}


def closing_lines(
    summaries: Sequence[EndedRunDocument], failed_exit_code: int | None = None
) -> list[str]:
    """Return what `hangwatch run` says at its end, given the summaries of its jobs in order.

    A command may have launched several runs. The last is told in full, with all of its attempts.
    """
    incidents = [incident for each in summaries for incident in each["incidents"]]
    runs = list({run["id"]: run for each in summaries if (run := each["run"])}.values())
    lines, ending = (
        [_course(run) for run in runs[-_TOLD_RUNS:]],
        _count(incidents, failed_exit_code),
    )
    for run in runs[-1:]:
        was_cut_short = run["outcome"] in _OUTCOMES or bool(failed_exit_code)
        saving = saving_sentence(run, summaries[-1]["lost_to"], was_cut_short=was_cut_short)
        lines += [split_sentence(run), saving]
        ending = f"{_own_memory(run)} {ending}".strip()
    last = [hang_sentence(incidents) or _outline(incidents[-1])] if incidents else []
    return [*filter(None, lines), ending, *last]


def summary_sentences(summary: RunSummaryDocument) -> list[str]:
    """Return two lines on one attempt of a job, for its page."""
    course = f"The job ran for {duration(summary['duration_s'])}{_steps(summary['steps'])}"
    if (lost := summary["lost_percent"]) and (culprits := summary["lost_to"]):
        course += f", and lost {lost:.0f}% of its time waiting for {ranks_phrase(culprits)}"
    totals = [_pause(summary), _node_memory(summary), _count(summary["incidents"], None)]
    return [f"{course}.", " ".join(filter(None, totals))]


def hang_sentence(incidents: Sequence[IncidentOutlineDocument]) -> str | None:
    """Return a sentence on the last deadlock or stall, unless it recovered and the job died."""
    faults = _faults(incidents)
    last = (_lasting(faults) or faults)[-1] if faults else None
    return _outline(last) if last and last["kind"] in _HANGS else None


def _faults(incidents: Sequence[IncidentOutlineDocument]) -> list[IncidentOutlineDocument]:
    return [each for each in incidents if each["kind"] in (*_HANGS, Kind.DEATH)]


def _lasting(incidents: Sequence[IncidentOutlineDocument]) -> list[IncidentOutlineDocument]:
    return [each for each in incidents if each["resolution"] != Resolution.RECOVERED]


def _course(run: RunTotalsDocument) -> str:
    text = f"{run['name']} ran for {duration(run['duration_s'])}{_steps(run['steps'])}"
    if run["steps"] and (rate := run["steps_per_second"]):
        pace = f"{rate:,g} a second" if rate >= 1 else f"{1 / rate:.3g} s each"
        text += f" ({pace}, not counting start-up and pauses)"
    text += f", in {run['attempts']} attempts" if run["attempts"] > 1 else ""
    return f"{text}{_OUTCOMES.get(run['outcome'], '')}."


def _steps(steps: int | None) -> str:
    return f" and about {counted(steps, 'step')}" if steps else ""


def _own_memory(run: RunTotalsDocument) -> str:
    peaks = (run["peak_host_bytes"], "of RAM on one node"), (run["peak_gpu_bytes"], "on one GPU")
    held = " and ".join(f"{size(peak)} {where}" for peak, where in peaks if peak)
    return held and f"At its peak the job held {held}."


def _pause(summary: RunSummaryDocument) -> str:
    seconds = summary["longest_pause_s"]
    if seconds is None:
        return ""
    return f"Longest pause {duration(seconds) if seconds >= 1 else 'under 1 s'}."


def _node_memory(summary: RunSummaryDocument) -> str:
    if (peak := summary["peak_memory"]) is None:
        return ""
    whose = "The node's memory use, by all programs," if peak["scope"] == "host" else "Memory use"
    limit = size(peak["limit_bytes"]) + ("" if peak["scope"] == "host" else f" ({peak['scope']})")
    return f"{whose} peaked at {size(peak['used_bytes'])} of {limit}."


def _count(incidents: Sequence[IncidentOutlineDocument], failed_exit_code: int | None) -> str:
    if not incidents and failed_exit_code:
        return (
            f"The command ended with exit code {failed_exit_code}, but no rank was seen to fail "
            "by itself: read its last lines."
        )
    if not incidents:
        return "No incidents."
    kinds = Counter(str(each["kind"]) for each in incidents)
    named = [kind if count == 1 else f"{kind} ({count})" for kind, count in kinds.items()]
    return f"{counted(len(incidents), 'incident')}: {listing(named, len(named))}."


def _outline(incident: IncidentOutlineDocument) -> str:
    text = incident["kind"]
    text += f" of {ranks_phrase(incident['ranks'])}" if incident["ranks"] else ""
    text += f" at {incident['place']}" if incident["place"] else ""
    text += _ENDINGS.get(incident["resolution"], "")
    text = f"{sentence(text)} Cause: {cause_phrase(incident['cause'])}. {answer_of(incident)}"
    if error := incident["save_error"]:
        return f"{text} Its report is not saved: {error}."
    return f"{text} Report: hangwatch incidents {incident['id']}"
