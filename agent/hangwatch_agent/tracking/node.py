"""All jobs on this node, and one round of observing them."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from functools import partial

from hangwatch_agent.base.suspension import SuspensionTimer
from hangwatch_agent.discovery.finder import RankFinder
from hangwatch_agent.discovery.model import ProcessEntry, RankRole, RankSource
from hangwatch_agent.linux import sockets
from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.job import JobKey, LocalJob
from hangwatch_agent.tracking.jobs.restart_stopper import RestartStopper
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.schedule import SCHEDULE, Priority, State
from hangwatch_proto import limits

log = logging.getLogger(__name__)

_SOCKETS_S = 0.05
"""For how long a reading of the node's sockets serves the next rank too."""
_KEPT_ENDED_JOBS = 64


class Node:
    """Keeps a tracker for each job and rank that discovery finds, and runs their rounds."""

    def __init__(self, collectors: Collectors) -> None:
        self.jobs: list[LocalJob] = []
        self.settings = collectors.settings
        self.has_seen_ranks = False
        self.finder = RankFinder(
            collectors.readers,
            collectors.settings.root_pid,
            collectors.probes.identity,
            lambda entry: collectors.ask_for_identity(entry.pid, entry.stat.start_ticks),
        )
        self.restarts = RestartStopper()
        self._collectors = collectors
        self._tracked: dict[int, tuple[LocalJob, RankTracker]] = {}
        self._serials = itertools.count()
        self._turn_at = 0.0
        self._suspension = SuspensionTimer()
        self._connections: dict[int, sockets.Connection] = {}
        self._connections_at = 0.0

    def living(self) -> Iterator[RankTracker]:
        return (rank for job in self.jobs for rank in job.living)

    def observe(self, now: float) -> None:
        """Run one round. An error in one job or collector costs only that one's readings."""
        collectors, errors = self._collectors, self._collectors.errors
        self.discount_own_suspension()
        has_changed = True
        with errors.around("finding ranks"):
            has_changed = self.finder.refresh(now)
            self._reconcile(now)
            collectors.probes.keep_only(self.finder.table.entries)
        collectors.kernel_log.poll()
        if not (ranks := list(self.living())):
            collectors.gpus.release()
            return
        collectors.budget.provide_for(len(ranks))
        jobs = [job for job in self.jobs if job.living]
        with errors.around("reading the GPUs"):
            reads_ranks = has_changed or any(job.is_reading_due(now) for job in jobs)
            collectors.gpus.poll(is_brief=not reads_ranks)
        if collectors.fabric.counters and not all(rank.progress.works for rank in ranks):
            collectors.readers.try_read("fabric", partial(collectors.fabric.read, now))
        refresh = partial(self._refresh, now=now)
        for job in jobs:
            with errors.around(f"reading {job.name}"):
                job.observe(refresh, now, has_tree_changed=has_changed)
        self._dump_in_turn(ranks, now)

    def take_news(self) -> bool:
        """Take in dumps, exits and probes' messages, and tell if a heartbeat should go at once."""
        errors, endings, has_news = self._collectors.errors, self._collectors.exits.endings, False
        self._collectors.sampler.work()
        while not endings.empty():
            ending = endings.get()
            for job in self.jobs:
                with errors.around(f"looking into an exit in {job.name}"):
                    has_news |= job.take_ending(ending)
                    if self.settings.stops_restarts and job.has_failure:
                        self.restarts.note_failure(job, ending.at)
        for job in self.jobs:
            with errors.around(f"following the probes of {job.name}"):
                has_news |= job.follow_probes(self._read_connections, time.monotonic())
            with errors.around(f"timing the ranks of {job.name}"):
                has_news |= job.series.take_finished(time.monotonic())
        return has_news

    @property
    def round_s(self) -> float:
        """The time from one round to the next."""
        intervals_s = (job.interval_s(lambda row: row.round) for job in self.jobs)
        return min(intervals_s, default=SCHEDULE[State.STARTING].round.least_s)

    @property
    def wake_at(self) -> float:
        """When `take_news` is due even if nothing comes."""
        return min((rank.confirmation.wake_at for rank in self.living()), default=math.inf)

    def review_kill_requests(self) -> bool:
        """Decide on the requests to kill, after a round, and tell whether a job was killed."""
        self.discount_own_suspension()
        has_killed = False
        for job in (job for job in self.jobs if job.kill_guard.requested_at):
            with self._collectors.errors.around(f"the check before ending {job.name}"):
                others = self.pids_of_other_jobs(job)
                has_killed |= job.kill_guard.review(job.living, time.monotonic(), others)
        return has_killed

    def pids_of_other_jobs(self, job: LocalJob) -> set[int]:
        """Return the pids of other jobs' ranks, and of launchers that are not also this job's."""
        own = {e.pid for r in job.ranks.values() for e in (r.role.entry, *r.role.entry.ancestors())}
        ranks = [rank for other in self.jobs if other is not job for rank in other.living]
        return {pid for rank in ranks for pid in (rank.pid, rank.role.launcher.pid)} - own

    def poll_launchers(self) -> bool:
        """Poll Lightning's first ranks, and tell whether any needs that between rounds."""
        is_needed = False
        for job in self.jobs:
            if job.lightning and job.lightning.is_watching:
                job.lightning.poll(job.living)
                is_needed = True
        return is_needed

    def discount_own_suspension(self) -> None:
        """Take out the time in which the agent did not run, as its jobs most likely did not."""
        if suspended_s := self._suspension.take_suspended_s():
            now = time.monotonic()
            for rank in self.living():
                rank.discount(suspended_s, now)

    def fabric_at(self, job: LocalJob) -> float:
        """Return when InfiniBand last moved this job's data, or 0 if it may be another's."""
        shared = any(
            rank.progress.works
            for other in self.jobs
            if other.key.identity != job.key.identity
            for rank in other.living
        )
        return 0.0 if shared else self._collectors.fabric.moved_at

    def mark_sent(self, sequence: int) -> None:
        for job in self.jobs:
            if not job.living and job.last_sent is None:
                job.last_sent = sequence

    def forget_delivered(self, acknowledged: int) -> None:
        kept = [p for p in self.jobs if p.last_sent is None or p.last_sent > acknowledged]
        ended = [job for job in kept if not job.living]
        # With no coordinator for a long time, clean ends make room first.
        ended.sort(key=lambda job: not job.has_failure)
        self.jobs = [job for job in kept if job not in ended[_KEPT_ENDED_JOBS:]]

    def _dump_in_turn(self, ranks: list[RankTracker], now: float) -> None:
        interval_s = min(SCHEDULE[rank.state].node_dump.least_s for rank in ranks)
        is_counted = all(rank.progress.counts_advance(now) for rank in ranks)
        if is_counted or len(ranks) >= schedule.FULL_NODE_RANKS:
            interval_s = max(interval_s, SCHEDULE[State.STEADY].node_dump.least_s)
        if now - self._turn_at >= interval_s:
            self._turn_at = now
            oldest = min(ranks, key=lambda rank: rank.process.attempted_at)
            self._collectors.sampler.request(oldest.process, Priority.ROUTINE)

    def _refresh(self, ranks: list[RankTracker], now: float) -> dict[int, sockets.Connection]:
        collectors = self._collectors
        known_pids = set(self.finder.table.entries) if collectors.gpus.gpus else set()
        for rank in ranks:
            rank.gpus.update(known_pids, now)
            rank.children.update(self._descendants(rank), now)
        return self._read_connections() if any(rank.needs_detail for rank in ranks) else {}

    def _read_connections(self) -> dict[int, sockets.Connection]:
        if time.monotonic() - self._connections_at > _SOCKETS_S:
            reading = self._collectors.readers.try_read("sockets", sockets.connections)
            self._connections, self._connections_at = reading or {}, time.monotonic()
        return self._connections

    def _descendants(self, rank: RankTracker) -> list[ProcessEntry]:
        """Return a rank's descendants, but no other ranks: Lightning's first starts the rest.

        A server's engine counts as one, since only its stack tells whether a request is under way.
        """
        found = [e for e in rank.role.entry.children.values() if e.pid not in self._tracked]
        for entry in found:
            found.extend(e for e in entry.children.values() if e.pid not in self._tracked)
        return [rank.role.engine, *found] if rank.role.engine else found

    def _reconcile(self, now: float) -> None:
        roles, entries = self.finder.roles, self.finder.table.entries
        withdrawn = []
        for pid, (job, rank) in list(self._tracked.items()):
            role = roles.get(pid)
            if entries.get(pid) is not rank.role.entry:
                del self._tracked[pid]
            elif rank.death is None and not (role and _is_same_rank(role, rank.role)):
                del self._tracked[pid]
                job.withdraw(rank)
                withdrawn.append(rank)
            elif role:
                rank.role = role
        self.jobs = [job for job in self.jobs if job.ranks]
        for pid, role in sorted(roles.items(), key=lambda item: item[1].entry.stat.start_ticks):
            if pid not in self._tracked and len(self._tracked) < limits.RANKS_PER_AGENT:
                with self._collectors.errors.around("taking up a new rank"):
                    if job_with_room := self._job_for(role):
                        self._tracked[pid] = job_with_room, job_with_room.add(role, now)
                        self.has_seen_ranks = True
        for rank in withdrawn:
            if rank.pid not in self._tracked:
                rank.probe.link.hang_up()

    def _job_for(self, role: RankRole) -> LocalJob | None:
        key = JobKey.of(role)
        for job in self.jobs:
            if job.key == key and job.has_room_for(role):
                return job
        is_full = len(self.jobs) >= limits.PARTS_PER_AGENT
        if is_full or self.restarts.may_be_stopped(role.launcher, time.monotonic()):
            return None
        self.jobs.append(LocalJob(role, self._collectors, next(self._serials)))
        log.info("watching %s (world size %d)", self.jobs[-1].name, role.world_size)
        return self.jobs[-1]


def _is_same_rank(new: RankRole, old: RankRole) -> bool:
    guessed = (new.source < RankSource.VARIABLES) == (old.source < RankSource.VARIABLES)
    return guessed and (new.rank, new.world_size) == (old.rank, old.world_size)
