"""All that the coordinator does about one job: diagnose it, report it, ask its agents for more."""

from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.incidents.evidence_file import SavedEvidence
from hangwatch_coordinator.incidents.life_cycle import JobIncidents
from hangwatch_coordinator.incidents.publisher import Change, Publisher
from hangwatch_coordinator.incidents.state import Family, Owner
from hangwatch_coordinator.model.documents import IncidentDocument
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.terms import Kind, State
from hangwatch_coordinator.model.timing import Pace
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.text import news_lines
from hangwatch_coordinator.tracking.desync import DesyncWatch
from hangwatch_coordinator.tracking.kill import objection_to_kill
from hangwatch_coordinator.tracking.policy import Policy
from hangwatch_coordinator.tracking.registry import LiveJob, LiveNode, is_overdue
from hangwatch_coordinator.tracking.run_totals import RunTotals
from hangwatch_coordinator.tracking.stack_requests import StackRequester
from hangwatch_coordinator.tracking.thresholds import LearnedThresholds
from hangwatch_coordinator.tracking.verdicts import VerdictSender
from hangwatch_proto import timing_pb2
from hangwatch_proto import watch_pb2 as pb

_ENDED_SHOWN_S = 300.0
"""A job whose ranks have all ended is still shown for this long."""
_SILENT_KEPT_S = 900.0
"""A job whose agents have all fallen silent is kept for this long, in case they return."""
_RECORDS_AGAIN_S = 1.0
"""A request for records is repeated this often while they are wanted."""
_KILL_AGAIN_S = 5.0
"""A request to end a job is repeated this often."""
_HINT_AFTER_S = 10.0
"""After this long, a job's missing ranks are taken to be on nodes that have no agent."""


