"""Takes one profile of a job's ranks on this node and of their children, without pausing them."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.base.errors import ErrorBoundary
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.discovery.model import ProcessEntry, info
from hangwatch_agent.stacks.pyspy import StackError
from hangwatch_agent.stacks.recording import Recorder
from hangwatch_agent.stacks.source import Frame, SourceReader
from hangwatch_agent.tracking.budget import (
    PROFILE_CHILDREN_SHARE,
    PROFILE_RANKS_SHARE,
    ProfileBudget,
)
from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_agent.tracking.on_request.profile_samples import NodeSamples, Target
from hangwatch_agent.tracking.schedule import PROFILE_MOST_ROUNDS, PROFILE_ROUND_S
from hangwatch_proto.formats.process_names import DATA_WORKER_NAME
from hangwatch_proto.formats.values import clean

_IDLE_S = 0.1


class NodeProfile(NamedTuple):
    """All that was sampled, and the frames that its calls refer to."""

    samples: NodeSamples
    frames: list[Frame]
    masker: Masker


class Profiler:
    """Samples in rounds, on threads of its own. Each round runs one py-spy for each process.

    Rounds let it follow workers that come and go, and correct its cost.
    """

    def __init__(
        self,
        jobs: Sequence[LocalJob],
        duration_s: float,
        on_done: Callable[[NodeProfile | None], None],
        on_cost: Callable[[float], None],
        *,
        send_source: bool,
    ) -> None:
        """`on_done` gets None after an unexpected error, and `on_cost` each py-spy's CPU time."""
        self.is_done = False
        self._jobs, self._on_done, self._errors = jobs, on_done, ErrorBoundary()
        self._on_cost = on_cost
        self._rounds = max(1, min(PROFILE_MOST_ROUNDS, round(duration_s / PROFILE_ROUND_S)))
        self._round_s, self._started_at = duration_s / self._rounds, time.monotonic()
        self._readers = ReaderPool()  # Not the agent's, whose time is charged to its budget.
        self._sources = SourceReader(self._readers, jobs[0].masker, send_text=send_source)
        self._samples, self._lock = NodeSamples(), threading.Lock()
        self._stopping = threading.Event()
        self._ranks: list[Target] = []
        self._children: list[Target] = []
        self.follow_processes()
        self._readers.start(self._run)

    def stop(self) -> None:
        """End the profile early. What has been sampled so far is still delivered."""
        self._stopping.set()

    def follow_processes(self) -> None:
        """List anew the ranks and children to sample. Only the agent's loop may call this."""
        ranks = [rank for job in self._jobs for rank in job.living]
        pids = {rank.pid for rank in ranks}
        families = [
            [
                (entry.stat.name != DATA_WORKER_NAME, Target(rank.role.rank, entry.pid, True))
                for entry in _python_descendants(rank.role.entry, pids)
            ]
            for rank in ranks
        ]
        # Each rank's first worker comes before any rank's second, and other children come last.
        mixed = filter(None, chain.from_iterable(zip_longest(*map(sorted, families))))
        self._children = [target for _, target in sorted(mixed, key=lambda pair: pair[0])]
        self._ranks = [Target(rank.role.rank, rank.pid, False) for rank in ranks]

    def _run(self) -> None:
        profile = None
        with self._errors.around("a profile"):
            children = self._readers.start(
                lambda: self._sample(PROFILE_CHILDREN_SHARE, of_children=True)
            )
            try:
                self._sample(PROFILE_RANKS_SHARE, of_children=False)
            finally:
                children.result()
            pid = self._ranks[0].pid if self._ranks else self._jobs[0].key.launcher.pid
            frames = self._samples.frames(self._sources, pid)
            profile = NodeProfile(self._samples, frames, self._sources.masker)
        self.is_done = True
        with self._errors.around("delivering a profile"):
            self._on_done(profile)

    def _sample(self, share: float, *, of_children: bool) -> None:
        budget, turns = ProfileBudget(share, self._round_s), Counter[Target]()
        while self._ranks and not self._stopping.is_set():
            # A round that is mostly over, after a slow end of the last, is left to the next.
            number = math.floor((time.monotonic() - self._started_at) / self._round_s + 0.25)
            if number >= self._rounds:
                return
            if not (targets := self._children if of_children else self._ranks):
                self._stopping.wait(_IDLE_S)
                continue
            count, rate = budget.plan(len(targets))
            chosen = sorted(targets, key=turns.__getitem__)[:count]
            turns.update(chosen)
            budget.charge(count, rate, self._record(chosen, number, rate))

    def _record(self, targets: list[Target], number: int, rate: int) -> float:
        """Sample for one round, and return the CPU time that it has cost."""
        started_cpu_s, ends_at = time.thread_time(), self._started_at + (number + 1) * self._round_s
        recorders = {}
        for target in targets:
            try:
                recorders[target] = Recorder(target.pid, math.ceil(3 * self._round_s), rate)
            except StackError as error:
                self._note_failure(target, error)
        self._stopping.wait(ends_at - time.monotonic())
        for recorder in recorders.values():
            recorder.stop()
        for target, recorder in recorders.items():
            try:
                threads = recorder.finish()
            except StackError as error:
                self._note_failure(target, error)
            else:
                with self._lock:
                    self._samples.add(target, number, rate, threads)
            with self._lock:
                self._on_cost(recorder.cpu_s)
        return time.thread_time() - started_cpu_s + sum(r.cpu_s for r in recorders.values())

    def _note_failure(self, target: Target, error: StackError) -> None:
        """Note why a rank cannot be read. A child that cannot has mostly just ended."""
        if not target.is_child:
            self._samples.errors[target.rank] = clean(str(error))


def _python_descendants(entry: ProcessEntry, ranks: set[int]) -> Iterator[ProcessEntry]:
    """Yield a rank's Python descendants, but no other ranks: Lightning's first starts the rest."""
    for child in entry.children.values():
        if child.pid not in ranks:
            facts = info(child)
            if child.stat.name == DATA_WORKER_NAME or (facts.is_python and not facts.is_helper):
                yield child
            yield from _python_descendants(child, ranks)
