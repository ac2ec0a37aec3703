"""Answers how fast a job is and where its time goes, for everything that shows either."""

from dataclasses import replace

from hangwatch_coordinator.ingest.timing import ReportedTiming
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.terms import State
from hangwatch_coordinator.model.time_spent import TimeSpentDocument
from hangwatch_coordinator.model.timing import Balance, Pace, Timing
from hangwatch_coordinator.tracking.pace.call_rate import CallRate
from hangwatch_coordinator.tracking.pace.ledger import TimeLedger
from hangwatch_coordinator.tracking.pace.losses import LossLedger
from hangwatch_coordinator.tracking.pace.slow_job import SlowJobWatch
from hangwatch_coordinator.tracking.pace.slow_ranks import SampleRequest, SlowRankWatch
from hangwatch_coordinator.tracking.pace.standstills import Standstills
from hangwatch_coordinator.tracking.pace.steps import StepMeter

_TRAINING = (State.RUNNING, State.WAITING)
"""The states in which the shares of a job's time say something about its training."""


class PaceMeter:
    """Follows one job's steps, its slowness and the parts of its time through its diagnoses."""

    def __init__(self, started_at: float = 0.0) -> None:
        self.figures = Pace()
        self._standstills = Standstills(started_at)
        self.ledger = TimeLedger(started_at, self._standstills)
        self._steps, self._losses = StepMeter(), LossLedger()
        self._call_rate, self._step_rate = CallRate(), CallRate()
        self.slow_ranks = SlowRankWatch(self._call_rate, self._standstills)
        self._slow_job = SlowJobWatch(
            started_at, self._call_rate, self._step_rate, self.ledger.loop
        )

    @property
    def timing(self) -> Timing:
        """The evidence on the job's pace."""
        return replace(self.slow_ranks.timing, fall=self._slow_job.fall)

    def take(self, reported: ReportedTiming, now: float) -> None:
        """Take in the timing of one heartbeat."""
        self.slow_ranks.take(reported.times, reported.samples, now)
        self.ledger.take(reported.batches)

    def time_spent(self, duration_s: float) -> TimeSpentDocument:
        return self.ledger.document(duration_s, self._steps)

    def follow(self, diagnosis: Diagnosis, heartbeat_interval_s: float) -> SampleRequest | None:
        """Bring the figures up to date, and return the samples to ask the agents for."""
        self._follow_counts(diagnosis)
        self._standstills.follow(diagnosis)
        rate = self._steps.steps_per_second
        request = self.slow_ranks.follow(diagnosis, heartbeat_interval_s, rate)
        balance = self._present_balance(diagnosis)
        self._losses.follow(diagnosis, balance)
        read_at = self._steps.read_at
        if diagnosis.is_over or diagnosis.state in (State.UNKNOWN, State.SUSPENDED):
            rate = None
        elif rate is not None and diagnosis.fault and diagnosis.fault.is_due:
            rate, read_at = 0.0, diagnosis.now
        self.figures = Pace(
            balance=balance,
            steps_per_second=rate,
            steps=self.ledger.steps_taken(self._steps),
            whole_run=self._losses.whole_run(),
            measured_at=None if rate is None else read_at,
            loading=self.slow_ranks.loading if diagnosis.state in _TRAINING else None,
        )
        self.ledger.is_short_of_data = self.slow_ranks.is_short_of_data
        blocks = self.ledger.follow(diagnosis, self.figures, heartbeat_interval_s)
        step_s = max(heartbeat_interval_s, self.ledger.step_s)
        times = self.slow_ranks.timing.times
        self._slow_job.note_gpus(times, self.ledger.peak_gpu_bytes, diagnosis.now)
        self._slow_job.follow(blocks, step_s, has_laggards=bool(balance.laggards))
        return request

    def _follow_counts(self, diagnosis: Diagnosis) -> None:
        if advance := self._steps.follow(diagnosis):
            self.ledger.add_steps(*advance)
            self._step_rate.follow(advance.to_at, self._steps.seen)
        counts = diagnosis.assessments[0].rank.call_counts if diagnosis.assessments else None
        if counts and counts.changed_at > NEVER:
            self._call_rate.follow(counts.changed_at, counts.issued)

    def _present_balance(self, diagnosis: Diagnosis) -> Balance:
        """Return the loss to show. While a slow incident is open, that is the incident's own."""
        if diagnosis.state not in _TRAINING:
            return Balance()
        if slowdown := diagnosis.slowdown:
            return Balance(slowdown.lost, tuple(slowdown.blamed))
        balance = self.slow_ranks.balance
        return Balance() if balance.laggards and self.slow_ranks.is_short_of_data else balance