class JobMonitor:
    """Reviews one live job again and again, and acts on each diagnosis."""

    def __init__(self, job: LiveJob, policy: Policy, publisher: Publisher, owner: Owner) -> None:
        self.job = job
        self.incidents = JobIncidents(self._publish, owner)
        self.totals = RunTotals(job, publisher.save_error)
        self.stacks = StackRequester(self.reachable_nodes)
        self.diagnosis: Diagnosis | None = None
        self.due_at = NEVER
        self._policy, self._publisher = policy, publisher
        self._thresholds = LearnedThresholds(policy.thresholds)
        self._verdicts = VerdictSender(job)
        self._desync = DesyncWatch()
        self._records_asked_at = NEVER
        self._kill_sent_at = self._suspended_at = self._objected_at = NEVER
        self._said: set[str] = set()
        self._has_hinted = False

    @property
    def pace(self) -> Pace:
        return self.job.pace.figures

    def diagnose(self, now: float) -> Diagnosis:
        """Return a new diagnosis of the job, without acting on it."""
        for live in self.job.nodes:
            lost = not live.stream.is_open or is_overdue(live, now)
            if lost and not live.node.silent and not live.has_ended:
                live.fall_silent()
        job = self.job.evidence(self.incidents.deaths_after, self._suspended_at)
        job.launch = self.job.launch.id
        job.earlier_failures = self.job.launch.failures_before(self.job.id)
        job.has_open_hang = Family.HANG in self.incidents.open or self.incidents.has_ended_hung
        job.suspicion = self._desync.proven
        self.diagnosis = diagnose(job, self._thresholds.current, now)
        if self.diagnosis.state is State.SUSPENDED:
            self._suspended_at = now
        return self.diagnosis

    def review(self, now: float) -> None:
        """Diagnose the job, update its incidents and figures, and ask for missing evidence."""
        diagnosis = self.diagnose(now)
        self.incidents.follow(diagnosis)
        self._verdicts.send_if_failed()
        self._thresholds.learn(diagnosis)
        self._follow_pace(diagnosis)
        self.totals.follow(diagnosis)
        self.stacks.follow(diagnosis)
        if diagnosis.wanted_records and now - self._records_asked_at >= _RECORDS_AGAIN_S:
            self._records_asked_at = now
            self._ask_for_records(set(diagnosis.wanted_records))
        if suspects := self._desync.follow(diagnosis):
            self._ask_for_records(set(suspects), while_running=True)
        if self._policy.kill_on and self._is_due_to_be_killed(diagnosis):
            self._kill(now)
        if self._policy.partial_job_hint and not self._has_hinted:
            self._hint_if_partial(diagnosis)
        if self.job.pace.timing.comparisons and not diagnosis.job.timing.comparisons:
            self.review(now)  # Samples have just shown a slow rank, which need not wait a tick.

    def is_settled(self, since: float) -> bool:
        """Return whether all that was heard by that moment has been judged."""
        if self.diagnosis is None or self.diagnosis.now < since:
            return False
        fault = self.diagnosis.fault
        return fault is None or fault.kind is not Kind.DEATH or fault.is_due

    def has_expired(self, now: float) -> bool:
        nodes, state = self.job.nodes, self.diagnosis and self.diagnosis.state
        if not nodes:
            return True
        if state not in (State.FINISHED, State.FAILED, State.UNKNOWN):
            return False
        kept_s = _ENDED_SHOWN_S if all(live.has_ended for live in nodes) else _SILENT_KEPT_S
        return now - max(live.node.heard_at for live in nodes) > kept_s

    def reachable_nodes(self) -> list[LiveNode]:
        return [live for live in self.job.nodes if not live.node.silent and not live.has_ended]

    def _follow_pace(self, diagnosis: Diagnosis) -> None:
        if wanted := self.job.pace.follow(diagnosis, self.job.nodes[0].stream.interval_s):
            self.stacks.ask_for_sampled(set(wanted.ranks), diagnosis.now)
            for live in self.reachable_nodes():
                if ranks := sorted(set(wanted.ranks).intersection(live.node.ranks)):
                    request = timing_pb2.SampleRequest(
                        part=live.key,
                        ranks=ranks,
                        duration_s=wanted.duration_s,
                        with_worker=wanted.with_worker,
                        with_kernel=wanted.with_kernel,
                    )
                    live.stream.send(pb.Command(samples=request))

    def _ask_for_records(self, wanted: set[int], *, while_running: bool = False) -> None:
        for live in self.reachable_nodes():
            if ranks := sorted(wanted.intersection(live.node.ranks)):
                request = pb.RecordRequest(part=live.key, ranks=ranks, while_running=while_running)
                live.stream.send(pb.Command(records=[request]))

    def _publish(
        self, change: Change, document: IncidentDocument, evidence: SavedEvidence | None
    ) -> None:
        self._publisher.publish(change, document, evidence)
        self.totals.note_incident(document)
        self._verdicts.note_incident(document)
        self.job.launch.note_failure(self.job.id, self.incidents.failure)
        connected = [live for live in self.job.nodes if live.stream.is_open]
        if change in ("opened", "revised") and Family.of(Kind(document["kind"])) is Family.HANG:
            for live in connected:
                live.stream.send(pb.Command(hung_part=live.key))
        if change in ("opened", "revised") and connected:
            text = plain(news_lines(document))
            text += "" if document["repeat_of"] else f"Report: hangwatch incidents {document['id']}"
            min(connected, key=lambda live: live.node.ranks).stream.send(pb.Command(report=text))

    def _is_due_to_be_killed(self, diagnosis: Diagnosis) -> bool:
        """Return whether --kill-after has passed since the report and the last objection."""
        incident, fault, now = self.incidents.open.get(Family.HANG), diagnosis.fault, diagnosis.now
        if incident is None:
            return False
        if objection := objection_to_kill(diagnosis):
            self._objected_at = now
        if not (fault and fault.is_due and fault.kind in (Kind.DEADLOCK, self._policy.kill_on)):
            return False
        if objection and now - incident.opened_at >= self._policy.kill_after_s:
            self._say_once(f"job {self.job.id} is not ended by --kill-on: {objection.value}")
        waited_s = now - max(incident.opened_at, self._objected_at)
        has_waited = not objection and waited_s >= self._policy.kill_after_s
        return has_waited and self._publisher.is_reported(incident.id)

    def _kill(self, now: float) -> None:
        if now - self._kill_sent_at < _KILL_AGAIN_S:
            return
        self._kill_sent_at, nodes = now, self.reachable_nodes()
        if not all(live.stream.allows_kill for live in nodes):
            self._say_once(
                f"job {self.job.id} is due to be ended, but some agents lack --allow-kill"
            )
        for live in nodes:
            request = pb.KillRequest(part=live.key, still_for_s=self._policy.kill_after_s)
            live.stream.send(pb.Command(kill=request))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._publisher.warn(text)

    def _hint_if_partial(self, diagnosis: Diagnosis) -> None:
        job, nodes = diagnosis.job, self.reachable_nodes()
        has_waited = diagnosis.now - job.known_since > _HINT_AFTER_S
        if nodes and len(job.ranks) < job.world_size and has_waited:
            self._has_hinted = True
            notice = f"only {len(job.ranks)} of {job.world_size} ranks are on this node. "
            nodes[0].stream.send(pb.Command(notice=notice + self._policy.partial_job_hint))
