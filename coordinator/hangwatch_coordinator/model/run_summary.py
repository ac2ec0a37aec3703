"""What a job's whole run comes to, so far or at its end."""

from dataclasses import dataclass

from hangwatch_coordinator.model.terms import Cause, Kind, Resolution


@dataclass(frozen=True)
class PeakMemory:
    """The closest that any node came to its memory limit."""

    node: str
    scope: str
    used_bytes: int
    limit_bytes: int


@dataclass(frozen=True)
class IncidentOutline:
    """Enough of an incident to name it in one line."""

    id: str
    kind: Kind
    cause: Cause
    ranks: tuple[int, ...]
    """The culprits."""
    place: str | None
    """The line to look at, as `train.py:47`."""
    resolution: Resolution | None
    save_error: str | None = None
    """Why it is not in the state folder, if it is not."""


@dataclass(frozen=True)
class RunSummary:
    """The totals of one job. What was not measured is None."""

    duration_s: float
    steps: int | None
    lost_percent: float | None
    lost_to: tuple[int, ...]
    """The ranks that the others waited for. Empty if they took turns at being last."""
    longest_pause_s: float | None
    peak_memory: PeakMemory | None
    killed: bool
    """By --kill-on."""
    incidents: tuple[IncidentOutline, ...]
