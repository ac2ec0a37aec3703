"""The types of the JSON documents that hangwatch prints, stores and sends.

docs/formats.md says what each field means, and a test holds it against these types. They are plain
dictionaries at run time, so that the document of a huge job needs no conversion. A word such as a
`kind` is declared as `str`, because that is what JSON gives back. A pair that is declared as a
tuple comes back as a list.
"""

from typing import TypedDict

from hangwatch_coordinator.model.runs import RunTotalsDocument

FORMAT = 1
"""The format of an incident document. Adding a field does not change it."""


class _OptionalFrameFields(TypedDict, total=False):
    source: list[tuple[int, str]]
    edited: bool
    library_path: str


class FrameDocument(_OptionalFrameFields):
    """One call on a stack."""

    file: str
    line: int
    function: str


class ThreadDocument(TypedDict):
    """A thread or child process of a rank, other than the thread that trains."""

    role: str
    pid: int | None
    frames: list[FrameDocument]
    stack_age_s: float | None


class GpuRangeDocument(TypedDict):
    """The lowest and highest current readings among the GPUs of a stack group."""

    pictures: list[str]
    utilization_percent: tuple[int, int] | None
    power_watts: tuple[int, int] | None


class GroupDocument(TypedDict):
    """A stack group: the ranks that are at the same place in the code."""

    ranks: list[int]
    thread: str | None
    frames: list[FrameDocument]
    activity: str
    is_culprit: bool
    steps: tuple[int, int] | None
    step_age_s: float | None
    gpu: GpuRangeDocument | None
    stack_age_s: float | None
    stack_error: str | None
    waits_for: list[ThreadDocument]
    others: list[ThreadDocument]


class CulpritDocument(TypedDict):
    """A rank that an incident blames, and the line that it is at."""

    rank: int
    node: str | None
    pid: int | None
    file: str | None
    line: int | None
    function: str | None


class OriginDocument(FrameDocument):
    """The line at which some ranks of a deadlock parted from the rest."""

    ranks: list[int]


class CallDocument(TypedDict):
    """One side's call of one collective."""

    operation: str
    elements: int | None
    dtype: str | None
    file: str | None
    line: int | None
    thread: str | None
    is_finished: bool


class CollectiveDocument(TypedDict):
    """One collective, as each of two sides called it."""

    group: str
    sequence: int
    is_origin: bool
    calls: list[CallDocument | None]


class CollectivesDocument(TypedDict):
    """The table that sets the last collectives of a deadlock's two sides next to each other."""

    ranks: list[list[int]]
    rows: list[CollectiveDocument]


class WaitDocument(TypedDict):
    """The fact that one stack group waits for another. Both are positions in `groups`."""

    group: int
    for_group: int
    is_recorded: bool


class NodeRanksDocument(TypedDict):
    """The ranks that run on one node."""

    name: str
    ranks: list[int]


class RankHistoryDocument(TypedDict):
    """One rank's readings over time."""

    rank: int
    own_bytes: list[int | None]
    workers_bytes: list[int | None]
    gpu_percent: list[int | None]
    gpu_watts: list[int | None]


class HistoryDocument(TypedDict):
    """One node's readings over time. Each series has a value for each of `seconds`."""

    node: str
    scope: str | None
    limit_bytes: int | None
    seconds: list[float]
    used_bytes: list[int]
    steps: list[int | None]
    ranks: list[RankHistoryDocument]


class _OptionalTrackingFields(TypedDict, total=False):
    is_presumed_over: bool


class TrackingDocument(_OptionalTrackingFields):
    """What a restarted coordinator needs to recognise an incident's job, and its former owner."""

    processes: list[str]
    host: str
    pid: int


class AttributionFields(TypedDict):
    """Whose fault an incident is, and whether a retry will help."""

    fault_of: str
    retry: str
    suspect_nodes: list[str]


