"""Says which step each rank is on, and how old that knowledge is."""

from collections.abc import Sequence
from typing import NamedTuple

from hangwatch_coordinator.diagnosis.pace import limits
from hangwatch_coordinator.diagnosis.ranks.progress import trained_at
from hangwatch_coordinator.model.assessment import Assessment
from hangwatch_coordinator.model.evidence import LoopCounter
from hangwatch_coordinator.model.terms import Activity

_STANDING = (Activity.WAITING, Activity.BLOCKED)


class StepReading(NamedTuple):
    """The value of a step counter, and when it was last known to hold."""

    value: int
    at: float

    @classmethod
    def of(cls, counter: LoopCounter) -> "StepReading":
        return cls(counter.value, counter.known_at)


def own_step(assessment: Assessment) -> StepReading | None:
    """Return a rank's own reading. One taken during a standstill holds for as long as that does."""
    if assessment.step is None:
        return None
    reading = StepReading.of(assessment.step)
    if assessment.activity in _STANDING and assessment.since <= reading.at < assessment.until:
        return StepReading(reading.value, assessment.until)
    return reading


def present_steps(assessments: Sequence[Assessment]) -> dict[int, StepReading]:
    """Return the step to show for each rank, by its number.

    Ranks are read at different moments, so those in lockstep would seem to differ. A rank takes the
    job's newest reading if both it and that reading's rank have trained on since its own. One that
    stands still keeps its own.
    """
    own = [(each.rank, reading) for each in assessments if (reading := own_step(each))]
    if not own:
        return {}
    source, newest = max(own, key=lambda pair: (pair[1].at, pair[1].value))
    source_trained_at = trained_at(source)
    return {
        rank.rank: newest
        if min(trained_at(rank), source_trained_at) > reading.at - limits.READING_LAG_S
        else reading
        for rank, reading in own
    }
