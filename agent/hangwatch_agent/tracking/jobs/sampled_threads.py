"""Has each probe sample the thread that trains. A probe cannot afford to look at them all."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Container, Sequence
from functools import partial

from hangwatch_agent.base.frames import Place, Sample
from hangwatch_agent.stacks.sampled_waits import LocatedPlace
from hangwatch_agent.stacks.source import Stack
from hangwatch_agent.tracking import schedule
from hangwatch_agent.tracking.processes.thread import ThreadTracker
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.sampling.series import WaitOf, seen_in_sample
from hangwatch_proto.frames.locations import locate
from hangwatch_proto.frames.waits import Wait, wait_in_frames
from hangwatch_proto.training_thread import SeenStack, ThreadSigns, pick_training_thread, signs_in

_TRAINED_LATELY_S = 60.0
"""A thread counts as one that trains for this long after a sample has shown it."""
_FEWEST_MISSED, _MOST_MISSED = 10, 300
"""A thread is idle once it has stood in one place through as many changes of the counts of calls as
it had moved through before, within these bounds.
"""
_KEPT_DUMPS = 8
_MAIN_THREAD = "MainThread"


class SampledThreads:
    """Picks the training thread of each of a job's ranks, from its dumps and its probe's samples.

    A slow rank is seldom seen in torch. But ranks run one program, so a thread that is seen to
    train stands for its namesakes in the others.
    """

    def __init__(self) -> None:
        self._evidence: dict[RankTracker, _Evidence] = {}
        self._trained_at: dict[str, float] = {}
        """When a sample last showed a thread of each name in training."""

    def take_samples(self, rank: RankTracker, samples: Sequence[Sample], now: float) -> None:
        """Take in samples from a rank's probe."""
        if not (samples and (thread := sampled_thread(rank))):
            return
        self._evidence_of(rank, now).take_samples(samples)
        name = _name_of(thread, rank)
        is_stale = now - self._trained_at.get(name, -math.inf) > _TRAINED_LATELY_S / 2
        if is_stale and _shows_training(rank, {each.stack for each in samples}):
            self._trained_at = {**self._trained_lately(now), name: now}

    def steer(self, ranks: Sequence[RankTracker], now: float) -> list[RankTracker]:
        """Turn each probe to the thread that trains, and return the ranks that need a dump."""
        wanted, trained = [], frozenset(self._trained_lately(now))
        for rank in ranks:
            link = rank.probe.link
            if link.is_connected and not rank.progress.counts_stand:
                evidence = self._evidence_of(rank, now)
                if thread := evidence.pick_anew(trained):
                    link.sample_thread(0 if thread is rank.process.main else thread.handle)
                if evidence.needs_dump(trained, now):
                    wanted.append(rank)
        return wanted

    def _trained_lately(self, now: float) -> dict[str, float]:
        return {name: at for name, at in self._trained_at.items() if now - at < _TRAINED_LATELY_S}

    def _evidence_of(self, rank: RankTracker, now: float) -> "_Evidence":
        evidence = self._evidence.get(rank)
        if evidence is None or evidence.handle != rank.probe.link.facts.sampled_thread:
            evidence = self._evidence[rank] = _Evidence(rank, now)
        return evidence


