"""What is known about a job at one moment. watch.proto describes the fields.

Times are on the coordinator's monotonic clock, and NEVER where the protocol has 0. These records
are not changed once built; they are not frozen only because that makes building them slower.
Incidents store them by field name, so a field may be added, with a default, but never renamed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hangwatch_coordinator.stacks import Stack

NEVER = -1e12

Picture = Literal["no_reading", "idle", "computing", "spinning", "lost"]
OomVerdict = Literal["unreadable", "no", "likely", "certain"]


@dataclass(slots=True)
class Thread:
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


@dataclass(slots=True)
class Counter:
    function: str
    name: str
    value: int
    changed_at: float = NEVER
    rose: bool = False
    loop_variable: bool = False


@dataclass(slots=True)
class Process:
    pid: int
    threads: tuple[Thread, ...]
    counters: tuple[Counter, ...] = ()
    parent_pid: int = 0
    name: str = ""
    started_at: float = NEVER
    rss_bytes: int = 0
    own_bytes: int = 0
    busy_at: float = NEVER
    native_busy_at: float = NEVER
    io_at: float = NEVER
    traffic_at: float = NEVER
    retransmitting_to: str = ""
    stack_error: str = ""


@dataclass(slots=True)
class Xid:
    code: int
    at: float


@dataclass(slots=True)
class Gpu:
    uuid: str
    index: int
    picture: Picture
    picture_since: float = NEVER
    active_at: float = NEVER
    utilization_percent: int | None = None
    memory_utilization_percent: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    error: str = ""
    xids: tuple[Xid, ...] = ()


@dataclass(slots=True)
class Exit:
    pid: int
    at: float
    code: int | None
    name: str = ""
    alone: bool = True
    oom: OomVerdict = "no"
    oom_proof: str = ""
    stack: Stack | None = None
    stack_at: float = NEVER
    own_bytes: int = 0

    @property
    def is_oom(self) -> bool:
        return self.oom in ("likely", "certain")


@dataclass(slots=True)
class Failure:
    text: str
    at: float
    stack: Stack | None = None
    uncaught: bool = True


@dataclass(slots=True)
class Collective:
    group: str
    sequence: int
    operation: str
    shape: str
    pending: bool
    last_sequence: int


@dataclass(slots=True)
class Rank:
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
    collectives: tuple[Collective, ...] = ()
    native_stack: Stack | None = None
    silent: bool = False
    """Its agent has stopped reporting, so the rest is as it last was."""


@dataclass(slots=True)
class Holder:
    pid: int
    name: str
    bytes: int


@dataclass(slots=True)
class Memory:
    scope: str
    limit_bytes: int
    used_bytes: int
    shm_size_bytes: int = 0
    shm_used_bytes: int = 0
    others: tuple[Holder, ...] = ()
    kills_group: bool = False


@dataclass(slots=True)
class Point:
    """One moment in a part's history."""

    at: float
    used_bytes: int
    training: bool
    step: int | None
    values: Sequence[float]
    """Four for each rank: its bytes, its workers' bytes, GPU percent and watts (-1: unknown)."""


@dataclass(slots=True)
class Part:
    """What the job's ranks on one node have in common."""

    node: str
    ranks: tuple[int, ...]
    """In the order of each point's values."""
    heard_at: float
    memory: Memory | None = None
    history: Sequence[Point] = ()
    launcher_stack: Stack | None = None
    launcher_exit_code: int | None = None
    interrupted: bool = False
    killed: bool = False
    may_be_partial: bool = False
    silent: bool = False


@dataclass(slots=True)
class Job:
    id: str
    name: str
    world_size: int
    ranks: Sequence[Rank]
    """Each number at most once. Ranks that no agent has reported are missing."""
    parts: Sequence[Part] = ()
    attempt: int = 0
    known_since: float = NEVER
    deaths_after: float = NEVER
    """Workers that died before this have been reported, and the job has gone on."""
    has_duplicates: bool = False
    is_snapshot: bool = False
    """Read from saved dumps: nothing is known about time."""


@dataclass(frozen=True)
class Thresholds:
    confirm_after_s: float = 4.0
    stall_after_s: float = 30.0
    busy_after_s: float = 480.0
