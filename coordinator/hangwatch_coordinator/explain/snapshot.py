"""Puts into words what saved dumps cannot show."""

from hangwatch_coordinator.catalog.stall_causes import DUMP_AGAIN
from hangwatch_coordinator.diagnosis.ranks.snapshot import is_on_plain_line
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.wording import agree, ranks_phrase, sentence
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.findings import Finding, Hang, NoHangShown
from hangwatch_coordinator.model.terms import Kind


def explain_no_hang(finding: NoHangShown, job: Job) -> Explanation:
    return Explanation(
        "Nothing here shows a hang: no rank stays in a known wait. A rank that runs may be "
        "computing, or waiting for peers on its GPU.",
        next=[DUMP_AGAIN],
    )


def add_limits_of_snapshot(explanation: Explanation, finding: Finding) -> None:
    if finding.kind is Kind.DEATH:
        explanation.summary += " The dump does not record which rank ended first."
        return
    explanation.summary += " One snapshot cannot prove a hang."
    waiting = finding.waiting if isinstance(finding, Hang) else ()
    if plain := [each.rank.rank for each in waiting if is_on_plain_line(each)]:
        explanation.likely.append(
            sentence(
                f"{ranks_phrase(plain)} {agree(len(plain), 'is', 'are')} on a processor at a plain "
                "line, which is how a wait for peers looks under NCCL: its calls return at once"
            )
        )
