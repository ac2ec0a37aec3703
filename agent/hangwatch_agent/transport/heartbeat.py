"""Turns the state of a node into a heartbeat."""

import time
from typing import NamedTuple

from hangwatch_agent.base.errors import ErrorBoundary
from hangwatch_agent.gpu.assignment import AssignedGpu
from hangwatch_agent.probe.facts import Marks
from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_agent.tracking.jobs.network import JobNetwork
from hangwatch_agent.tracking.node import Node
from hangwatch_agent.tracking.processes.memory import MemoryTracker
from hangwatch_agent.tracking.processes.process import ProcessTracker
from hangwatch_agent.tracking.ranks.failure import Failure
from hangwatch_agent.tracking.ranks.rank import ExitRecord, RankTracker
from hangwatch_agent.transport.record_table import RecordTable
from hangwatch_agent.transport.stack_table import StackTable
from hangwatch_agent.transport.timing import add_timing
from hangwatch_proto import pacing
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.formats.values import clean


class _EncodedProcesses(NamedTuple):
    """The processes of one rank as they were last written, and their revisions then."""

    revisions: tuple[int, ...]
    message: pb.Rank


class HeartbeatBuilder:
    """Builds the heartbeats of one stream, and writes again only the processes that changed."""

    def __init__(self) -> None:
        self._stacks, self._errors = StackTable(), ErrorBoundary()
        self._processes: dict[RankTracker, _EncodedProcesses] = {}
        self._jobs: dict[LocalJob, pb.JobPart] = {}
        self._records = RecordTable(self._stacks)

    @property
    def has_backlog(self) -> bool:
        """Whether records are left that did not fit into the last heartbeat."""
        return self._records.has_backlog

    def build(self, node: Node, sequence: int) -> pb.Heartbeat:
        """Return a heartbeat with the node's whole state, and the stacks that are not yet sent."""
        node.discount_own_suspension()
        settings, heartbeat = node.settings, self._stacks.begin()
        if heartbeat.forget_stacks:
            self._processes, self._jobs = {}, {}
        ranks = {rank for job in node.jobs for rank in job.ranks.values()}
        self._processes = {rank: kept for rank, kept in self._processes.items() if rank in ranks}
        self._jobs = {job: message for job, message in self._jobs.items() if job in node.jobs}
        for job in node.jobs:
            # A job that is left out counts as withdrawn, so after an error its last state is sent.
            with self._errors.around(f"describing {job.name}"):
                message = pb.JobPart(fabric_at=node.fabric_at(job))
                _JobWriter(job, self._stacks, self._processes).write(message)
                self._jobs[job] = message
            if job in self._jobs:
                heartbeat.parts.add().CopyFrom(self._jobs[job])
        for job in node.jobs:
            add_timing(heartbeat, job, self._stacks)
        self._add_records(node, heartbeat)
        heartbeat.node, heartbeat.sequence = settings.node, sequence
        heartbeat.allows_native, heartbeat.allows_kill = settings.allow_native, settings.allow_kill
        heartbeat.clock = time.monotonic()
        if not self.has_backlog:
            node.mark_sent(sequence)
        return heartbeat

    def _add_records(self, node: Node, heartbeat: pb.Heartbeat) -> None:
        """Add the ranks' records. They come last, so that threads' stacks get their room first."""
        self._records.begin(heartbeat)
        jobs = (job for job in node.jobs if job in self._jobs)
        for job, part in zip(jobs, heartbeat.parts, strict=True):
            with self._errors.around(f"describing the records of {job.name}"):
                for message in part.ranks:
                    rank = job.ranks.get(message.rank)
                    if rank and (record := rank.probe.record):
                        message.record = self._records.id_of(record, job.masker)
                    if rank and (record := rank.probe.running_record):
                        message.running_record = self._records.id_of(record, job.masker)


