"""Carries out what the coordinator asks of an agent. watch.proto explains the commands."""

import logging
import time
from collections.abc import Callable, Sequence

from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_agent.tracking.node import Node
from hangwatch_agent.tracking.on_request.dump_requests import DumpRequests
from hangwatch_agent.transport.connection import CoordinatorConnection
from hangwatch_agent.transport.heartbeat_timer import HeartbeatTimer
from hangwatch_agent.transport.profile_requests import ProfileRequests
from hangwatch_proto import watch_pb2 as pb

log = logging.getLogger(__name__)


class CommandHandler:
    """Passes each part of a command to whatever it is for. Only the agent's loop may call it."""

    def __init__(
        self,
        node: Node,
        collectors: Collectors,
        connection: CoordinatorConnection,
        timer: HeartbeatTimer,
    ) -> None:
        self.acknowledged = 0
        """The last heartbeat whose exits the coordinator has dealt with."""
        self.dumps = DumpRequests(collectors)
        self.profiles = ProfileRequests(node, collectors.budget, connection)
        self.on_verdict: Callable[[Sequence[LocalJob]], None] = lambda jobs: None
        self.on_run_summary: Callable[[str], None] = lambda document: None
        self._node, self._timer = node, timer

    def obey(self, command: pb.Command) -> None:
        self.acknowledged = max(self.acknowledged, command.acknowledged)
        if command.heartbeat_interval_s:
            self._timer.set_interval(command.heartbeat_interval_s)
            self._timer.has_news |= not command.needs_no_heartbeat
        if command.notice:
            log.warning("the coordinator says: %s", command.notice)
        if command.report and self._node.settings.on_report:
            self._node.settings.on_report(command.report)
        if command.run_summary:
            self.on_run_summary(command.run_summary)
        if command.HasField("dump"):
            jobs = [job for job in self._node.jobs if job.id in command.dump.parts]
            self.dumps.begin(command.dump.id, jobs, native=command.dump.native)
        if command.HasField("profile"):
            self.profiles.obey(command.profile)
        for job in self._node.jobs:
            self._obey_for_job(job, command, time.monotonic())

    def _obey_for_job(self, job: LocalJob, command: pb.Command, now: float) -> None:
        for request in (each for each in command.records if each.part == job.id):
            for rank in (each for each in job.living if each.role.rank in request.ranks):
                if request.while_running:
                    rank.probe.ask_for_running_record(now)
                else:
                    rank.probe.ask_for_record(now)
        if (asked := command.samples).part == job.id:
            job.series.request(
                job.living, asked.ranks, asked.duration_s, now, asked.with_worker, asked.with_kernel
            )
        if command.hung_part == job.id:
            for rank in job.living:
                rank.progress.note_fault(now)
        if command.kill.part == job.id:
            job.kill_guard.request(job.living, command.kill.still_for_s, now)
        if command.verdict.part == job.id:
            self._take_verdict(job, command.verdict)

    def _take_verdict(self, job: LocalJob, verdict: pb.Verdict) -> None:
        node, job.verdict = self._node, verdict.text
        # A request to stop that comes after the verdict, as from srun, does not lift it.
        job.is_hopeless = verdict.is_hopeless and (job.is_hopeless or not job.interrupted)
        # After a late verdict, the next attempt may be running well.
        latest = [each for each in node.jobs if each.key.launcher is job.key.launcher][-1]
        if job.is_hopeless and job is latest and node.settings.stops_restarts:
            node.restarts.request(job)
            node.restarts.review(time.monotonic())
        self.on_verdict(node.jobs)
