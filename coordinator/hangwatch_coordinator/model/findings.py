"""What diagnosis finds. A finding holds facts, and `explain` puts them into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from hangwatch_coordinator.model.advice import StallCause
from hangwatch_coordinator.model.assessment import Assessment, StackGroup, StepKey
from hangwatch_coordinator.model.collectives import (
    Departure,
    Drift,
    GroupConflict,
    KeyDifference,
    MadeCall,
    MatchedCollective,
    Origin,
    UnmatchedTransfer,
)
from hangwatch_coordinator.model.desync import Offset
from hangwatch_coordinator.model.evidence import (
    Exit,
    Failure,
    HistoryPoint,
    Job,
    Memory,
    Node,
    Rank,
)
from hangwatch_coordinator.model.network import Cut, NotStarted
from hangwatch_coordinator.model.records import Call, Group
from hangwatch_coordinator.model.runs import Outcome
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.model.terms import WARNINGS, Cause, Confidence, Kind, Reason, State
from hangwatch_coordinator.model.thresholds import Threshold, Thresholds
from hangwatch_coordinator.model.timing import PaceFall, RankSamples
from hangwatch_coordinator.model.waits import WaitGraph


class Culprit(NamedTuple):
    """A rank that is blamed, and its line."""

    rank: Rank
    pid: int
    """Of the process that is stuck or died, which may be a worker."""
    frame: Frame | None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that is wrong with a job. Each subclass adds the facts of its sort."""

    kind: Kind
    cause: Cause
    confidence: Confidence
    culprits: tuple[Culprit, ...]
    since: float
    is_due: bool = True
    """False while it has not lasted long enough to be an incident."""
    node: Node | None = None
    """Whose memory the report should show."""

    @property
    def blamed(self) -> list[int]:
        return sorted(culprit.rank.rank for culprit in self.culprits)


@dataclass(frozen=True, kw_only=True)
class Hang(Finding):
    """A job that stands still."""

    threshold: Threshold
    """The one that decides when it is due."""
    suspects: Sequence[Assessment]
    """In the order of `culprits`."""
    waiting: Sequence[Assessment]


@dataclass(frozen=True, kw_only=True)
class MutualWait(Hang):
    """Ranks wait for one another, or for a link between them."""

    sides: Sequence[StackGroup]
    """The ranks at the root of the wait, by call. The largest is first."""
    collectives: Sequence[MatchedCollective] = ()
    transfers: Sequence[UnmatchedTransfer] = ()
    reasons: Sequence[Reason] = ()
    departure: Departure | None = None
    drift: Drift | None = None
    key: KeyDifference | None = None
    conflict: GroupConflict | None = None
    origin: Origin | None = None
    cut: Cut | None = None
    not_started: NotStarted | None = None


@dataclass(frozen=True, kw_only=True)
class Stall(Hang):
    """Some ranks are blocked, busy or out of sight, and any others wait."""

    stall_cause: StallCause
    blocked: Sequence[Assessment] = ()
    gone: Sequence[Assessment] = ()
    unknown: Sequence[Assessment] = ()
    has_advanced: bool = False
    """The suspects are busy, and have got further through a loop during this pause."""


@dataclass(frozen=True, kw_only=True)
class NearTimeout(Finding):
    """Ranks wait for one that advances, and their call is about to time out."""

    suspects: Sequence[Assessment]
    waiting: Sequence[Assessment]
    timeout_s: float
    is_timeout_known: bool
    """If not, it is torch's default."""
    seconds_left: float


@dataclass(frozen=True, kw_only=True)
class NoHangShown(Finding):
    """The answer for saved dumps in which no rank stays in a known wait."""


@dataclass(frozen=True, kw_only=True)
class Death(Finding):
    """The first failure of a job."""

    failed_later: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Crash(Death):
    """A rank or its DataLoader worker ended with a signal or a bad or unknown status."""

    exit: Exit
    is_worker: bool
    memory: Memory | None
    peer_calls: Sequence[MadeCall] = ()
    """The last collective of the other ranks, if it died inside one."""


@dataclass(frozen=True, kw_only=True)
class UncaughtException(Death):
    """A rank raised an exception, which the probe saw."""

    failure: Failure
    """The one to fix. It may have led to the one that ended the rank."""
    led_to: Failure | None = None
    alike: Sequence[int] = ()
    """The other ranks that raised the same by themselves."""
    passed_to: Sequence[int] = ()
    """The ranks on which a library raised it again."""
    as_early: Sequence[int] = ()
    """The ranks that raised something else, too close in time to be put in order."""


@dataclass(frozen=True, kw_only=True)
class Hangup(Death):
    """SIGHUP ended the job, as when its terminal closes. No rank is to blame."""

    struck: Sequence[Rank]


@dataclass(frozen=True, kw_only=True)
class UnseenFailure(Death):
    """The launcher stopped the ranks that are known and failed, though none of them had."""

    launcher_exit_code: int


@dataclass(frozen=True, kw_only=True)
class EarlyExit(Death):
    """Ranks exited cleanly before the others were done, which then failed."""

    first_failed: Rank


@dataclass(frozen=True, kw_only=True)
class NodeLoss(Death):
    """A node fell silent just before a rank elsewhere failed."""

    node: Node
    first_failed: Rank


