"""What diagnosis returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hangwatch_coordinator.diagnosis.assess import Assessment
from hangwatch_coordinator.diagnosis.steps import StepKey
from hangwatch_coordinator.evidence import Part, Rank
from hangwatch_coordinator.stacks import Frame

Kind = Literal["deadlock", "stall", "death", "memory"]
Confidence = Literal["certain", "likely", "undecided"]
State = Literal[
    "starting", "running", "waiting", "stalled", "deadlocked", "failed", "finished", "unknown"
]
PAUSED_STATES: tuple[State, ...] = ("waiting", "stalled", "deadlocked")


class Culprit(NamedTuple):
    rank: Rank
    pid: int
    """Of the process that is stuck or died, which may be a worker."""
    frame: Frame | None


@dataclass
class Finding:
    kind: Kind
    cause: str
    confidence: Confidence
    culprits: list[Culprit]
    since: float
    is_due: bool = True
    """False while it has not lasted long enough to be an incident."""
    summary: str = ""
    observed: list[str] = field(default_factory=list)
    likely: list[str] = field(default_factory=list)
    next: list[str] = field(default_factory=list)
    part: Part | None = None
    """Whose memory the report should show."""
    seconds_left: float | None = None


@dataclass
class Diagnosis:
    state: State
    assessments: list[Assessment]
    step_key: StepKey | None
    finding: Finding | None = None
    """A hang, due or not, or a death."""
    growth: Finding | None = None
    stuck_since: float | None = None
    """When the longest of the present waits began."""
    is_over: bool = False
