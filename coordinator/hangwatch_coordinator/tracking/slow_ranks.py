"""Keeps one job's timing evidence, and has ranks sampled when it may change the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.pace.balance import are_few, find_balance, peers_of
from hangwatch_coordinator.diagnosis.pace.pauses import Sign, is_in_pause, signs_of_training
from hangwatch_coordinator.diagnosis.pace.slowdown import Outcome, find_slowdown, judge
from hangwatch_coordinator.model.evidence import NEVER, Job
from hangwatch_coordinator.model.findings import Diagnosis, Slowdown
from hangwatch_coordinator.model.terms import Cause, State
from hangwatch_coordinator.model.timing import (
    Balance,
    Comparison,
    Pace,
    RankSamples,
    RankTime,
    TimeUse,
    Timing,
)
from hangwatch_coordinator.tracking.call_rate import CallRate

_DURATIONS_S = (10, 10, 20, 40, 80, 160)
"""Of the comparisons in a row. Long steps need long ones, and after the last we give up."""
_SAMPLED_PEERS = 2
_LATE_S = 8.0
"""How long after its end a comparison waits for answers, on top of the heartbeat's interval."""
_FIRST_REST_S, _LONGEST_OPEN_REST_S, _LONGEST_REST_S = 5.0, 60.0, 300.0
"""After samples that changed nothing. The rest doubles each time, less far during an incident."""
_SUSPECT_FROM = 0.8
"""Of --slow-above."""
_CHANGED = 0.15
"""By how much the lost share must differ from the report's for that to be measured again."""
_STILL_BEHIND = 1 / 5
"""Of the lost share. A culprit stays one while it waits this much less than its peers."""
_RELAPSE_S, _EVEN_AFTER_RELAPSE_S = 600.0, 300.0
"""An incident that opens this soon after the last closes only once the job is even for so long."""
_EARLY_S, _START_UP_PAUSE_S = 20.0, 3.0
"""The first so many seconds without such a pause in its calls show how the job was designed."""
_BALANCE_S = 2.0
_BALANCED_PER_S = 2000
"""Ranks. A larger job is balanced less often, as its agents report less often."""
_STALE_S = 60.0
_HABIT_RANKS = 16
"""Whose dumps show what training looks like. Among more, a rare place would pass for usual."""


class SampleRequest(NamedTuple):
    """Ranks to be sampled at the same time."""

    ranks: list[int]
    duration_s: float