class IncidentHeading(AttributionFields):
    """The fields that name an incident and give its verdict."""

    id: str
    job: str
    job_name: str
    attempt: int
    world_size: int
    kind: str
    cause: str
    confidence: str
    summary: str
    opened_at: str
    closed_at: str | None
    resolution: str | None


class _OptionalIncidentFields(TypedDict, total=False):
    tracking: TrackingDocument
    ranks_numbered_by: str
    is_world_size_known: bool


class IncidentDocument(IncidentHeading, _OptionalIncidentFields):
    """An incident, as it is stored, printed and rendered."""

    format: int
    launch: str | None
    repeat_of: str | None
    paused_s: float | None
    limit_in_s: float | None
    untrusted_from_step: int | None
    untrusted_since: str | None
    lost_percent: float | None
    culprits: list[CulpritDocument]
    origin: OriginDocument | None
    collectives: CollectivesDocument | None
    observed: list[str]
    likely: list[str]
    next: list[str]
    groups: list[GroupDocument]
    waits: list[WaitDocument]
    nodes: list[NodeRanksDocument]
    history: list[HistoryDocument]


class HeaderDocument(IncidentHeading):
    """What a list shows of one incident, in a few hundred bytes whatever the size of its job."""

    opened_s: float
    """`opened_at` in seconds since the epoch. Ids hold a local time, so they sort unreliably."""
    culprit_ranks: str
    """The culprits as people read them: `0-4,6`."""
    culprit_place: str
    """The first culprit's `train.py:47`, or nothing."""
    culprit_nodes: list[str]
    node_count: int
    """How many nodes the job had."""
    launch: str | None


class SuspectNodeDocument(TypedDict):
    """A node that recent incidents point to."""

    name: str
    reason: str
    why: str
    jobs: int
    incidents: list[str]
    last_at: str


class AlertDocument(IncidentDocument):
    """An incident that has opened or closed, as --alert-command gets it."""

    event: str
    text: str
    folder: str | None
    report_url: str | None
    suppressed: int


class NothingFoundDocument(TypedDict):
    """What `analyze` read and looked for, when it found no fault."""

    files: int
    lines: int
    looked_for: list[str]
    observed: list[str]


class AnalysisDocument(TypedDict):
    """The answer of `analyze`."""

    incidents: list[IncidentDocument]
    nothing_found: NothingFoundDocument | None


class JobHeading(TypedDict):
    """The fields that name a job."""

    id: str
    name: str
    attempt: int
    world_size: int


class DumpDocument(JobHeading):
    """The aligned stacks of all ranks of a job, as `dump` takes them."""

    state: str
    groups: list[GroupDocument]
    notes: list[str]


class GpuDocument(TypedDict):
    """The latest readings of one GPU."""

    uuid: str | None
    index: int | None
    picture: str
    utilization_percent: int | None
    memory_utilization_percent: int | None
    power_watts: float | None
    memory_used_bytes: int | None
    age_s: float | None
    is_before_standstill: bool


class RankDocument(TypedDict):
    """One rank of a live job."""

    rank: int
    node: str
    pid: int
    activity: str
    step: int | None
    step_age_s: float | None
    phase: str | None
    wait_percent: float | None
    data_percent: float | None
    rss_bytes: int | None
    rss_age_s: float | None
    file: str | None
    line: int | None
    function: str | None
    stack_age_s: float | None
    stack_error: str | None
    calls_error: str | None
    gpu_error: str | None
    gpus: list[GpuDocument]


class NodeDocument(TypedDict):
    """One node of a live job."""

    name: str
    silent_for_s: float | None
    memory_scope: str | None
    memory_limit_bytes: int | None
    memory_used_bytes: int | None
    memory_age_s: float | None


class LossFields(TypedDict):
    """The fields that say how much of its time a job lost to waiting, and for which ranks."""

    lost_percent: float | None
    lost_to: list[int]


