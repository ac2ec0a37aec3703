"""Takes the agents' heartbeats, and has each job diagnosed in turn. It does no networking.

The caller gives it the time, and it has no thread of its own. Call it from one thread only. The
only clock that it reads itself is `cpu_clock`, to limit what heartbeats and diagnosis cost.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from hangwatch_coordinator.incidents.adoption import UnownedIncidents, this_coordinator
from hangwatch_coordinator.incidents.publisher import Publisher
from hangwatch_coordinator.ingest.reader import HeartbeatReader, SharedStacks
from hangwatch_coordinator.ingest.records import SharedHistories
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.terms import Kind, Resolution, State
from hangwatch_coordinator.tracking.ended import EndedJobs
from hangwatch_coordinator.tracking.heartbeat_rate import HeartbeatRate
from hangwatch_coordinator.tracking.monitor import JobMonitor
from hangwatch_coordinator.tracking.policy import Policy
from hangwatch_coordinator.tracking.prompting import HeartbeatAndRecordPrompter
from hangwatch_coordinator.tracking.registry import AgentStream, LiveJob, Registry
from hangwatch_coordinator.tracking.runs import Runs
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb

log = logging.getLogger(__name__)

TICK_S = 0.25
"""The engine looks for jobs to review at least this often, unless it is quiet."""
_DIAGNOSIS_SHARE, _URGENT_SHARE = 0.1, 0.4
"""One job's reviews take at most the first share of a core, or the second if they are urgent.

They are urgent if a deadlock or death is about to be confirmed, or if the next would otherwise be
further off than both `_LONGEST_REST_S` and the interval of heartbeats.
"""
_LONGEST_REST_S = 3.0
_REVIEWING_S = 0.1
"""After this much processor time in one tick, the remaining jobs wait for the next."""
_RANK_REVIEW_S = 1e-5
"""A review is taken to cost this for each rank, until the job's first has been timed."""
_IDLE_REVIEW_S = 1.0
"""A job of which nothing new is heard is still reviewed this often."""
_OVER_REVIEW_S = 15.0
"""A job that has ended, with no open incident, is reviewed this often."""
_FROZEN_S = 4.0
"""A gap this long between ticks means that the coordinator itself stood still."""
_STUCK_S = 10.0
"""The health check fails if no tick has ended for this long."""
QUIET_TICK_S = 3.5
"""A quiet engine ticks this often, and whenever an agent reports."""
_FEW_AGENTS = 16
"""With no more agents than this, each heartbeat is reviewed as it arrives."""


