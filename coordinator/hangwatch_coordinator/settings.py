"""What can be chosen about a coordinator."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hangwatch_coordinator.evidence import Thresholds
from hangwatch_coordinator.store import KEPT_INCIDENTS
from hangwatch_proto.address import Address


@dataclass(frozen=True)
class Policy:
    thresholds: Thresholds = field(default_factory=Thresholds)
    kill_on: Literal["deadlock", "stall"] | None = None
    """`stall` covers deadlocks too."""
    kill_after_s: float = 120.0
    partial_job_hint: str = ""
    """What to tell an agent whose job has ranks that no agent reports."""


@dataclass(frozen=True)
class Settings:
    listen: Address
    state_dir: Path
    policy: Policy = field(default_factory=Policy)
    advertise: str = ""
    """The host by which others reach it, if that is not the one it listens on."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    kept_incidents: int = KEPT_INCIDENTS
    is_private: bool = False
    """It serves only the agent in its own process, so it can do without a token file."""