class MemoryPattern(Enum):
    """How memory came to run out."""

    PER_STEP = auto()
    IN_WORKERS = auto()
    SPIKE = auto()
    LIMIT_TOO_LOW = auto()
    OTHER_PROCESS = auto()
    OUTSIDE_THE_RANKS = auto()
    """It grows, but not in the ranks or their workers."""


class MemoryShare(NamedTuple):
    """How much one rank holds, or has gained."""

    rank: int
    own_bytes: float
    workers_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.own_bytes + self.workers_bytes


class MemoryGain(NamedTuple):
    """How much the culprits' memory grew before a kill, in all."""

    total_bytes: float
    over_s: float
    steps_per_s: float | None


@dataclass(frozen=True, kw_only=True)
class OomKill(Death):
    """The kernel killed a process for host memory. The culprits are the ranks that took it."""

    node: Node
    victim: Rank
    killed: Exit | None
    """None if the kill took the agent too, and is only inferred."""
    pattern: MemoryPattern
    in_workers: bool
    held: Sequence[MemoryShare] = ()
    """By each rank of the node at the last reading, the largest first."""
    stands_out: bool = False
    """The largest held clearly more than any other."""
    gain: MemoryGain | None = None
    free_bytes: int = 0
    """At the last reading, if so much that only a sudden allocation explains the kill."""


@dataclass(frozen=True, kw_only=True)
class MemoryGrowth(Finding):
    """Host memory rises evenly toward a limit."""

    node: Node
    memory: Memory
    pattern: MemoryPattern
    first: HistoryPoint
    last: HistoryPoint
    bytes_per_s: float
    steps_per_s: float | None
    seconds_left: float


@dataclass(frozen=True, kw_only=True)
class Slowdown(Finding):
    """Step after step, the job waits for the same rank, or for the ranks of one node."""

    lost: float
    """The share of the wall time that the job would save if they were like their peers."""
    measured_at: float
    own: Sequence[RankSamples]
    """The samples of the slowest."""
    peers: Sequence[RankSamples]
    stack: Stack | None
    """Where it spends the extra time."""
    worker_stack: Stack | None
    is_one_line: bool
    line_share: float
    """Of its time, on that stack's line or else in its function."""
    peers_line_share: float
    target: str


@dataclass(frozen=True, kw_only=True)
class JobSlowdown(Finding):
    """All ranks have become slower than they were, because they wait more. None is to blame."""

    lost: float
    """The share of its earlier rate that the job has lost."""
    measured_at: float
    fall: PaceFall


@dataclass(frozen=True, kw_only=True)
class Desync(Finding):
    """A job that runs on with wrong results."""

    step: int | None
    """The first whose results are not to be trusted."""
    is_dated: bool
    """The job is known to have been sound until `since`."""
    origin: Origin | None


@dataclass(frozen=True, kw_only=True)
class Mispairing(Desync):
    """An extra or a skipped call has paired up with the other ranks' next one."""

    offset: Offset
    group: Group
    sequence: int
    """Of the first collective that is known to have paired different lines."""
    calls: tuple[Call, Call]
    """What it paired: the call of the offset's ranks, and that of the rest."""
    count: int
    """How many such collectives the records hold."""
    is_extra: bool
    """The culprits made a call too many. Otherwise they left one out."""


@dataclass(frozen=True, kw_only=True)
class ShiftedSteps(Desync):
    """Each collective pairs the same line of different steps, as after a skipped step."""

    offset: Offset
    site: Stack
    """Where the loop makes its largest call."""
    last_step: int | None
    """The step by which the ranks had parted."""
    reaches_back: bool
    """The records hold the time when the ranks were in step."""


@dataclass(frozen=True, kw_only=True)
class Bypass(Desync):
    """The ranks train a model without calling its DDP wrapper, so nothing is reduced."""

    recorded: Sequence[int]
    """The ranks whose records show it."""


@dataclass(frozen=True)
class Diagnosis:
    """All that is concluded about one job at one moment, with what it was concluded from."""

    job: Job
    thresholds: Thresholds
    now: float
    state: State
    assessments: Sequence[Assessment]
    findings: tuple[Finding, ...]
    step_key: StepKey | None
    stuck_since: float | None
    """When the longest of the present waits began."""
    is_over: bool
    outcome: Outcome
    """How the job has ended. If it is not over, how it counts should no more be seen of it."""
    wanted_records: Sequence[int] = ()
    """The ranks whose Flight Recorder should be read now."""
    waits: WaitGraph = field(default_factory=WaitGraph)

    @property
    def fault(self) -> Finding | None:
        """The hang, due or not, or the death."""
        return next((each for each in self.findings if each.kind not in WARNINGS), None)

    @property
    def growth(self) -> MemoryGrowth | None:
        return next((each for each in self.findings if isinstance(each, MemoryGrowth)), None)

    @property
    def near_timeout(self) -> NearTimeout | None:
        return next((each for each in self.findings if isinstance(each, NearTimeout)), None)

    @property
    def desync(self) -> Desync | None:
        return next((each for each in self.findings if isinstance(each, Desync)), None)

    @property
    def any_slowdown(self) -> Finding | None:
        """The slow ranks, or else the job that has slowed as a whole."""
        return next((each for each in self.findings if each.kind is Kind.SLOW), None)

    @property
    def slowdown(self) -> Slowdown | None:
        return next((each for each in self.findings if isinstance(each, Slowdown)), None)