class _Evidence:
    """What has been seen of a rank's threads since its probe turned to the present one."""

    def __init__(self, rank: RankTracker, now: float) -> None:
        self.handle = rank.probe.link.facts.sampled_thread
        self._rank, self._search_began = rank, now
        self._dumps: deque[dict[int, SeenStack]] = deque(maxlen=_KEPT_DUMPS)
        self._dumped_at = 0.0
        self._picked_on: tuple[object, ...] = ()
        self._place: tuple[Place, ...] = ()
        self._is_idle = False
        self._changes_at_start = self._changes_at_move = self._changes()

    def take_samples(self, samples: Sequence[Sample]) -> None:
        """Note whether the sampled thread stands in one place while the rank makes calls."""
        if not self._place:  # Calls from before its first sample say nothing about it.
            self._changes_at_start = self._changes()
        if any(each.stack != self._place for each in samples):
            self._place, self._changes_at_move = samples[-1].stack, self._changes()
        moved = self._changes_at_move - self._changes_at_start
        missed = self._changes() - self._changes_at_move
        stands = missed >= min(max(_FEWEST_MISSED, moved), _MOST_MISSED)
        self._is_idle = stands and not _shows_training(self._rank, [self._place])

    def pick_anew(self, trained: frozenset[str]) -> ThreadTracker | None:
        """Return the thread that trains, or None if there is no reason to ask again.

        `trained` has the names of the threads that have lately been seen to train in any rank.
        """
        process = self._rank.process
        if not (self.handle or self._is_idle) and _MAIN_THREAD in trained:
            return None  # No other thread could show stronger signs.
        if self._picked_on == (known := (process.main.sampled_at, self._is_idle, trained)):
            return None
        self._picked_on = known
        if process.main.sampled_at != self._dumped_at:
            self._dumped_at = process.main.sampled_at
            self._dumps.append(_seen_in_dump(process.python_threads))
        stacks: dict[int, set[SeenStack]] = defaultdict(set)
        for dump in self._dumps:
            for tid, seen in dump.items():
                stacks[tid].add(seen)
        sampled = sampled_thread(self._rank)

        def signs(thread: ThreadTracker, seen: Collection[SeenStack]) -> ThreadSigns:
            found = signs_in(seen, is_main=thread is process.main)
            if thread is sampled and found.is_main:  # Its dumps may be those of start-up.
                found = found._replace(trains=found.trains and not self._is_idle)
            elif sampled is process.main and not self._is_idle:
                # Beside a main thread at work, one that only calls peers may save a checkpoint.
                is_in_model = any(s.is_training and s.wait is not Wait.COLLECTIVE for s in seen)
                found = found._replace(trains=is_in_model)
            if thread is sampled:
                found = found._replace(works=not self._is_idle, weight=(math.inf,))
            elif found.is_main and len(seen) <= 1:
                # It was left for a reason, which holds until it moves, whatever its namesakes do.
                return found._replace(works=False)
            return found._replace(trains=found.trains or _name_of(thread, self._rank) in trained)

        return pick_training_thread(process.python_threads, lambda each: stacks[each.id], signs)

    def needs_dump(self, trained: Container[str], now: float) -> bool:
        """Tell whether the rank's calls may be another thread's, and it is due for a look."""
        process, thread = self._rank.process, sampled_thread(self._rank)
        is_plausible = thread is process.main or (thread and thread.name in trained)
        if (is_plausible and not self._is_idle) or not self._rank.progress.counts_advance(now):
            self._search_began = now
            return False
        if len(process.python_threads) == 1 and process.main.sampled_at > self._search_began:
            return False
        return now - process.attempted_at >= schedule.THREAD_SEARCH.after(now - self._search_began)

    def _changes(self) -> int:
        counts = self._rank.probe.link.facts.counts
        return counts.changes if counts else 0


def sampled_thread(rank: RankTracker) -> ThreadTracker | None:
    """Return the thread that a rank's probe samples, or None if the last dump does not have it."""
    handle, process = rank.probe.link.facts.sampled_thread, rank.process
    found = (thread for thread in process.python_threads if thread.handle == handle)
    return next(found, None) if handle else process.main


def waits_of(rank: RankTracker) -> WaitOf:
    """Return what tells the waits of a rank's samples: as in a dump, the innermost line counts."""
    return partial(rank.process.sources.wait_of, rank.source_pid)


def _shows_training(rank: RankTracker, stacks: Collection[tuple[Place, ...]]) -> bool:
    wait_of = waits_of(rank)
    return any(seen_in_sample(stack, wait_of).is_training for stack in stacks)


def _name_of(thread: ThreadTracker, rank: RankTracker) -> str:
    return _MAIN_THREAD if thread is rank.process.main else thread.name


def _seen_in_dump(threads: Sequence[ThreadTracker]) -> dict[int, SeenStack]:
    """Return each thread's stack as the picker takes it. The threads of a pool share theirs."""
    distinct = {id(thread.stack): thread.stack or () for thread in threads}
    seen = {key: _seen(stack) for key, stack in distinct.items()}
    return {thread.id: seen[id(thread.stack)] for thread in threads}


def _seen(stack: Stack) -> SeenStack:
    frames = tuple(
        LocatedPlace(each.function, locate(each.file, each.package_path, each.installed))
        for each in stack
    )
    shown = wait_in_frames(frames) or (stack[0].facts if stack else None)
    return SeenStack(frames, shown.wait if shown else Wait.NONE)
