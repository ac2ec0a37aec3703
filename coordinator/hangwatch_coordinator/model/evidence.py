"""What is known about a job at one moment. watch.proto describes the fields.

Times are on the coordinator's monotonic clock, and NEVER where the protocol has 0. These records
are not changed once built; they are not frozen only because that makes building them slower.
Incidents store them by field name: give a new field a default, and list a renamed one in
`incidents/evidence_file.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hangwatch_coordinator.model.attribution import FailedAttempt
from hangwatch_coordinator.model.desync import Suspicion
from hangwatch_coordinator.model.network import NetworkView
from hangwatch_coordinator.model.records import CallCounts, Marks, Record
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import Term
from hangwatch_coordinator.model.timing import Timing

NEVER = -1e12
SURVEYED_RANKS = 64
"""Where ranks are expected to be alike, as in their step, so many stand for all."""


class GpuActivity(Term):
    """What a GPU's readings show it to be doing."""

    NO_READING = "no_reading"
    IDLE = "idle"
    COMPUTING = "computing"
    SPINNING = "spinning"
    """Busy, with no memory traffic and low, flat power, as while NCCL waits."""
    LOST = "lost"


class OomVerdict(Term):
    """Whether the kernel's OOM killer ended a process."""

    UNREADABLE = "unreadable"
    NO = "no"
    LIKELY = "likely"
    CERTAIN = "certain"


@dataclass(slots=True)
class Thread:
    """One Python thread: its stack, what the kernel says of it, and when it last did what."""

    id: int
    name: str = ""
    stack: Stack | None = None
    state: str = ""
    wait_channel: str = ""
    system_call: str = ""
    target: str = ""
    ran_at: float = NEVER
    slept_at: float = NEVER
    busy_at: float = NEVER
    io_at: float = NEVER
    confirmed_at: float = NEVER
    frozen_since: float = NEVER
    place_since: float = NEVER
    awaits: tuple[int, ...] = ()
    peer: int | None = None

    @property
    def is_stopped(self) -> bool:
        """By a signal, a cgroup's freezer or a debugger."""
        return self.state in ("T", "t")


@dataclass(slots=True)
class LoopCounter:
    """An integer variable that may count steps."""

    function: str
    name: str
    value: int
    changed_at: float = NEVER
    rose: bool = False
    loop_variable: bool = False
    read_at: float = NEVER

    @property
    def known_at(self) -> float:
        """When it was last known to have its value."""
        return self.read_at if self.read_at > self.changed_at else self.changed_at


@dataclass(slots=True)
class Process:
    """A rank's process, or one of its descendants."""

    pid: int
    threads: tuple[Thread, ...]
    counters: tuple[LoopCounter, ...] = ()
    parent_pid: int = 0
    name: str = ""
    started_at: float = NEVER
    rss_bytes: int = 0
    own_bytes: int = 0
    busy_at: float = NEVER
    native_busy_at: float = NEVER
    io_at: float = NEVER
    traffic_at: float = NEVER
    stack_error: str = ""

    @property
    def main_thread(self) -> Thread:
        return self.threads[0]


@dataclass(slots=True)
class Xid:
    """An error that NVIDIA's driver logged."""

    code: int
    at: float


@dataclass(slots=True)
class Gpu:
    """The latest readings of one GPU."""

    uuid: str
    index: int
    activity: GpuActivity
    activity_since: float = NEVER
    active_at: float = NEVER
    utilization_percent: int | None = None
    memory_utilization_percent: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    error: str = ""
    xids: tuple[Xid, ...] = ()
    own_bytes: int = 0


@dataclass(slots=True)
class Exit:
    """How and when a process ended."""

    pid: int
    at: float
    code: int | None
    name: str = ""
    alone: bool = True
    oom: OomVerdict = OomVerdict.NO
    oom_proof: str = ""
    stack: Stack | None = None
    stack_at: float = NEVER
    own_bytes: int = 0
    stack_is_exact: bool = False

    @property
    def is_oom(self) -> bool:
        return self.oom in (OomVerdict.LIKELY, OomVerdict.CERTAIN)


@dataclass(slots=True)
class Failure:
    """An exception, as the probe saw it."""

    text: str
    at: float
    stack: Stack | None = None
    uncaught: bool = True
    cause: "Failure | None" = None
    raised_in: str = ""
    is_passed_on: bool = False
    raised_by: tuple[int, ...] = ()


