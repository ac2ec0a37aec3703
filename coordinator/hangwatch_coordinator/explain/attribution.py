"""Puts into words whose fault an incident is, and whether a retry will help."""

from collections.abc import Sequence
from dataclasses import replace

from hangwatch_coordinator.diagnosis.deaths.limits import SETTLING_ATTEMPTS
from hangwatch_coordinator.explain.explanation import Explanation
from hangwatch_coordinator.explain.gpus import gpu_lines
from hangwatch_coordinator.explain.wording import agree, listing
from hangwatch_coordinator.model.attribution import Attribution, Basis
from hangwatch_coordinator.model.documents import AttributionFields, IncidentDocument
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.terms import FaultOf, Retry

_SHOWN_NODES = 2
_FAULTS: dict[str, str] = {
    FaultOf.CODE: "The fault is in the job's code.",
    FaultOf.SETUP: "The fault is in how the job is set up.",
    FaultOf.MACHINE: "The fault is in the machine, and not in the job's code.",
    FaultOf.NETWORK: "The fault is in the network, or in a service that the job uses.",
    FaultOf.SCHEDULER: "The job was ended from outside.",
}
_RETRIES: dict[str, str] = {
    Retry.NO: "A retry will not help until something is changed.",
    Retry.YES: "A retry is likely to help.",
    Retry.ELSEWHERE: "Retry on other nodes.",
}


def answer_of(incident: AttributionFields) -> str:
    """Return the sentences on whose fault an incident is, and on whether a retry will help."""
    fault, retry = _FAULTS.get(incident["fault_of"]), _RETRIES.get(incident["retry"])
    nodes = incident["suspect_nodes"]
    if not (fault or retry or nodes):
        return "It is unknown whose fault this is, and whether a retry will help."
    fault = fault or "It is unknown whose fault this is."
    retry = retry or "It is unknown whether a retry will help."
    if nodes and incident["retry"] == Retry.ELSEWHERE:
        return f"{fault} Retry without {nodes_phrase(nodes)}."
    return (
        f"{fault} The evidence points to {nodes_phrase(nodes)}. {retry}"
        if nodes
        else f"{fault} {retry}"
    )


def conclusions(incident: IncidentDocument) -> dict[str, list[str]]:
    """Return the texts that end a report, by their labels."""
    return {
        "Likely": incident["likely"],
        "Fault": [answer_of(incident).replace("The fault is in", "In", 1)],
        "Next": incident["next"],
    }


def nodes_phrase(nodes: Sequence[str]) -> str:
    return f"{agree(len(nodes), 'node', 'nodes')} {listing(nodes)}"


def fitted_to(answer: Attribution, words: Explanation, job: Job) -> Explanation:
    """Return the words for a finding, with advice that agrees with whatever has overruled it."""
    nodes = nodes_phrase(answer.suspect_nodes) if answer.suspect_nodes else "that node"
    check = f"Check `dmesg` and `nvidia-smi` on {nodes}, drain it, and restart from a checkpoint."
    last = f"The last {SETTLING_ATTEMPTS} attempts all failed"
    if answer.basis is Basis.FAILED_GPU:
        likely = f"A GPU of {nodes} has failed, and the other symptoms follow from that."
        suspects = set(answer.suspect_nodes[:_SHOWN_NODES])
        seen = [text for rank in job.ranks if rank.node in suspects for text in gpu_lines(rank)]
        observed = list(dict.fromkeys([*words.observed, *seen[:_SHOWN_NODES]]))
        return Explanation(words.summary, observed, [likely], [check])
    if answer.basis is Basis.SAME_NODE:
        likely = f"{last} on {nodes}, though not always in the same rank."
        return replace(words, likely=[likely], next=[check])
    if answer.basis is Basis.RECURRENCE:
        words = replace(words, likely=[*words.likely, f"{last} at this line, and got no further."])
        if answer.fault_of is FaultOf.NETWORK:  # Its own advice is to retry.
            words.next = ["Check that what this line connects to is up, before you start again."]
    return words
