"""Where the time of a job's ranks goes. timing.proto describes the fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Cause, Wait


@dataclass(slots=True)
class TimeUse:
    """The shares of a stretch of one rank's time."""

    span_s: float
    waiting: float
    loading: float = 0.0
    collecting: float = 0.0
    wait_error: float = 0.0
    work_error: float = 0.0


@dataclass(slots=True)
class GpuUse:
    """The means of one GPU's readings over a stretch of time."""

    busy: float
    clock_mhz: float = 0.0
    throttled: float = 0.0
    throttle_reasons: int = 0
    power_limit_watts: float = 0.0


@dataclass(slots=True)
class RankTime:
    """Where one rank's time has gone."""

    rank: int
    use: TimeUse | None = None
    gpu: GpuUse | None = None


@dataclass(slots=True)
class SampledStack:
    """A stack that stands for a share of a thread's samples."""

    stack: Stack
    share: float
    is_wait: bool = False


@dataclass(slots=True)
class KernelShare:
    """A share of the looks at what a thread sleeps on."""

    share: float
    state: str = ""
    wait_channel: str = ""
    system_call: str = ""
    target: str = ""


@dataclass(slots=True)
class RankSamples:
    """What some seconds of one rank's stack samples show."""

    rank: int
    use: TimeUse
    gpu: GpuUse | None = None
    queued: float = 0.0
    stacks: Sequence[SampledStack] = ()
    worker_stacks: Sequence[SampledStack] = ()
    kernel: Sequence[KernelShare] = ()
    worker_pid: int = 0
    early: TimeUse | None = None
    """Its shares when the job was first measured."""


@dataclass(slots=True)
class Comparison:
    """The samples of a few ranks, suspects and peers, taken at the same time."""

    at: float
    ranks: Sequence[RankSamples]
    suspects: tuple[int, ...] = ()
    """All ranks that then looked slow, sampled or not."""
    steps_per_second: float | None = None
    rate_falls: tuple[float, ...] = ()
    """The shares by which the job's rate of calls has suddenly fallen to what it was then."""


class SampleBatch(NamedTuple):
    """Successive samples of one rank: for each its seconds, its stack and what that waits for."""

    rank: int
    ended_at: float
    samples: Sequence[tuple[float, Stack, Wait]]


class Sample(NamedTuple):
    """One sample of a rank, which stands for some seconds up to a moment of its job's life."""

    end_s: float
    seconds: float
    stack: Stack
    wait: Wait


@dataclass(slots=True)
class StepTime:
    """How fast a job trained over some time, and how much of that time it waited."""

    seconds: float
    calls_per_second: float
    waiting: float
    """The share that went to data, files, sockets and transfers."""
    at_line: float
    """The share of the waiting line that has grown most."""
    steps_per_second: float | None


@dataclass(slots=True)
class PaceFall:
    """A time in which a whole job has been slower than before, because it waits more."""

    since: float
    """The moment at which it fell."""
    age_s: float
    """How long the job had run by then."""
    measured_at: float
    before: StepTime
    after: StepTime
    cause: Cause
    stack: Stack | None
    """Where the waiting has grown most."""


@dataclass(slots=True)
class Timing:
    """All the evidence on one job's pace."""

    times: Sequence[RankTime] = ()
    comparisons: Sequence[Comparison] = ()
    """The comparisons that last showed a rank to be slow, until later ones clear it."""
    fall: PaceFall | None = None


@dataclass(frozen=True)
class Balance:
    """How much of a job's time goes to waiting, and for whom."""

    lost: float | None = None
    """A share of the wall time. None if that is not known."""
    laggards: tuple[int, ...] = ()
    """The ranks that the rest wait for, the slowest first. Empty if they take turns."""


@dataclass(frozen=True)
class Pace:
    """How fast a job goes, lately and over its whole run. What is not known is None."""

    balance: Balance = Balance()
    """The present loss. While a slow incident is open, it is that incident's."""
    steps_per_second: float | None = None
    steps: int | None = None
    whole_run: Balance = Balance()
    measured_at: float | None = None
    """When the step was read that `steps_per_second` ends with."""
    loading: float | None = None
    """The share of its time that the median rank has lately spent in torch's DataLoader."""
