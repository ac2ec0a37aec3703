"""Rounds a job's pace and the age of a reading, so that each is one figure wherever it shows."""

from hangwatch_coordinator.model.documents import LossFields, PaceFields
from hangwatch_coordinator.model.evidence import NEVER
from hangwatch_coordinator.model.timing import Balance, Pace


def pace_fields(pace: Pace, now: float) -> PaceFields:
    rate = pace.steps_per_second
    return {
        "steps_per_second": None if rate is None else float(f"{rate:.3g}"),
        "steps_per_second_age_s": None if rate is None else age_s(pace.measured_at, now),
        "data_percent": pace.loading and as_percent(pace.loading),
        **loss_fields(pace.balance),
    }


def loss_fields(balance: Balance) -> LossFields:
    lost = balance.lost
    return {"lost_percent": lost and as_percent(lost), "lost_to": sorted(balance.laggards)}


def as_percent(share: float) -> float:
    return round(100 * share, 1)


def age_s(read_at: float | None, now: float) -> float | None:
    """Return how old a reading is, or None if its time is not known."""
    return None if read_at is None or read_at <= NEVER else round(max(0.0, now - read_at), 1)
