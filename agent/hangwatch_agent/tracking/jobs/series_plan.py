"""Applies the schedule to a job's series of samples, and hands each series to the job's timing."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from statistics import fmean, pstdev
from typing import NamedTuple

from hangwatch_agent.linux import procfs
from hangwatch_agent.stacks.pyspy import StackError
from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.jobs.sampled_threads import SampledThreads, sampled_thread, waits_of
from hangwatch_agent.tracking.processes.process import UNMATCHED_IDS
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.sampling.dump import has_answering_probe
from hangwatch_agent.tracking.sampling.series import Series, SeriesPlan
from hangwatch_agent.tracking.schedule import Priority
from hangwatch_proto.formats.process_names import DATA_WORKER_NAME

_LONGEST_REQUEST_S = 300
_REMEMBERED_SHARES = 16
_SURPRISE = 2.0
"""A waiting share is a surprise if it is this many standard deviations from those so far."""
_JUMP, _MOST_AT_ONCE = 3.0, 8
"""After a share that is higher by this many, up to so many ranks take their turns at once."""
_LEAST_DEVIATION, _MOST_DEVIATION = 0.03, 0.08
"""Where the shares vary by more, a single series would not show that a rank has turned slow."""
_HARDLY_WAITING = 0.05
"""If two ranks wait for less than this share of their time, no rank holds the job up."""


class SeriesTurns:
    """Tells when py-spy is to sample the next of the ranks that have no probe.

    A rank that turns slow makes all of its peers wait more, so a series of any rank shows it. The
    series are therefore far apart while each finds the waiting share that the others found. Which
    rank it is shows only once most have had a turn, so after a jump several have one at once.
    """

    def __init__(self) -> None:
        self._turn = self._ranks = 0
        self._began_at = self._close_until = self._jumped_at = -math.inf
        self.has_jumped = False
        self._shares: deque[float] = deque(maxlen=_REMEMBERED_SHARES)

    def is_due(self, now: float) -> bool:
        interval_s = schedule.series_interval_s(self._ranks or 1, is_close=now < self._close_until)
        return self.has_jumped or now >= self._began_at + interval_s

    def begin(self, ranks: int, now: float) -> list[int]:
        """Return the positions, among so many ranks, of those whose turn it is."""
        self._ranks = ranks
        if not self._turn:
            self.watch_closely(now, schedule.FIRST_CLOSE_WATCH_S)
        first, count = self._turn + 1, min(ranks, _MOST_AT_ONCE) if self.has_jumped else 1
        self._began_at, self._turn, self.has_jumped = now, self._turn + count, False
        return [turn % ranks for turn in range(first, first + count)]

    def take(self, waiting: float, now: float) -> None:
        """Take in the waiting share that a series found."""
        if self._shares:
            deviation = max(pstdev(self._shares), _LEAST_DEVIATION)
            deviations = (waiting - fmean(self._shares)) / deviation
            if deviations > _JUMP and now - self._jumped_at > schedule.CLOSE_WATCH_S:
                self.has_jumped, self._jumped_at = True, now
            if abs(deviations) > _SURPRISE or deviation > _MOST_DEVIATION:
                self.watch_closely(now)
            elif max(waiting, *self._shares) < _HARDLY_WAITING:
                self._close_until = now
        self._shares.append(waiting)

    def watch_closely(self, now: float, least_s: float = schedule.CLOSE_WATCH_S) -> None:
        """Keep the series frequent until each rank has had another turn."""
        cycle_s = self._ranks * schedule.series_interval_s(self._ranks or 1, is_close=True)
        self._close_until = max(self._close_until, now + max(least_s, cycle_s))


class _RunningSeries(NamedTuple):
    """A series that is being taken."""

    rank: RankTracker
    is_requested: bool
    result: Future[Series]


class JobSeries:
    """Collects the probes' series, and has py-spy take others in turn or on request."""

    def __init__(
        self, collectors: Collectors, take: Callable[[RankTracker, Series], float | None]
    ) -> None:
        """`take` gets each series, and returns the waiting share that it shows."""
        self._collectors, self._take = collectors, take
        self._running: list[_RunningSeries] = []
        self._clocks: dict[int, tuple[float, procfs.Schedule]] = {}
        """By the id of the thread."""
        self._turns, self._threads = SeriesTurns(), SampledThreads()
        self._recorded_names: dict[RankTracker, str] = {}
        """The thread that trained in each rank's last series by py-spy."""
        self._probed: set[RankTracker] = set()
        """The ranks whose probes have given samples."""
        self._collected_at = 0.0
        self._ranks: Sequence[RankTracker] = ()
        """The living ranks, as of the last round."""

    def observe(self, ranks: Sequence[RankTracker], now: float) -> None:
        """Do what is due at a round."""
        self._ranks = ranks
        if now - self._collected_at >= schedule.PROBE_SERIES_S - schedule.SLACK_S:
            self._collected_at = now
            self._collect_from_probes(ranks, now)
        for rank in self._threads.steer(ranks, now):
            self._collectors.sampler.request(rank.process, Priority.ROUTINE)
        if not self._running and self._turns.is_due(now):
            self._start_in_turn(ranks, now)

    def take_finished(self, now: float) -> bool:
        """Take in the finished series, and tell if a request is now answered."""
        finished = [each for each in self._running if each.result.done()]
        for each in finished:
            self._running.remove(each)
            try:
                series = each.result.result().of_training_thread(waits_of(each.rank))
            except (StackError, OSError):  # Its dumps say why it cannot be read, or it has ended.
                continue
            if series.from_probe:
                self._threads.take_samples(each.rank, series.samples, now)
            else:
                self._recorded_names[each.rank] = series.thread_name
            waiting = self._take(each.rank, series)
            if waiting is not None and not each.is_requested:
                self._turns.take(waiting, now)
        if finished and not self._running and self._turns.has_jumped:
            self._start_in_turn(self._ranks, now)
        return any(each.is_requested for each in finished) and not self._is_serving_request

    def request(
        self,
        ranks: Sequence[RankTracker],
        numbers: Collection[int],
        duration_s: float,
        now: float,
        with_worker: Collection[int] = (),
        with_kernel: Collection[int] = (),
    ) -> None:
        """Begin a series of each of these ranks, unless an earlier request is still served.

        Of the ranks in `with_worker`, one DataLoader worker is sampled too. Of those in
        `with_kernel`, the kernel is asked what they sleep on.
        """
        if self._is_serving_request or not self._collectors.budget.allows(Priority.URGENT):
            return
        self._turns.watch_closely(now)
        self._collect_from_probes(ranks, now)
        seconds = math.ceil(max(1, min(duration_s, _LONGEST_REQUEST_S)))
        for rank in (each for each in ranks if each.role.rank in numbers):
            threads = len(rank.process.python_threads)
            rate = schedule.series_rate(schedule.REQUESTED_SERIES_SAMPLES / seconds, threads)
            looks = schedule.KERNEL_LOOKS if rank.role.rank in with_kernel else 0
            worker_pid = _busiest_worker(rank) if rank.role.rank in with_worker else 0
            is_probed = rank in self._probed and has_answering_probe(rank.process, now)
            probe = rank.probe.link if is_probed else None
            thread = self._expected_thread(rank, from_probe=is_probed)
            plan = SeriesPlan(rank.pid, *thread, seconds, rate, True, worker_pid, probe, looks)
            self._start(rank, plan)

    @property
    def _is_serving_request(self) -> bool:
        return any(each.is_requested for each in self._running)

    def _start_in_turn(self, ranks: Sequence[RankTracker], now: float) -> None:
        unprobed = [
            rank
            for rank in ranks
            if not (rank in self._probed or rank.progress.counted_at or rank.process.denied)
            and rank.role.world_size > 1
            and rank.has_begun_training
            and rank.progress.idle_s(now) < schedule.SERIES_S
        ]
        if unprobed and self._collectors.budget.allows(Priority.ROUTINE):
            for rank in (unprobed[each] for each in self._turns.begin(len(unprobed), now)):
                rate = schedule.series_rate(schedule.SERIES_RATE, len(rank.process.python_threads))
                thread = self._expected_thread(rank, from_probe=False)
                self._start(rank, SeriesPlan(rank.pid, *thread, schedule.SERIES_S, rate))

    def _expected_thread(self, rank: RankTracker, *, from_probe: bool) -> tuple[int, str]:
        """Return the id and the name of the thread that a series will show, as a plan has them."""
        thread = sampled_thread(rank)
        if not from_probe and (name := self._recorded_names.get(rank)):
            named = [each for each in rank.process.python_threads if each.name == name]
            thread = named[0] if len(named) == 1 else None
        if thread is None or thread.id >= UNMATCHED_IDS:
            return 0, ""
        return thread.id, "" if thread is rank.process.main else thread.name

    def _start(self, rank: RankTracker, plan: SeriesPlan) -> None:
        result = self._collectors.sampler.start_series(plan)
        self._running.append(_RunningSeries(rank, plan.is_requested, result))

    def _collect_from_probes(self, ranks: Sequence[RankTracker], now: float) -> None:
        busy = {each.rank for each in self._running}
        probed = [rank for rank in ranks if rank.probe.link.facts.has_samples and rank not in busy]
        self._probed.update(probed)
        tids = {rank: self._expected_thread(rank, from_probe=True)[0] for rank in probed}
        # On a GPU, how long the thread sleeps says nothing: it spins while it waits.
        pids = {tid: rank.pid for rank, tid in tids.items() if tid and not rank.gpus.is_in_use}
        read = partial(_read_clocks, pids)
        clocks = (self._collectors.readers.try_read(self, read) if pids else None) or {}
        for rank, tid in tids.items():
            samples = rank.probe.link.facts.take_samples()
            series = Series(now - sum(each.seconds for each in samples), now, samples, True)
            if tid in clocks and tid in self._clocks:
                then, before = self._clocks[tid]
                series = series._replace(began_at=then).with_clock(before, clocks[tid])
            self._threads.take_samples(rank, samples, now)
            self._take(rank, series)
        self._clocks = {tid: (now, clock) for tid, clock in clocks.items()}


def _busiest_worker(rank: RankTracker) -> int:
    """Return the pid of the worker that worked last. Another loader's may wait for evaluation."""
    worker = max(
        rank.children.python(),
        key=lambda child: (child.stat.name == DATA_WORKER_NAME, child.busy_at, child.stat.cpu_s),
        default=None,
    )
    return worker.pid if worker else 0


def _read_clocks(pids: Mapping[int, int]) -> dict[int, procfs.Schedule]:
    """Read the clocks of threads, which are given with their processes."""
    return {tid: procfs.schedule(pid, tid) for tid, pid in pids.items()}
