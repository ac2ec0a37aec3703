"""Keeps one job's timing evidence, and has ranks sampled when that may change the verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.pace.balance import are_few, find_balance, peers_of
from hangwatch_coordinator.diagnosis.pace.rate_changes import are_same
from hangwatch_coordinator.diagnosis.pace.slowdown import (
    Outcome,
    always_behind,
    are_all_short_of_data,
    deciding_length_s,
    find_slowdown,
    judge,
)
from hangwatch_coordinator.diagnosis.pace.training_signs import Sign, is_in_pause, signs_of_training
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import Diagnosis, Slowdown
from hangwatch_coordinator.model.terms import Cause, State
from hangwatch_coordinator.model.timing import (
    Balance,
    Comparison,
    RankSamples,
    RankTime,
    TimeUse,
    Timing,
)
from hangwatch_coordinator.tracking.pace.call_rate import CallRate
from hangwatch_coordinator.tracking.pace.standstills import Standstills

_SAMPLED_PEERS = 2
_LATE_S = 15.0
"""How long after its end a comparison waits for answers, on top of the heartbeat's interval."""
_FIRST_REST_S, _LONGEST_OPEN_REST_S, _LONGEST_REST_S = 5.0, 60.0, 300.0
"""The rest after samples that changed nothing grows each time, less far during an incident."""
_OPEN_REST_GROWTH, _REST_GROWTH = 2, 4
"""It grows by these factors. A job whose suspects keep being cleared is merely uneven."""
_BALANCED_RANKS_PER_S = 2000
"""The shares of a larger job are compared less often than each second."""
_STALE_S = 60.0
"""A rank's shares are dropped when its agent has not renewed them for this long."""
_HABIT_RANKS = 16
"""So many ranks' stacks show what training looks like. Among more, a rare place would too."""


class SampleRequest(NamedTuple):
    """Ranks to be sampled at the same time."""

    ranks: list[int]
    duration_s: float
    with_worker: list[int]
    """Those of them that have a DataLoader worker sampled too."""
    with_kernel: list[int]
    """Those of them of which the kernel is asked what they sleep on."""


@dataclass
class _Trial:
    """A series of comparisons of the same suspects with the same peers."""

    suspects: tuple[int, ...]
    sampled: list[int]
    comparisons: list[Comparison] = field(default_factory=list)
    answers: dict[int, RankSamples] = field(default_factory=dict)
    """The samples that have come for the comparison that is under way."""
    due_at: float | None = None
    """When that comparison ends even with answers missing. None between comparisons."""


