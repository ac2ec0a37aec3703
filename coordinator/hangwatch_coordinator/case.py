"""All that the coordinator does about one job: diagnose it, report it, ask its agents for more."""

import logging

from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.diagnosis.finding import Finding
from hangwatch_coordinator.evidence import NEVER
from hangwatch_coordinator.evidence_file import Replay
from hangwatch_coordinator.incidents import JobIncidents, Look
from hangwatch_coordinator.jobs import LiveJob, LivePart, is_overdue
from hangwatch_coordinator.patience import Patience
from hangwatch_coordinator.publisher import Change, Publisher
from hangwatch_coordinator.report.lines import Document, plain
from hangwatch_coordinator.report.text import incident_lines
from hangwatch_coordinator.settings import Policy
from hangwatch_proto import watch_pb2 as pb

log = logging.getLogger(__name__)

_ENDED_SHOWN_S = 300.0
_SILENT_KEPT_S = 900.0
_REFRESH_S = 5.0
_KILL_AGAIN_S = 5.0
_HINT_AFTER_S = 10.0


class Case:
    def __init__(self, job: LiveJob, policy: Policy, publisher: Publisher, owner: Document) -> None:
        self.job = job
        self.incidents = JobIncidents(self._publish, owner)
        self.look: Look | None = None
        self.due_at = NEVER
        self._policy, self._publisher = policy, publisher
        self._patience = Patience(policy.thresholds)
        self._refreshed_at = self._kill_sent_at = NEVER
        self._has_hinted = False

    def diagnose(self, now: float) -> Look:
        for live in self.job.parts:
            lost = not live.stream.is_open or is_overdue(live, now)
            if lost and not live.part.silent and not live.has_ended:
                live.fall_silent()
        job, thresholds = self.job.evidence(self.incidents.deaths_after), self._patience.thresholds
        self.look = Look(job, diagnose(job, thresholds, now), thresholds, now)
        return self.look

    def review(self, now: float) -> None:
        look = self.diagnose(now)
        finding = look.diagnosis.finding
        self.incidents.follow(look)
        self._patience.learn(look.diagnosis, now)
        if look.diagnosis.state == "waiting" and finding and now - finding.since > 3:
            self.refresh_stacks(now, every_s=max(_REFRESH_S, (now - finding.since) / 10))
        if finding and self._may_kill(look, finding):
            self._kill(now)
        if self._policy.partial_job_hint and not self._has_hinted:
            self._hint_if_partial(look)

    def is_settled(self, since: float) -> bool:
        """Whether what was heard by then has been judged."""
        if self.look is None or self.look.now < since:
            return False
        finding = self.look.diagnosis.finding
        return finding is None or finding.kind != "death" or finding.is_due

    def has_expired(self, now: float) -> bool:
        parts = self.job.parts
        if not parts:
            return True
        if self.look is None or self.look.diagnosis.state not in ("finished", "failed", "unknown"):
            return False
        kept_s = _ENDED_SHOWN_S if all(live.has_ended for live in parts) else _SILENT_KEPT_S
        return now - max(live.part.heard_at for live in parts) > kept_s

    def reachable_parts(self) -> list[LivePart]:
        return [p for p in self.job.parts if not p.part.silent and not p.has_ended]

    def refresh_stacks(self, now: float, *, every_s: float = _REFRESH_S) -> None:
        """Agents rarely sample a rank that works, but its place matters once others wait."""
        if now - self._refreshed_at >= every_s:
            self._refreshed_at = now
            for live in self.reachable_parts():
                live.stream.send(pb.Command(dump=pb.DumpRequest(parts=[live.key])))

    def _publish(self, change: Change, document: Document, replay: Replay | None) -> None:
        self._publisher.publish(change, document, replay)
        connected = [live for live in self.job.parts if live.stream.is_open]
        if change in ("opened", "revised") and connected:
            text = plain(incident_lines(document)) + f"Report: hangwatch incidents {document['id']}"
            min(connected, key=lambda live: live.part.ranks).stream.send(pb.Command(report=text))

    def _may_kill(self, look: Look, finding: Finding) -> bool:
        policy, incident = self._policy, self.incidents.open.get("hang")
        if policy.kill_on is None or incident is None or not finding.is_due:
            return False
        if finding.kind not in ("deadlock", policy.kill_on):
            return False
        # A rank that works, or that we cannot see into, may be writing the checkpoint.
        assessments = look.diagnosis.assessments
        in_doubt = len(assessments) < look.job.world_size or any(
            a.activity == "working" or (a.activity == "unknown" and not a.rank.silent)
            for a in assessments
        )
        waited = look.now - incident.opened_at >= policy.kill_after_s
        return waited and not in_doubt and self._publisher.is_saved(incident.document["id"])

    def _kill(self, now: float) -> None:
        if now - self._kill_sent_at < _KILL_AGAIN_S:
            return
        parts = self.reachable_parts()
        if self._kill_sent_at == NEVER and not all(live.stream.allows_kill for live in parts):
            log.warning("job %s is due to be ended, but some agents lack --allow-kill", self.job.id)
        self._kill_sent_at = now
        for live in parts:
            request = pb.KillRequest(part=live.key, still_for_s=self._policy.kill_after_s)
            live.stream.send(pb.Command(kill=request))

    def _hint_if_partial(self, look: Look) -> None:
        job, parts = look.job, self.reachable_parts()
        if parts and len(job.ranks) < job.world_size and look.now - job.known_since > _HINT_AFTER_S:
            self._has_hinted = True
            notice = f"only {len(job.ranks)} of {job.world_size} ranks are on this node. "
            parts[0].stream.send(pb.Command(notice=notice + self._policy.partial_job_hint))
