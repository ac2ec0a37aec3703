"""Adds up the time that a job has lost to waiting while it trained."""

from dataclasses import dataclass, field

from hangwatch_coordinator.diagnosis.deaths.stop_requests import was_asked_to_stop
from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.ranks.progress import advanced_at, trained_at
from hangwatch_coordinator.model.evidence import NEVER, SURVEYED_RANKS
from hangwatch_coordinator.model.findings import Diagnosis
from hangwatch_coordinator.model.timing import Balance


@dataclass
class _Seconds:
    """The seconds that were measured, those of them that were lost, and to which ranks."""

    measured: float = 0.0
    lost: float = 0.0
    lost_to: dict[int, float] = field(default_factory=dict)

    def add(self, other: "_Seconds") -> None:
        self.measured += other.measured
        self.lost += other.lost
        for number, seconds in other.lost_to.items():
            self.lost_to[number] = self.lost_to.get(number, 0.0) + seconds


class LossLedger:
    """Sums a job's losses over its whole run.

    A wait counts only once the job has trained on after it. So neither a hang nor the job's
    shutdown is a loss to waiting, however it ends.
    """

    def __init__(self) -> None:
        self._settled, self._pending = _Seconds(), _Seconds()
        self._followed_at: float | None = None
        self._trained_at = NEVER
        self._is_mostly_unwatched = False

    def follow(self, diagnosis: Diagnosis, balance: Balance) -> None:
        """Count the time since the last diagnosis at the given balance."""
        now, fault = diagnosis.now, diagnosis.fault
        elapsed_s, self._followed_at = now - (self._followed_at or now), now
        surveyed = diagnosis.assessments[:SURVEYED_RANKS]
        is_ending = any(each.rank.exit for each in surveyed) or was_asked_to_stop(diagnosis.job)
        if is_ending or (fault and fault.is_due):
            self._pending = _Seconds()
            return
        known_since = diagnosis.job.known_since
        started_at = min((each.rank.process.started_at for each in surveyed), default=known_since)
        watched_s = max(limits.FOUND_WITHIN_S, now - known_since)
        self._is_mostly_unwatched = NEVER < started_at < known_since - watched_s
        if balance.lost is not None:
            lost_s = balance.lost * elapsed_s
            lost_to = dict.fromkeys(balance.laggards[:SURVEYED_RANKS], lost_s)
            self._pending.add(_Seconds(elapsed_s, lost_s, lost_to))
        moments = (max(trained_at(a.rank), advanced_at(a.rank.process, a.step)) for a in surveyed)
        if (latest := max(moments, default=NEVER)) > self._trained_at:
            self._settled.add(self._pending)
            self._trained_at, self._pending = latest, _Seconds()

    def whole_run(self) -> Balance:
        """Return the lost share, with the ranks that were behind for over half of the loss.

        It is unknown if most of the run came before the coordinator knew of it, as after a restart.
        """
        total = self._settled
        if not total.measured or self._is_mostly_unwatched:
            return Balance()
        mostly = (number for number, seconds in total.lost_to.items() if seconds > total.lost / 2)
        return Balance(total.lost / total.measured, tuple(sorted(mostly)))
