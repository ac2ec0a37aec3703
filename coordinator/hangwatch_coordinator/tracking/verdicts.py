"""Sends every agent of a failed job the verdict, for `hangwatch run` to pass on."""

from hangwatch_coordinator.diagnosis.deaths.outcome import has_ended_well
from hangwatch_coordinator.model.documents import IncidentDocument
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.terms import WARNINGS, Resolution, Retry
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.text import verdict_lines
from hangwatch_coordinator.tracking.registry import AgentStream, LiveJob, LiveNode
from hangwatch_proto import watch_pb2 as pb


class VerdictSender:
    """Sends the summary of one job's last hang or death to its agents, once the job has failed."""

    def __init__(self, job: LiveJob) -> None:
        self._job = job
        self._fault: IncidentDocument | None = None
        self._is_hopeless = False
        """Whether a verdict said that a retry will not help, and no later one said otherwise."""
        self._sent_to: set[tuple[AgentStream, str]] = set()

    def note_incident(self, document: IncidentDocument) -> None:
        """Remember a hang or death as the verdict to send, or forget it if the job recovered."""
        if document["kind"] in WARNINGS:
            return
        self._sent_to.clear()
        if document["resolution"] != Resolution.RECOVERED:
            self._fault = document
        elif self._fault and self._fault["id"] == document["id"]:
            self._fault = None

    def send_if_failed(self) -> None:
        """Send the verdict, once all ranks of some node have ended and not all of them well.

        The job's outcome would come too late for a node that ends while the others run on.
        """
        if self._fault is None or not any(map(_has_failed, self._job.nodes)):
            return
        if self._fault["retry"] != Retry.UNKNOWN:
            self._is_hopeless = self._fault["retry"] == Retry.NO
        text = ""
        for live in self._job.nodes:
            if live.stream.is_open and (live.stream, live.key) not in self._sent_to:
                self._sent_to.add((live.stream, live.key))
                text = text or plain(verdict_lines(self._fault))
                verdict = pb.Verdict(part=live.key, text=text, is_hopeless=self._is_hopeless)
                live.stream.send(pb.Command(verdict=verdict))


def _has_failed(live: LiveNode) -> bool:
    """Return whether a node's ranks, taken as a job of their own, have ended and not well."""
    if not live.has_ended:
        return False
    return not has_ended_well(Job(live.key, "", len(live.ranks), live.ranks, [live.node]))