class _JobWriter:
    """Writes one job into a message, masking its names and numbering its stacks."""

    def __init__(
        self, job: LocalJob, stacks: StackTable, encoded: dict[RankTracker, _EncodedProcesses]
    ) -> None:
        self._job, self._stacks, self._encoded = job, stacks, encoded
        self._masker = job.masker

    def write(self, message: pb.JobPart) -> None:
        job = self._job
        message.key, message.name, message.identity = job.id, job.name, job.key.identity
        message.attempt, message.world_size = job.key.attempt, job.key.world_size
        message.master_names.extend(job.master_names)
        message.killed, message.may_be_partial = job.kill_guard.has_killed, job.may_be_partial
        message.launcher.id = job.launcher_id
        message.launcher.interrupted = job.interrupted
        message.launcher.interrupted_at = job.told_to_stop_at
        message.launcher.hangup_at = job.hangup_at
        message.launcher.stack = self._stacks.id_of(job.launcher_stack)
        if job.launcher_exit_code is not None:
            message.launcher.exit_code = job.launcher_exit_code
        _write_memory(message.memory, job.memory)
        if job.network.addresses or job.network.down_ports:
            _write_network(message.network, job.network)
        for rank in job.ranks.values():
            self._rank(message.ranks.add(), rank)

    def _rank(self, message: pb.Rank, rank: RankTracker) -> None:
        process = rank.process
        revisions = tuple(each.revision for each in rank.processes)
        if rank not in self._encoded or self._encoded[rank].revisions != revisions:
            self._encoded[rank] = _EncodedProcesses(revisions, self._processes(rank))
        message.CopyFrom(self._encoded[rank].message)
        message.rank, message.uid = rank.role.rank, rank.uid
        message.observed_at, message.started_at = rank.observed_at, process.started_at
        message.collective_at = rank.collective_at
        for gpu in rank.gpus.describe():
            write_gpu(message.gpus.add(), gpu)
        message.gpu_error = rank.gpus.error
        message.healthy_samples = rank.baseline.samples
        message.visits = rank.baseline.visits(process.main.stack)
        message.native_stack = self._stacks.id_of(rank.native_stack)
        if rank.death:
            self._exit(message.exit, rank.death)
        for death in rank.child_deaths:
            self._exit(message.child_exits.add(), death)
        self._probe_facts(message, rank)

    def _processes(self, rank: RankTracker) -> pb.Rank:
        message, in_detail = pb.Rank(), rank.needs_detail
        self._process(message.process, rank.process, all_threads=in_detail)
        children = rank.children.living()
        message.workers, message.workers_bytes = len(children), sum(c.own_bytes for c in children)
        if not in_detail:
            children = sorted(children, key=lambda child: -child.own_bytes)[:1]
            children = [child for child in children if child.main.stack]
        for child in children:
            self._process(message.children.add(), child, all_threads=in_detail)
        return message

    def _probe_facts(self, message: pb.Rank, rank: RankTracker) -> None:
        probe = rank.probe
        message.has_probe, message.record_error = probe.link.is_connected, probe.record_error
        message.calls_error = probe.link.facts.calls_error
        if counts := rank.progress.counts:
            sent = message.call_counts
            sent.issued, sent.finished = counts.issued, counts.finished
            sent.read_at, sent.changed_at = counts.read_at, counts.changed_at
            sent.usual_pause_s, sent.timeout_s = rank.progress.usual_pause_s, counts.timeout_s
            sent.trains_unwrapped = probe.link.facts.trains_unwrapped
            if self._job.key.world_size <= pacing.PROMPTED_WORLD_SIZE:
                self._marks(message.marks, probe.link.facts.marks)
        if failure := rank.failure():
            self._failure(message.failure, failure)

    def _marks(self, message: pb.Marks, marks: Marks) -> None:
        if marks.taken:
            keys, issued, moments = zip(*marks.taken, strict=True)
            message.at, message.total = moments[-1], marks.total
            message.keys.extend(keys)
            message.issued.extend(issued)
            ages_ms = [max(0, round(1000 * (moments[-1] - at))) for at in moments]
            message.ages_ms.extend([min(age_ms, (1 << 32) - 1) for age_ms in ages_ms])
            message.steps.update({clean(self._masker.name(n)): value for n, value in marks.steps})

    def _failure(self, message: pb.Failure, failure: Failure) -> None:
        message.text, message.at, message.uncaught = failure.text, failure.at, failure.uncaught
        message.stack = self._stacks.id_of(failure.stack)
        message.raised_in, message.error_number = failure.raised_in, failure.error_number
        message.is_passed_on = failure.raised_by is not None
        message.raised_by.extend(failure.raised_by or ())
        if failure.cause:
            self._failure(message.cause, failure.cause)

    def _process(self, message: pb.Process, process: ProcessTracker, *, all_threads: bool) -> None:
        stat = process.stat
        message.pid, message.parent_pid = process.pid, stat.parent_pid
        message.name, message.started_at = self._masker.name(stat.name), process.started_at
        message.rss_bytes, message.own_bytes = process.rss_bytes, process.own_bytes
        message.busy_at, message.native_busy_at = process.busy_at, process.native_busy_at
        message.io_at, message.traffic_at = process.io_at, process.traffic_at
        message.stack_error = process.stack_error
        for counter in process.counters.worth_sending():
            message.counters.add(
                function=counter.function,
                name=counter.name,
                value=counter.value,
                changed_at=counter.changed_at,
                read_at=counter.read_at,
                rose=counter.rose,
                loop_variable=counter.loop_variable,
            )
        for thread in process.python_threads if all_threads else [process.main]:
            view = thread.view
            message.threads.add(
                id=thread.id,
                name=thread.name,
                stack=self._stacks.id_of(thread.stack),
                state=process.state if process.is_stopped or thread is process.main else view.state,
                wait_channel=view.wait_channel,
                system_call=view.system_call,
                target=view.target and clean(self._masker.name(view.target)),
                ran_at=thread.ran_at,
                slept_at=thread.slept_at,
                busy_at=thread.busy_at,
                io_at=thread.io_at,
                confirmed_at=thread.confirmed_at,
                frozen_since=thread.frozen_since,
                place_since=thread.place_since,
                awaits=thread.awaits,
                peer=thread.peer,
            )

    def _exit(self, message: pb.Exit, death: ExitRecord) -> None:
        process, ending, oom, exact_stack = death
        message.pid, message.at, message.alone = process.pid, ending.at, ending.alone
        message.name, message.own_bytes = self._masker.name(process.stat.name), process.own_bytes
        if ending.code is not None:
            message.code = ending.code
        message.oom, message.oom_proof = getattr(pb.Exit, oom.verdict.name), oom.proof
        if exact_stack:
            message.stack, message.stack_at = self._stacks.id_of(exact_stack), ending.at
            message.stack_is_exact = True
            return
        stack, at = process.last_in_program
        message.stack = self._stacks.id_of(stack)
        message.stack_at = process.main.confirmed_at if stack == process.main.stack else at