class SlowRankWatch:
    """The waiting shares that agents always send raise a suspicion, and samples decide on it.

    It takes samples to close an incident too, so a rank near the threshold does not flap.
    """

    def __init__(self) -> None:
        self.timing = Timing()
        self.balance = Balance()
        self._times: dict[int, RankTime] = {}
        self._early: dict[int, TimeUse] = {}
        self._settled_early: set[int] = set()
        self._signs: set[Sign] = set()
        self._call_rate = CallRate()
        self._heard_at: dict[int, float] = {}
        self._answers: dict[int, RankSamples] = {}
        self._trial: list[Comparison] = []
        self._sampled: list[int] = []
        self._suspects: tuple[int, ...] = ()
        self._due_at: float | None = None
        self._rest_until = self._balanced_at = self._paused_at = self._closed_at = NEVER
        self._rest_s = _FIRST_REST_S
        self._even_since: float | None = None
        self._even_for_s = 0.0

    def take(self, times: Sequence[RankTime], samples: Sequence[RankSamples], now: float) -> None:
        for each in times:
            self._times[each.rank], self._heard_at[each.rank] = each, now
            if each.use and each.rank not in self._settled_early:
                self._early[each.rank] = each.use
                if _EARLY_S <= each.use.span_s <= now - self._paused_at:
                    self._settled_early.add(each.rank)
        if self._due_at is not None:
            self._answers.update((each.rank, each) for each in samples)

    def follow(self, diagnosis: Diagnosis, interval_s: float, pace: Pace) -> SampleRequest | None:
        """Bring the evidence up to date, and say which samples to ask for."""
        now = diagnosis.now
        self._note_habits(diagnosis)
        if now - self._balanced_at >= max(_BALANCE_S, len(self._times) / _BALANCED_PER_S):
            self._renew_balance(diagnosis)
        if self._due_at is not None:
            if len(self._answers) < len(self._sampled) and now < self._due_at:
                return None
            self._conclude(diagnosis, pace.steps_per_second)
        if diagnosis.state not in (State.RUNNING, State.WAITING) or now < self._rest_until:
            return None
        if not self._trial and not (diagnosis.state is State.RUNNING and self._choose(diagnosis)):
            return None
        duration_s = _DURATIONS_S[len(self._trial)]
        self._due_at = now + duration_s + interval_s + _LATE_S
        return SampleRequest(self._sampled, duration_s)

    def _note_habits(self, diagnosis: Diagnosis) -> None:
        surveyed = diagnosis.assessments[:_HABIT_RANKS]
        self._signs |= signs_of_training(each.stack for each in surveyed)
        counts = surveyed[0].rank.call_counts if surveyed else None
        if counts:
            self._call_rate.follow(counts)
        if counts and NEVER < counts.changed_at < counts.read_at - _START_UP_PAUSE_S:
            self._paused_at = diagnosis.now

    def _renew_balance(self, diagnosis: Diagnosis) -> None:
        now = self._balanced_at = diagnosis.now
        times = [time for n, time in self._times.items() if now - self._heard_at[n] < _STALE_S]
        self.timing = replace(self.timing, times=times)
        self.balance = find_balance(replace(diagnosis.job, timing=self.timing))

    def _choose(self, diagnosis: Diagnosis) -> bool:
        """Pick the ranks to sample, if the waiting shares disagree with the verdict that stands."""
        balance, standing = self.balance, diagnosis.slowdown
        least = _SUSPECT_FROM * diagnosis.thresholds.slow_above_percent / 100
        lost = (balance.lost or 0) if balance.laggards else 0
        suspects = balance.laggards if lost >= least else ()
        if standing:
            suspects += self._still_behind(standing) if suspects else ()
            if set(suspects) == set(standing.blamed) and abs(lost - standing.lost) < _CHANGED:
                self._even_since = None
                return False
            suspects = suspects or tuple(standing.blamed)
        elif not suspects or not are_few(set(suspects), diagnosis.job):
            if diagnosis.now - self._rest_until > _LONGEST_REST_S:
                self._rest_s = _FIRST_REST_S
            return False
        peers = peers_of(set(suspects), self.timing.times, _SAMPLED_PEERS)
        self._suspects = suspects
        self._sampled = [*_two_of(suspects, diagnosis.job), *peers]
        return bool(peers)

    def _present_suspects(self, diagnosis: Diagnosis) -> tuple[int, ...]:
        """The shares now tell more than when the doubt arose, but samples decide on the sampled."""
        behind = (*self.balance.laggards, *self._still_behind(diagnosis.slowdown))
        sampled = (number for number in self._sampled if number in self._suspects)
        return tuple(dict.fromkeys((*sampled, *behind)))

    def _still_behind(self, standing: Slowdown | None) -> tuple[int, ...]:
        """Culprits that do not stand out just now, as some of a slow node's by chance do not."""
        if standing is None:
            return ()
        shares = {time.rank: time.use.waiting for time in self.timing.times if time.use}
        blamed = standing.blamed
        others = [share for number, share in shares.items() if number not in blamed]
        most = median(others or [0.0]) - _STILL_BEHIND * standing.lost
        unnamed = (number for number in blamed if number not in self.balance.laggards)
        return tuple(number for number in unnamed if shares.get(number, 1.0) < most)

    def _conclude(self, diagnosis: Diagnosis, rate: float | None) -> None:
        answers = [replace(each, early=self._early.get(n)) for n, each in self._answers.items()]
        self._answers, self._due_at = {}, None
        now, outcome = diagnosis.now, None
        suspects, falls = self._present_suspects(diagnosis), self._call_rate.falls()
        comparison = Comparison(now, answers, suspects, rate, falls)
        suspected = [each.rank in comparison.suspects for each in answers]
        is_telling = any(suspected) and not all(suspected)
        if is_telling and not is_in_pause(comparison, diagnosis, self._signs):
            self._trial.append(comparison)
            outcome = judge(self._trial, diagnosis.thresholds)
        if outcome is not Outcome.EVEN:
            self._even_since = None
        if outcome is Outcome.SLOW:
            self._adopt(diagnosis)
        elif outcome is Outcome.EVEN and self.timing.comparisons:
            if self._even_since is None:
                self._trial, self._even_since = [], now
                return
            if now - self._even_since >= self._even_for_s:
                self.timing = replace(self.timing, comparisons=())
                self._rest_s, self._closed_at = _FIRST_REST_S, now
        elif outcome is Outcome.UNCLEAR and len(self._trial) < len(_DURATIONS_S):
            return
        self._trial, self._rest_until = [], now + self._rest_s
        longest_s = _LONGEST_OPEN_REST_S if self.timing.comparisons else _LONGEST_REST_S
        self._rest_s = min(longest_s, 2 * self._rest_s)

    def _adopt(self, diagnosis: Diagnosis) -> None:
        timing = replace(self.timing, comparisons=self._trial)
        found = find_slowdown(replace(diagnosis.job, timing=timing), diagnosis.thresholds)
        standing = diagnosis.slowdown
        if found is None:
            return
        if standing is None:
            is_relapse = diagnosis.now - self._closed_at < _RELAPSE_S
            self._even_for_s = _EVEN_AFTER_RELAPSE_S if is_relapse else 0.0
        if standing is None or standing.blamed != found.blamed:
            self._rest_s = _FIRST_REST_S
        elif found.cause is Cause.UNKNOWN and standing.cause is not Cause.UNKNOWN:
            return
        self.timing = timing


def _two_of(suspects: Sequence[int], job: Job) -> list[int]:
    """The slowest and the next, from another node if there is one."""
    nodes = {rank.rank: rank.node for rank in job.ranks}
    first, *rest = suspects
    return [first, *sorted(rest, key=lambda number: nodes.get(number) == nodes.get(first))[:1]]