class PaceFields(LossFields):
    """The fields that say how fast a job goes now. Status, pages and metrics all show these."""

    steps_per_second: float | None
    steps_per_second_age_s: float | None
    data_percent: float | None


class WholeRunDocument(LossFields):
    """A job's steps and lost time since it began."""

    steps: int | None


class PeakMemoryDocument(TypedDict):
    """The closest that any node of a job came to its memory limit."""

    node: str
    scope: str
    used_bytes: int
    limit_bytes: int


class IncidentOutlineDocument(AttributionFields):
    """Enough of an incident to name it in one line of a run's summary."""

    id: str
    kind: str
    cause: str
    ranks: list[int]
    place: str | None
    resolution: str | None
    save_error: str | None


class RunSummaryDocument(WholeRunDocument):
    """The totals of a job's run, so far or at its end."""

    duration_s: float
    longest_pause_s: float | None
    peak_memory: PeakMemoryDocument | None
    killed: bool
    incidents: list[IncidentOutlineDocument]


class EndedRunDocument(RunSummaryDocument):
    """A run's summary with its job's id and name, for an agent whose ranks have ended."""

    id: str
    name: str
    run: RunTotalsDocument | None
    """The totals of all attempts so far. None only before the job's first review is complete."""


class JobDocument(JobHeading, PaceFields):
    """The present state of a live job."""

    state: str
    summary: str | None
    paused_s: float | None
    waited_for: list[int]
    memory_warning: str | None
    slow_warning: str | None
    timeout_warning: str | None
    desync_warning: str | None
    step_name: str | None
    whole_run: WholeRunDocument
    incidents: list[str]
    nodes: list[NodeDocument]
    ranks: list[RankDocument]


class StatusDocument(JobDocument):
    """A live job as `status --json` prints it: its present state, and the run so far."""

    run_summary: RunSummaryDocument


class PlaceFields(TypedDict):
    """The fields that name a place in a profile: a line, and the library call that it is in."""

    file: str | None
    line: int | None
    function: str | None
    source: str | None
    call: str | None
    wait: str | None


class PlaceDocument(PlaceFields):
    """The share of their time that a job's ranks spend at one place."""

    percent: float
    least_percent: float
    most_percent: float


class DifferenceDocument(PlaceFields):
    """A place at which some ranks spend another share of their time than the rest."""

    role: str
    ranks: list[int]
    percent: float
    others_percent: float


class ProfiledRankDocument(TypedDict):
    """How well one rank was sampled, and how much it waited."""

    rank: int
    node: str
    samples: int
    workers: int
    collective_percent: float | None
    data_percent: float | None
    error: str | None


class ProfileHeading(JobHeading, LossFields):
    """The fields of a profile that do not come from its samples."""

    duration_s: float


class ProfileDocument(ProfileHeading):
    """Where a job's time goes, and where its ranks differ."""

    verdict: str
    summary: str
    differences: list[DifferenceDocument]
    places: list[PlaceDocument]
    worker_places: list[PlaceDocument]
    ranks: list[ProfiledRankDocument]
    notes: list[str]


class FlameFrameDocument(TypedDict):
    """One frame of a flame graph. A thread's name is a frame with nothing but a `function`."""

    function: str
    file: str
    line: int
    place: str
    source: str
    package: str


class FlameViewDocument(TypedDict):
    """The flame graphs of some ranks."""

    title: str
    roles: dict[str, list[tuple[int, float]]]
    """For each role of thread: the positions of calls in `calls`, and the seconds in each."""


class FlameGraphDocument(TypedDict):
    """A profile's whole stacks, from which its flame graph and its speedscope file are made."""

    frames: list[FlameFrameDocument]
    calls: list[tuple[int, int]]
    """For each call, the position of its caller, or -1, and that of its frame."""
    views: list[FlameViewDocument]
    """The view to show first comes first."""
    whole: int
    """The position of the view that has all ranks."""