def _write_memory(message: pb.Memory, memory: MemoryTracker) -> None:
    if memory.reading:
        usage, message.shm_size_bytes, message.shm_used_bytes = memory.reading
        message.scope, message.kills_group = clean(usage.scope), memory.kills_agent
        message.limit_bytes, message.used_bytes = usage.limit_bytes, usage.used_bytes
        for holder in memory.holders:
            message.others.add(pid=holder.pid, name=holder.name, bytes=holder.anonymous_bytes)


def _write_network(message: pb.NetworkView, network: JobNetwork) -> None:
    message.addresses.extend(network.addresses)
    message.down_ports.extend(map(clean, network.down_ports))
    message.routes.extend(pb.Route(**route._asdict()) for route in network.routes)


def write_gpu(message: pb.Gpu, gpu: AssignedGpu) -> None:
    reading = gpu.reading
    message.uuid, message.index, message.error = reading.uuid, reading.index, gpu.error
    message.picture = getattr(pb.Gpu, gpu.activity.name)
    message.picture_since, message.active_at = gpu.activity_since, gpu.active_at
    if reading.utilization:
        message.utilization_percent, message.memory_utilization_percent = reading.utilization
    if reading.power_watts is not None:
        message.power_watts = reading.power_watts
    if reading.power_limit_watts is not None:
        message.power_limit_watts = reading.power_limit_watts
    if reading.memory:
        message.memory_used_bytes, message.memory_total_bytes = reading.memory
    message.own_bytes = gpu.own_bytes
    for code, at in gpu.xids:
        message.xids.add(code=code, at=at)