@dataclass(slots=True)
class Snapshot:
    """What saved files tell about a rank at one moment, in place of the times of a live rank."""

    is_on_processor: bool = False
    times_dumped: int = 1
    has_moved: bool = False
    """Its dumps differ in the user's line or in a step counter."""
    has_stack_dump: bool = True
    is_in_call: bool = False
    """It had a collective, a send or a receive unfinished, or failed in one."""
    has_timed_out: bool = False
    has_lost_peer: bool = False
    is_unheard: bool = False
    """Nothing in the input is from the rank itself."""


@dataclass(slots=True)
class Rank:
    """One rank, with its process, children and GPUs."""

    rank: int
    node: str
    process: Process
    observed_at: float
    uid: str = ""
    children: Sequence[Process] = ()
    gpus: tuple[Gpu, ...] = ()
    collective_at: float = NEVER
    fabric_at: float = NEVER
    workers: int = 0
    workers_bytes: int = 0
    healthy_samples: int = 0
    visits: int = 0
    exit: Exit | None = None
    child_exits: tuple[Exit, ...] = ()
    failure: Failure | None = None
    native_stack: Stack | None = None
    silent: bool = False
    """Its agent has stopped reporting, so the rest is as it last was."""
    snapshot: Snapshot | None = None
    has_probe: bool = False
    call_counts: CallCounts | None = None
    record: Record | None = None
    record_error: str = ""
    gpu_error: str = ""
    calls_error: str = ""
    marks: Marks | None = None
    running_record: Record | None = None

    @property
    def uncaught(self) -> Failure | None:
        return self.failure if self.failure and self.failure.uncaught else None


@dataclass(slots=True)
class MemoryHolder:
    """A large process that is not the job's."""

    pid: int
    name: str
    bytes: int


@dataclass(slots=True)
class Memory:
    """The memory limit that a node's ranks are closest to, and its use."""

    scope: str
    limit_bytes: int
    used_bytes: int
    shm_size_bytes: int = 0
    shm_used_bytes: int = 0
    others: tuple[MemoryHolder, ...] = ()
    kills_group: bool = False


@dataclass(slots=True)
class HistoryPoint:
    """One moment in a node's history."""

    at: float
    used_bytes: int
    training: bool
    step: int | None
    values: Sequence[float]
    """Four for each rank: its bytes, its workers' bytes, GPU percent and watts (-1: unknown)."""
    steps_per_s: float | None = None
    """The job's rate at the time, from its `Pace`."""


@dataclass(slots=True)
class Node:
    """What the job's ranks on one node have in common."""

    name: str
    ranks: tuple[int, ...]
    """In the order of each point's values."""
    heard_at: float
    memory: Memory | None = None
    history: Sequence[HistoryPoint] = ()
    launcher_stack: Stack | None = None
    launcher_exit_code: int | None = None
    interrupted: bool = False
    killed: bool = False
    may_be_partial: bool = False
    silent: bool = False
    unheard_s: float = 0.0
    """How long a silent node may have lived on unheard, where agents report rarely."""
    interrupted_at: float = NEVER
    hangup_at: float = NEVER
    network: NetworkView | None = None


@dataclass(slots=True)
class Job:
    """All the evidence on one attempt of one job."""

    id: str
    name: str
    world_size: int
    ranks: Sequence[Rank]
    """Each number at most once. Ranks that no agent has reported are missing."""
    nodes: Sequence[Node] = ()
    attempt: int = 0
    known_since: float = NEVER
    deaths_after: float = NEVER
    """Workers that died before this have been reported, and the job has gone on."""
    resumed_at: float = NEVER
    """When it was last seen suspended. No wait counts from before that."""
    has_duplicates: bool = False
    is_snapshot: bool = False
    """Read from saved dumps: nothing is known about time."""
    timing: Timing = field(default_factory=Timing)
    has_open_hang: bool = False
    """A hang has been reported, and the job has not been seen to get over it."""
    suspicion: Suspicion | None = None
    launch: str = ""
    """An id that all attempts of its launch share."""
    earlier_failures: tuple[FailedAttempt, ...] = ()
    """Of the last few attempts before this one, the oldest first."""

    @property
    def is_suspended(self) -> bool:
        """Whether all living ranks that are heard from are stopped, as by a scheduler or Ctrl-Z."""
        living = (rank for rank in self.ranks if not (rank.exit or rank.silent))
        stopped = (rank.process.main_thread.state == "T" for rank in living)
        return next(stopped, False) and all(stopped)

    def missing_ranks(self) -> list[int]:
        if len(self.ranks) == self.world_size:
            return []
        return sorted(set(range(self.world_size)).difference(rank.rank for rank in self.ranks))