class Engine:
    """Holds every job's monitor, and decides which of them to review at each tick."""

    def __init__(
        self,
        policy: Policy,
        publisher: Publisher,
        unowned: UnownedIncidents,
        now: float,
        cpu_clock: Callable[[], float] = time.thread_time,
        runs: Runs | None = None,
    ) -> None:
        self.monitors: dict[LiveJob, JobMonitor] = {}
        self.streams: set[AgentStream] = set()
        self.publisher = publisher
        self.ended, self.runs = EndedJobs(), runs or Runs()
        self.on_news: Callable[[], None] = lambda: None
        """Called when an agent reports or leaves."""
        self._policy, self._unowned, self._cpu_clock = policy, unowned, cpu_clock
        self._registry, self._stacks = Registry(), SharedStacks()
        self._histories = SharedHistories()
        self._owner = this_coordinator()
        self._unacknowledged: dict[AgentStream, tuple[int, float]] = {}
        self._heard: set[LiveJob] = set()
        self._review_s: dict[LiveJob, float] = {}
        self._prompters: dict[LiveJob, HeartbeatAndRecordPrompter] = {}
        self._started_at = self._ticked_at = self._made_room_at = now
        self._no_reviews_until = NEVER
        self._last_error = ""
        self._rate = HeartbeatRate()

    @property
    def interval_s(self) -> float:
        """The time between two heartbeats that each agent is asked to keep."""
        return self._rate.interval_s(len(self.streams))

    @property
    def is_quiet(self) -> bool:
        """Whether there is at most one agent, with only healthy jobs, so that ticks can be rare."""
        diagnoses = (monitor.diagnosis for monitor in self.monitors.values())
        return (
            len(self.streams) <= 1
            and not (self._heard or self._unacknowledged)
            and all(d and d.state is State.RUNNING and not d.fault for d in diagnoses)
        )

    @property
    def ticks_on_news(self) -> bool:
        """Whether a heartbeat should start a tick at once, which makes reports come sooner."""
        return len(self.streams) <= _FEW_AGENTS

    def is_ticking(self, now: float) -> bool:
        """Whether a tick has lately run to its end."""
        return now - self._ticked_at < _STUCK_S

    def connect(self, send: Callable[[pb.Command], None]) -> AgentStream:
        """Return the stream of an agent that has just connected. `send` gives it a command."""
        stream = AgentStream(
            HeartbeatReader(self._stacks, self._histories), send, interval_s=self.interval_s
        )
        self.streams.add(stream)
        send(pb.Command(heartbeat_interval_s=stream.interval_s))
        return stream

    def disconnect(self, stream: AgentStream) -> None:
        """Note that an agent has gone, and have its jobs reviewed soon."""
        stream.is_open = False
        self.streams.discard(stream)
        self._unacknowledged.pop(stream, None)
        for job in {live.job for live in stream.nodes.values()} & self.monitors.keys():
            self._heard.add(job)
            self._hurry(self.monitors[job])
        self.on_news()

    def receive(self, stream: AgentStream, heartbeat: pb.Heartbeat, now: float) -> None:
        """Take a heartbeat into its jobs' evidence, or raise HeartbeatRefused."""
        if len(self.monitors) > limits.JOBS - limits.PARTS_PER_AGENT:
            self._make_room(now)
        started = self._cpu_clock()
        self._registry.take(stream, heartbeat, now)
        self._rate.measure(self._cpu_clock() - started)
        stream.allows_native, stream.allows_kill = heartbeat.allows_native, heartbeat.allows_kill
        stream.answered_dump = max(stream.answered_dump, heartbeat.answers_dump)
        is_answer = False
        for live in stream.nodes.values():
            monitor = self.monitors.get(live.job)
            if monitor is None:
                monitor = JobMonitor(live.job, self._policy, self.publisher, self._owner)
                self.monitors[live.job], monitor.due_at = monitor, now
                self._review_s[live.job] = _RANK_REVIEW_S * live.job.identity[1]
                self._prompters[live.job] = HeartbeatAndRecordPrompter(live.job)
                with self.contained(monitor):
                    self._adopt(monitor, now)  # At once, so that no query sees it under a new id.
            step_key = monitor.diagnosis.step_key if monitor.diagnosis else None
            live.history.add(live.node, live.ranks, step_key, monitor.pace)
            live.node.history = live.history.of(live.node)
            self._heard.add(live.job)
            is_answer |= self._awaits_answers(live.job, now)
            self._prompters[live.job].hear(live)
            if any(rank.exit or rank.failure or rank.child_exits for rank in live.ranks):
                self._hurry(monitor)
            if live.has_ended:
                self._unacknowledged.setdefault(stream, (heartbeat.sequence, now))
        self.on_news()
        # Sending new intervals would delay the answers of the rest.
        if stream.interval_s != self.interval_s and not is_answer:
            stream.interval_s = self.interval_s
            stream.send(pb.Command(heartbeat_interval_s=stream.interval_s, needs_no_heartbeat=True))

    def tick(self, now: float) -> None:
        """Do one round of work: ask agents for what is missing, and review the due jobs."""
        # After we ourselves were frozen, every agent looks silent until it has been heard again.
        if now - self._ticked_at > _FROZEN_S + self.interval_s:
            self._no_reviews_until = now + 2 + self.interval_s
        started = self._cpu_clock()
        if now >= self._no_reviews_until:
            if self.interval_s > 1:
                self._prompt(now)
            self._review_due(now)
            self._acknowledge()
        for document in self._unowned.give_up(now - self._started_at, self.runs.last_seen):
            self.publisher.publish("closed", document)
        self._ticked_at = now + self._cpu_clock() - started

    def stop(self, now: float, *, jobs_are_over: bool) -> None:
        """Save every run. Incidents stay open for the next coordinator, unless jobs are over."""
        for monitor in self.monitors.values():
            with self.contained(monitor):
                if jobs_are_over:
                    monitor.incidents.close_all(Resolution.ENDED)
                    self.runs.forget(monitor, now)
                else:
                    self.runs.hand_over(monitor, now)

    def _hurry(self, monitor: JobMonitor) -> None:
        """Bring a job's next review forward, because a rank or an agent is gone."""
        if self.interval_s > _LONGEST_REST_S and monitor.diagnosis:
            rest_s = _rest_s(self._review_s[monitor.job], _LONGEST_REST_S)
            monitor.due_at = min(monitor.due_at, monitor.diagnosis.now + rest_s)

    def _adopt(self, monitor: JobMonitor, now: float) -> None:
        self.runs.adopt(monitor)
        if self._unowned:
            for report in self._unowned.claim(set(monitor.job.uids.values())):
                if report.is_presumed_over:
                    report = report.reopened()
                    self.publisher.publish("opened", report.document)
                monitor.job.id = report.job_id
                monitor.incidents.adopt(report, now)

    @contextlib.contextmanager
    def contained(self, monitor: JobMonitor) -> Iterator[None]:
        """Log an error in the work on one job and go on, so that other jobs are still watched."""
        try:
            yield
        except Exception as error:
            if repr(error) != self._last_error:
                self._last_error = repr(error)
                log.exception("could not diagnose job %s; carrying on", monitor.job.id)

    def _prompt(self, now: float) -> None:
        for job, prompter in self._prompters.items():
            monitor = self.monitors[job]
            if monitor.diagnosis and (job in self._heard or prompter.holds_reviews(now)):
                with self.contained(monitor):
                    if prompter.tick(monitor.diagnosis, self.interval_s, now):
                        monitor.due_at = now

    def _review_due(self, now: float) -> None:
        """Review the jobs that are due, for as long as one tick allows.

        Those that have waited longest for their cost go first, so large jobs delay no small one.
        """
        due = [monitor for monitor in self.monitors.values() if self._is_due(monitor, now)]
        due.sort(key=lambda monitor: self._review_s[monitor.job] / (now - monitor.due_at + TICK_S))
        deadline = self._cpu_clock() + _REVIEWING_S
        for monitor in due:
            self._review(monitor, now)
            if self._cpu_clock() > deadline:
                return

    def _awaits_answers(self, job: LiveJob, now: float) -> bool:
        return self.interval_s > 1 and self._prompters[job].holds_reviews(now)

    def _is_due(self, monitor: JobMonitor, now: float) -> bool:
        last = monitor.diagnosis
        if self._awaits_answers(monitor.job, now):
            return False
        if now < monitor.due_at or last is None or monitor.job in self._heard:
            return now >= monitor.due_at
        is_over = last.is_over and not monitor.incidents.open and monitor.is_settled(NEVER)
        return now - last.now >= (_OVER_REVIEW_S if is_over else _IDLE_REVIEW_S)

    def _review(self, monitor: JobMonitor, now: float) -> None:
        self._heard.discard(monitor.job)
        if monitor.has_expired(now):
            self._forget(monitor, now)
            return
        started = self._cpu_clock()
        with self.contained(monitor):
            self._adopt(monitor, now)
            monitor.review(now)
            self.runs.follow(monitor, now)
        self._review_s[monitor.job] = took_s = self._cpu_clock() - started
        if self.interval_s > 1 and monitor.diagnosis and monitor.diagnosis.wanted_records:
            self._prompters[monitor.job].expect_records(monitor.diagnosis.wanted_records)
        finding = monitor.diagnosis.fault if monitor.diagnosis else None
        is_urgent = finding is not None and finding.kind is not Kind.STALL and not finding.is_due
        # Where agents report rarely, the prompter says when a review would decide something.
        longest_s = 0 if is_urgent else max(_LONGEST_REST_S, self.interval_s)
        monitor.due_at = now + _rest_s(took_s, longest_s)

    def _make_room(self, now: float) -> None:
        """Forget the oldest jobs that no agent lists any more, to make room for new ones."""
        if now - self._made_room_at < TICK_S:
            return
        self._made_room_at = now
        listed = {live.job for stream in self.streams for live in stream.nodes.values()}
        for monitor in [c for job, c in self.monitors.items() if job not in listed][
            : limits.JOBS // 4
        ]:
            self._forget(monitor, now)

    def _forget(self, monitor: JobMonitor, now: float) -> None:
        monitor.incidents.close_all(Resolution.ENDED)
        with self.contained(monitor):
            self.runs.forget(monitor, now)
            self.ended.add(monitor)
        self._registry.forget(monitor.job)
        self._heard.discard(monitor.job)
        del self.monitors[monitor.job], self._review_s[monitor.job], self._prompters[monitor.job]

    def _acknowledge(self) -> None:
        """Tell agents that their ranks' exits have been judged and published, so they may leave."""
        for stream, (sequence, heard_at) in list(self._unacknowledged.items()):
            ended = [
                self.monitors.get(live.job) for live in stream.nodes.values() if live.has_ended
            ]
            if self.publisher.is_idle and all(c is None or c.is_settled(heard_at) for c in ended):
                del self._unacknowledged[stream]
                for monitor in filter(None, ended):
                    monitor.totals.tell_ended_nodes(stream)  # Now it is known what was saved.
                stream.send(pb.Command(acknowledged=sequence))


def _rest_s(review_s: float, longest_s: float) -> float:
    """Return the time from one review of a job to the next, given what a review costs."""
    return max(min(longest_s, review_s / _DIAGNOSIS_SHARE), review_s / _URGENT_SHARE)