class SlowRankWatch:
    """Suspects ranks by the shares that agents always send, and has fresh samples decide on them.

    It takes samples to close an incident too, so a rank near the threshold does not flap.
    """

    def __init__(self, call_rate: CallRate, standstills: Standstills) -> None:
        self.timing = Timing()
        self.balance = Balance()
        self.loading: float | None = None
        self._suspicion = Balance()
        """The balance with the ranks that are worth sampling, though not sure enough to name."""
        self._times: dict[int, tuple[float, RankTime]] = {}
        self._early: dict[int, TimeUse] = {}
        self._signs: set[Sign] = set()
        self._call_rate, self._standstills = call_rate, standstills
        self._trial: _Trial | None = None
        self._cleared: set[int] = set()
        """The suspects of the last trial. The rest that follows is for these."""
        self._balanced_at = self._tried_at = self._closed_at = NEVER
        self._paused_at = NEVER
        """When the job's calls last stood for seconds."""
        self._usual_pause_s = self._rest_s = 0.0
        self._even_since: float | None = None
        self._even_for_s = self._loaders_rate = 0.0

    @property
    def is_short_of_data(self) -> bool:
        """Whether the job runs at the rate at which all of its loaders were seen to hold it.

        In time the other loaders get a batch ahead of the last, whose rank then seems slow.
        """
        return self._loaders_rate > 0 and are_same(self._loaders_rate, self._call_rate.latest)

    def take(self, times: Sequence[RankTime], samples: Sequence[RankSamples], now: float) -> None:
        """Take in the timing of one heartbeat."""
        for each in times:
            if each.use and now - each.use.span_s < self._standstills.halted_at:
                continue  # The waiting in a hang is no loss to a slow rank.
            self._times[each.rank] = now, each
            if each.use and limits.EARLY_S <= each.use.span_s <= now - self._paused_at:
                self._early.setdefault(each.rank, each.use)
        if self._trial and self._trial.due_at is not None:
            self._trial.answers.update((each.rank, each) for each in samples)

    def follow(
        self, diagnosis: Diagnosis, heartbeat_interval_s: float, steps_per_second: float | None
    ) -> SampleRequest | None:
        """Bring the evidence up to date, and return the samples to ask for."""
        now = diagnosis.now
        self._note_habits(diagnosis)
        if now - self._balanced_at >= len(self._times) / _BALANCED_RANKS_PER_S:
            self._renew_balance(diagnosis)
        if (trial := self._trial) and trial.due_at is not None:
            if len(trial.answers) < len(trial.sampled) and now < trial.due_at:
                return None
            self._conclude(trial, diagnosis, steps_per_second)
        if self._trial is None and diagnosis.state is State.RUNNING and not self._is_resting(now):
            self._trial = self._new_trial(diagnosis)
        if self._trial is None or diagnosis.state not in (State.RUNNING, State.WAITING):
            return None
        duration_s = self._next_length_s(self._trial, diagnosis, steps_per_second)
        self._trial.due_at = now + duration_s + heartbeat_interval_s + _LATE_S
        return _request_for(self._trial, duration_s, diagnosis)

    def _next_length_s(self, trial: _Trial, diagnosis: Diagnosis, rate: float | None) -> float:
        """Return how long the next comparison lasts. Without a rate, a usual pause is a step."""
        steps_s = limits.COMPARED_STEPS * (1 / rate if rate else self._usual_pause_s)
        least_s = min(limits.FULL_COMPARISON_S, math.inf if self.timing.comparisons else steps_s)
        deciding_s = deciding_length_s(trial.comparisons, diagnosis.thresholds)
        return max(least_s, deciding_s, limits.COMPARISON_LENGTHS_S[len(trial.comparisons)])

    def _note_habits(self, diagnosis: Diagnosis) -> None:
        """Learn what the job's training looks like, and note when it pauses."""
        surveyed = diagnosis.assessments[:_HABIT_RANKS]
        self._signs |= signs_of_training(each.stack for each in surveyed)
        if counts := surveyed[0].rank.call_counts if surveyed else None:
            self._usual_pause_s = counts.usual_pause_s
            if NEVER < counts.changed_at < counts.read_at - limits.START_UP_PAUSE_S:
                self._paused_at = diagnosis.now

    def _renew_balance(self, diagnosis: Diagnosis) -> None:
        now = self._balanced_at = diagnosis.now
        after = max(now - _STALE_S, self._standstills.halted_at)
        times = [time for heard_at, time in self._times.values() if heard_at > after]
        if times != self.timing.times:
            self.timing = replace(self.timing, times=times)
            loading = [time.use.loading for time in times if time.use]
            self.loading = median(loading) if loading else None
            job = replace(diagnosis.job, timing=self.timing)
            has_probe = bool(job.ranks) and job.ranks[0].has_probe
            margin = limits.SUSPECT_MARGIN if has_probe else limits.LAGGARD_MARGIN
            self._suspicion = find_balance(job, margin)
            self.balance = find_balance(job) if self._suspicion.laggards else self._suspicion

    def _is_resting(self, now: float) -> bool:
        """Return whether the last trial is too recent. A new laggard cuts a long rest short."""
        is_new = not self.timing.comparisons and not self._cleared.issuperset(self.balance.laggards)
        return now - self._tried_at < (_FIRST_REST_S if is_new else self._rest_s)

    def _new_trial(self, diagnosis: Diagnosis) -> _Trial | None:
        """Pick the ranks to sample, if the waiting shares disagree with the present verdict."""
        standing = diagnosis.slowdown
        balance = self.balance if standing or self.balance.laggards else self._suspicion
        least = limits.SUSPECT_FROM * diagnosis.thresholds.slow_above_percent / 100
        lost = (balance.lost or 0) if balance.laggards else 0
        suspects = balance.laggards if lost >= least else ()
        if standing:
            suspects += self._still_behind(standing) if suspects else ()
            is_same_loss = abs(lost - standing.lost) < limits.CHANGED_LOSS
            if is_same_loss and set(suspects) == set(standing.blamed):
                self._even_since = None
                return None
            suspects = suspects or tuple(standing.blamed)
        elif not suspects or not are_few(set(suspects), diagnosis.job):
            if diagnosis.now - self._tried_at > self._rest_s + _LONGEST_REST_S:
                self._rest_s = 0.0
            return None
        peers = peers_of(set(suspects), replace(diagnosis.job, timing=self.timing), _SAMPLED_PEERS)
        return _Trial(suspects, [*_two_of(suspects, diagnosis.job), *peers]) if peers else None

    def _still_behind(self, standing: Slowdown | None) -> tuple[int, ...]:
        """Return the culprits that are behind, but by chance do not stand out just now."""
        if standing is None:
            return ()
        shares = {time.rank: time.use.waiting for time in self.timing.times if time.use}
        blamed = standing.blamed
        others = [share for number, share in shares.items() if number not in blamed]
        most = median(others or [0.0]) - limits.STILL_BEHIND * standing.lost
        unnamed = (number for number in blamed if number not in self.balance.laggards)
        return tuple(number for number in unnamed if shares.get(number, 1.0) < most)

    def _conclude(self, trial: _Trial, diagnosis: Diagnosis, rate: float | None) -> None:
        """Judge the comparison that has ended, and end the trial unless it needs another."""
        if not trial.answers:  # The agents were short of CPU time, so nothing was learned.
            self._trial = None
            return
        now, outcome = diagnosis.now, self._add_comparison(trial, diagnosis, rate)
        has_more = len(trial.comparisons) < len(limits.COMPARISON_LENGTHS_S)
        if outcome is not Outcome.EVEN:
            self._even_since = None
        if outcome is Outcome.SLOW:
            self._adopt(trial.comparisons, diagnosis)
        elif outcome is Outcome.EVEN and self.timing.comparisons:
            if self._even_since is None:
                trial.comparisons, self._even_since = [], now
                return
            if now - self._even_since >= self._even_for_s:
                self.timing = replace(self.timing, comparisons=())
                self._rest_s, self._closed_at = 0.0, now
        elif outcome is Outcome.UNCLEAR and has_more:
            return
        longest_s = _LONGEST_OPEN_REST_S if self.timing.comparisons else _LONGEST_REST_S
        growth = _OPEN_REST_GROWTH if self.timing.comparisons else _REST_GROWTH
        self._rest_s = min(longest_s, max(_FIRST_REST_S, growth * self._rest_s))
        self._trial, self._tried_at, self._cleared = None, now, set(trial.suspects)

    def _add_comparison(
        self, trial: _Trial, diagnosis: Diagnosis, rate: float | None
    ) -> Outcome | None:
        """Return what the trial shows with its latest answers, or None if those are of no use.

        Ranks that were not sampled are suspects by their latest shares.
        """
        answers = [replace(each, early=self._early.get(n)) for n, each in trial.answers.items()]
        trial.answers, trial.due_at = {}, None
        sampled = (number for number in trial.sampled if number in trial.suspects)
        behind = (*self.balance.laggards, *self._still_behind(diagnosis.slowdown))
        suspects = tuple(dict.fromkeys((*sampled, *behind)))
        comparison = Comparison(diagnosis.now, answers, suspects, rate, self._call_rate.falls())
        has_both_sides = {each.rank in suspects for each in answers} == {True, False}
        if not has_both_sides or is_in_pause(comparison, diagnosis, self._signs):
            return None
        if are_all_short_of_data(comparison):
            self._loaders_rate = self._call_rate.latest
        if self.is_short_of_data:
            return Outcome.EVEN
        trial.comparisons.append(comparison)
        return judge(trial.comparisons, diagnosis.thresholds)

    def _adopt(self, comparisons: Sequence[Comparison], diagnosis: Diagnosis) -> None:
        """Make these comparisons the job's evidence, if diagnosis finds a slow rank in them."""
        timing = replace(self.timing, comparisons=comparisons)
        found = find_slowdown(replace(diagnosis.job, timing=timing), diagnosis.thresholds)
        standing = diagnosis.slowdown
        if found is None:
            return
        if standing is None:
            is_relapse = diagnosis.now - self._closed_at < limits.RELAPSE_S
            self._even_for_s = limits.EVEN_AFTER_RELAPSE_S if is_relapse else 0.0
        if standing is None or standing.blamed != found.blamed:
            self._rest_s = 0.0
        elif found.cause is Cause.UNKNOWN and standing.cause is not Cause.UNKNOWN:
            return
        self.timing = timing


def _request_for(trial: _Trial, duration_s: float, diagnosis: Diagnosis) -> SampleRequest:
    """Return a trial's next request, which looks for a cause in the ranks that it may name.

    The kernel's view and a worker's samples cost an agent ten times the rest, and a first
    comparison names nobody. One peer gets the kernel's view too, to hold those ranks against.
    """
    behind = always_behind(trial.comparisons, diagnosis.thresholds.slow_above_percent / 100)
    if not behind:
        return SampleRequest(trial.sampled, duration_s, [], [])
    peers = [n for n in trial.sampled if n not in behind and n not in trial.suspects]
    loading = {each.rank: each.use.loading for each in trial.comparisons[-1].ranks}
    least = min(loading.values()) + limits.SMALLEST_GAP
    with_worker = [number for number in behind if loading[number] >= least]
    return SampleRequest(trial.sampled, duration_s, with_worker, [*behind, *peers[:1]])


def _two_of(suspects: Sequence[int], job: Job) -> list[int]:
    """Return the slowest suspect and the next, which is from another node if there is one."""
    nodes = {rank.rank: rank.node for rank in job.ranks}
    first, *rest = suspects
    return [first, *sorted(rest, key=lambda number: nodes.get(number) == nodes.get(first))[:1]]
