from hangwatch_proto import stacks_pb2 as _stacks_pb2
from hangwatch_proto import timing_pb2 as _timing_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Query(_message.Message):
    __slots__ = ("subject", "native", "rendered")
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    NATIVE_FIELD_NUMBER: _ClassVar[int]
    RENDERED_FIELD_NUMBER: _ClassVar[int]
    subject: str
    native: bool
    rendered: bool
    def __init__(self, subject: _Optional[str] = ..., native: bool = ..., rendered: bool = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("acknowledged", "heartbeat_interval_s", "needs_no_heartbeat", "dump", "kill", "notice", "report", "records", "profile", "run_summary", "samples", "hung_part", "verdict")
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    NEEDS_NO_HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    DUMP_FIELD_NUMBER: _ClassVar[int]
    KILL_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    RUN_SUMMARY_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    HUNG_PART_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    acknowledged: int
    heartbeat_interval_s: float
    needs_no_heartbeat: bool
    dump: DumpRequest
    kill: KillRequest
    notice: str
    report: str
    records: _containers.RepeatedCompositeFieldContainer[RecordRequest]
    profile: ProfileRequest
    run_summary: str
    samples: _timing_pb2.SampleRequest
    hung_part: str
    verdict: Verdict
    def __init__(self, acknowledged: _Optional[int] = ..., heartbeat_interval_s: _Optional[float] = ..., needs_no_heartbeat: bool = ..., dump: _Optional[_Union[DumpRequest, _Mapping]] = ..., kill: _Optional[_Union[KillRequest, _Mapping]] = ..., notice: _Optional[str] = ..., report: _Optional[str] = ..., records: _Optional[_Iterable[_Union[RecordRequest, _Mapping]]] = ..., profile: _Optional[_Union[ProfileRequest, _Mapping]] = ..., run_summary: _Optional[str] = ..., samples: _Optional[_Union[_timing_pb2.SampleRequest, _Mapping]] = ..., hung_part: _Optional[str] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("part", "text", "is_hopeless")
    PART_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IS_HOPELESS_FIELD_NUMBER: _ClassVar[int]
    part: str
    text: str
    is_hopeless: bool
    def __init__(self, part: _Optional[str] = ..., text: _Optional[str] = ..., is_hopeless: bool = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("id", "parts", "duration_s")
    ID_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    id: int
    parts: _containers.RepeatedScalarFieldContainer[str]
    duration_s: float
    def __init__(self, id: _Optional[int] = ..., parts: _Optional[_Iterable[str]] = ..., duration_s: _Optional[float] = ...) -> None: ...

class RecordRequest(_message.Message):
    __slots__ = ("part", "ranks", "while_running")
    PART_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WHILE_RUNNING_FIELD_NUMBER: _ClassVar[int]
    part: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    while_running: bool
    def __init__(self, part: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ..., while_running: bool = ...) -> None: ...

class DumpRequest(_message.Message):
    __slots__ = ("id", "parts", "native")
    ID_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    NATIVE_FIELD_NUMBER: _ClassVar[int]
    id: int
    parts: _containers.RepeatedScalarFieldContainer[str]
    native: bool
    def __init__(self, id: _Optional[int] = ..., parts: _Optional[_Iterable[str]] = ..., native: bool = ...) -> None: ...

class KillRequest(_message.Message):
    __slots__ = ("part", "still_for_s")
    PART_FIELD_NUMBER: _ClassVar[int]
    STILL_FOR_S_FIELD_NUMBER: _ClassVar[int]
    part: str
    still_for_s: float
    def __init__(self, part: _Optional[str] = ..., still_for_s: _Optional[float] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("node", "clock", "sequence", "parts", "stacks", "forget_stacks", "answers_dump", "allows_native", "allows_kill", "records", "timings")
    NODE_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    FORGET_STACKS_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_DUMP_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_NATIVE_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_KILL_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    node: str
    clock: float
    sequence: int
    parts: _containers.RepeatedCompositeFieldContainer[JobPart]
    stacks: _containers.RepeatedCompositeFieldContainer[_stacks_pb2.Stack]
    forget_stacks: bool
    answers_dump: int
    allows_native: bool
    allows_kill: bool
    records: _containers.RepeatedCompositeFieldContainer[Record]
    timings: _containers.RepeatedCompositeFieldContainer[_timing_pb2.PartTiming]
    def __init__(self, node: _Optional[str] = ..., clock: _Optional[float] = ..., sequence: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[JobPart, _Mapping]]] = ..., stacks: _Optional[_Iterable[_Union[_stacks_pb2.Stack, _Mapping]]] = ..., forget_stacks: bool = ..., answers_dump: _Optional[int] = ..., allows_native: bool = ..., allows_kill: bool = ..., records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ..., timings: _Optional[_Iterable[_Union[_timing_pb2.PartTiming, _Mapping]]] = ...) -> None: ...

class JobPart(_message.Message):
    __slots__ = ("key", "identity", "master_names", "name", "attempt", "world_size", "ranks", "memory", "launcher", "fabric_at", "killed", "may_be_partial", "network")
    KEY_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    MASTER_NAMES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    LAUNCHER_FIELD_NUMBER: _ClassVar[int]
    FABRIC_AT_FIELD_NUMBER: _ClassVar[int]
    KILLED_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    key: str
    identity: str
    master_names: _containers.RepeatedScalarFieldContainer[str]
    name: str
    attempt: int
    world_size: int
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    memory: Memory
    launcher: Launcher
    fabric_at: float
    killed: bool
    may_be_partial: bool
    network: NetworkView
    def __init__(self, key: _Optional[str] = ..., identity: _Optional[str] = ..., master_names: _Optional[_Iterable[str]] = ..., name: _Optional[str] = ..., attempt: _Optional[int] = ..., world_size: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., memory: _Optional[_Union[Memory, _Mapping]] = ..., launcher: _Optional[_Union[Launcher, _Mapping]] = ..., fabric_at: _Optional[float] = ..., killed: bool = ..., may_be_partial: bool = ..., network: _Optional[_Union[NetworkView, _Mapping]] = ...) -> None: ...

class NetworkView(_message.Message):
    __slots__ = ("addresses", "routes", "down_ports")
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    DOWN_PORTS_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    routes: _containers.RepeatedCompositeFieldContainer[Route]
    down_ports: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, addresses: _Optional[_Iterable[str]] = ..., routes: _Optional[_Iterable[_Union[Route, _Mapping]]] = ..., down_ports: _Optional[_Iterable[str]] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("local", "peer", "unanswered_since", "sent_at", "answered_at", "is_connecting")
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_SINCE_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_AT_FIELD_NUMBER: _ClassVar[int]
    IS_CONNECTING_FIELD_NUMBER: _ClassVar[int]
    local: str
    peer: str
    unanswered_since: float
    sent_at: float
    answered_at: float
    is_connecting: bool
    def __init__(self, local: _Optional[str] = ..., peer: _Optional[str] = ..., unanswered_since: _Optional[float] = ..., sent_at: _Optional[float] = ..., answered_at: _Optional[float] = ..., is_connecting: bool = ...) -> None: ...

class Launcher(_message.Message):
    __slots__ = ("stack", "interrupted", "exit_code", "interrupted_at", "hangup_at", "id")
    STACK_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_AT_FIELD_NUMBER: _ClassVar[int]
    HANGUP_AT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    stack: int
    interrupted: bool
    exit_code: int
    interrupted_at: float
    hangup_at: float
    id: str
    def __init__(self, stack: _Optional[int] = ..., interrupted: bool = ..., exit_code: _Optional[int] = ..., interrupted_at: _Optional[float] = ..., hangup_at: _Optional[float] = ..., id: _Optional[str] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("rank", "uid", "observed_at", "process", "children", "gpus", "collective_at", "workers_bytes", "workers", "healthy_samples", "visits", "exit", "child_exits", "failure", "native_stack", "started_at", "call_counts", "record", "record_error", "has_probe", "gpu_error", "calls_error", "marks", "running_record")
    RANK_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_AT_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_AT_FIELD_NUMBER: _ClassVar[int]
    WORKERS_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    VISITS_FIELD_NUMBER: _ClassVar[int]
    EXIT_FIELD_NUMBER: _ClassVar[int]
    CHILD_EXITS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    NATIVE_STACK_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    CALL_COUNTS_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    RECORD_ERROR_FIELD_NUMBER: _ClassVar[int]
    HAS_PROBE_FIELD_NUMBER: _ClassVar[int]
    GPU_ERROR_FIELD_NUMBER: _ClassVar[int]
    CALLS_ERROR_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_RECORD_FIELD_NUMBER: _ClassVar[int]
    rank: int
    uid: str
    observed_at: float
    process: Process
    children: _containers.RepeatedCompositeFieldContainer[Process]
    gpus: _containers.RepeatedCompositeFieldContainer[Gpu]
    collective_at: float
    workers_bytes: int
    workers: int
    healthy_samples: int
    visits: int
    exit: Exit
    child_exits: _containers.RepeatedCompositeFieldContainer[Exit]
    failure: Failure
    native_stack: int
    started_at: float
    call_counts: CallCounts
    record: int
    record_error: str
    has_probe: bool
    gpu_error: str
    calls_error: str
    marks: Marks
    running_record: int
    def __init__(self, rank: _Optional[int] = ..., uid: _Optional[str] = ..., observed_at: _Optional[float] = ..., process: _Optional[_Union[Process, _Mapping]] = ..., children: _Optional[_Iterable[_Union[Process, _Mapping]]] = ..., gpus: _Optional[_Iterable[_Union[Gpu, _Mapping]]] = ..., collective_at: _Optional[float] = ..., workers_bytes: _Optional[int] = ..., workers: _Optional[int] = ..., healthy_samples: _Optional[int] = ..., visits: _Optional[int] = ..., exit: _Optional[_Union[Exit, _Mapping]] = ..., child_exits: _Optional[_Iterable[_Union[Exit, _Mapping]]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., native_stack: _Optional[int] = ..., started_at: _Optional[float] = ..., call_counts: _Optional[_Union[CallCounts, _Mapping]] = ..., record: _Optional[int] = ..., record_error: _Optional[str] = ..., has_probe: bool = ..., gpu_error: _Optional[str] = ..., calls_error: _Optional[str] = ..., marks: _Optional[_Union[Marks, _Mapping]] = ..., running_record: _Optional[int] = ...) -> None: ...

class Marks(_message.Message):
    __slots__ = ("keys", "issued", "ages_ms", "at", "steps", "total")
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ISSUED_FIELD_NUMBER: _ClassVar[int]
    AGES_MS_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    issued: _containers.RepeatedScalarFieldContainer[int]
    ages_ms: _containers.RepeatedScalarFieldContainer[int]
    at: float
    steps: _containers.ScalarMap[str, int]
    total: int
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., issued: _Optional[_Iterable[int]] = ..., ages_ms: _Optional[_Iterable[int]] = ..., at: _Optional[float] = ..., steps: _Optional[_Mapping[str, int]] = ..., total: _Optional[int] = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("pid", "parent_pid", "name", "started_at", "rss_bytes", "own_bytes", "threads", "counters", "busy_at", "native_busy_at", "io_at", "traffic_at", "stack_error")
    PID_FIELD_NUMBER: _ClassVar[int]
    PARENT_PID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    RSS_BYTES_FIELD_NUMBER: _ClassVar[int]
    OWN_BYTES_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    BUSY_AT_FIELD_NUMBER: _ClassVar[int]
    NATIVE_BUSY_AT_FIELD_NUMBER: _ClassVar[int]
    IO_AT_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_AT_FIELD_NUMBER: _ClassVar[int]
    STACK_ERROR_FIELD_NUMBER: _ClassVar[int]
    pid: int
    parent_pid: int
    name: str
    started_at: float
    rss_bytes: int
    own_bytes: int
    threads: _containers.RepeatedCompositeFieldContainer[Thread]
    counters: _containers.RepeatedCompositeFieldContainer[Counter]
    busy_at: float
    native_busy_at: float
    io_at: float
    traffic_at: float
    stack_error: str
    def __init__(self, pid: _Optional[int] = ..., parent_pid: _Optional[int] = ..., name: _Optional[str] = ..., started_at: _Optional[float] = ..., rss_bytes: _Optional[int] = ..., own_bytes: _Optional[int] = ..., threads: _Optional[_Iterable[_Union[Thread, _Mapping]]] = ..., counters: _Optional[_Iterable[_Union[Counter, _Mapping]]] = ..., busy_at: _Optional[float] = ..., native_busy_at: _Optional[float] = ..., io_at: _Optional[float] = ..., traffic_at: _Optional[float] = ..., stack_error: _Optional[str] = ...) -> None: ...

class Thread(_message.Message):
    __slots__ = ("id", "name", "stack", "state", "wait_channel", "system_call", "target", "ran_at", "busy_at", "io_at", "confirmed_at", "frozen_since", "place_since", "slept_at", "awaits", "peer")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    WAIT_CHANNEL_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_CALL_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    RAN_AT_FIELD_NUMBER: _ClassVar[int]
    BUSY_AT_FIELD_NUMBER: _ClassVar[int]
    IO_AT_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_AT_FIELD_NUMBER: _ClassVar[int]
    FROZEN_SINCE_FIELD_NUMBER: _ClassVar[int]
    PLACE_SINCE_FIELD_NUMBER: _ClassVar[int]
    SLEPT_AT_FIELD_NUMBER: _ClassVar[int]
    AWAITS_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    stack: int
    state: str
    wait_channel: str
    system_call: str
    target: str
    ran_at: float
    busy_at: float
    io_at: float
    confirmed_at: float
    frozen_since: float
    place_since: float
    slept_at: float
    awaits: _containers.RepeatedScalarFieldContainer[int]
    peer: int
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., stack: _Optional[int] = ..., state: _Optional[str] = ..., wait_channel: _Optional[str] = ..., system_call: _Optional[str] = ..., target: _Optional[str] = ..., ran_at: _Optional[float] = ..., busy_at: _Optional[float] = ..., io_at: _Optional[float] = ..., confirmed_at: _Optional[float] = ..., frozen_since: _Optional[float] = ..., place_since: _Optional[float] = ..., slept_at: _Optional[float] = ..., awaits: _Optional[_Iterable[int]] = ..., peer: _Optional[int] = ...) -> None: ...

class Counter(_message.Message):
    __slots__ = ("function", "name", "value", "changed_at", "rose", "loop_variable", "read_at")
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    ROSE_FIELD_NUMBER: _ClassVar[int]
    LOOP_VARIABLE_FIELD_NUMBER: _ClassVar[int]
    READ_AT_FIELD_NUMBER: _ClassVar[int]
    function: str
    name: str
    value: int
    changed_at: float
    rose: bool
    loop_variable: bool
    read_at: float
    def __init__(self, function: _Optional[str] = ..., name: _Optional[str] = ..., value: _Optional[int] = ..., changed_at: _Optional[float] = ..., rose: bool = ..., loop_variable: bool = ..., read_at: _Optional[float] = ...) -> None: ...

class Gpu(_message.Message):
    __slots__ = ("uuid", "index", "utilization_percent", "memory_utilization_percent", "power_watts", "power_limit_watts", "memory_used_bytes", "memory_total_bytes", "picture", "picture_since", "active_at", "error", "xids", "own_bytes")
    class Picture(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NO_READING: _ClassVar[Gpu.Picture]
        IDLE: _ClassVar[Gpu.Picture]
        COMPUTING: _ClassVar[Gpu.Picture]
        SPINNING: _ClassVar[Gpu.Picture]
        LOST: _ClassVar[Gpu.Picture]
    NO_READING: Gpu.Picture
    IDLE: Gpu.Picture
    COMPUTING: Gpu.Picture
    SPINNING: Gpu.Picture
    LOST: Gpu.Picture
    UUID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    UTILIZATION_PERCENT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_UTILIZATION_PERCENT_FIELD_NUMBER: _ClassVar[int]
    POWER_WATTS_FIELD_NUMBER: _ClassVar[int]
    POWER_LIMIT_WATTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    PICTURE_FIELD_NUMBER: _ClassVar[int]
    PICTURE_SINCE_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_AT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    XIDS_FIELD_NUMBER: _ClassVar[int]
    OWN_BYTES_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    index: int
    utilization_percent: int
    memory_utilization_percent: int
    power_watts: float
    power_limit_watts: float
    memory_used_bytes: int
    memory_total_bytes: int
    picture: Gpu.Picture
    picture_since: float
    active_at: float
    error: str
    xids: _containers.RepeatedCompositeFieldContainer[Xid]
    own_bytes: int
    def __init__(self, uuid: _Optional[str] = ..., index: _Optional[int] = ..., utilization_percent: _Optional[int] = ..., memory_utilization_percent: _Optional[int] = ..., power_watts: _Optional[float] = ..., power_limit_watts: _Optional[float] = ..., memory_used_bytes: _Optional[int] = ..., memory_total_bytes: _Optional[int] = ..., picture: _Optional[_Union[Gpu.Picture, str]] = ..., picture_since: _Optional[float] = ..., active_at: _Optional[float] = ..., error: _Optional[str] = ..., xids: _Optional[_Iterable[_Union[Xid, _Mapping]]] = ..., own_bytes: _Optional[int] = ...) -> None: ...

class Xid(_message.Message):
    __slots__ = ("code", "at")
    CODE_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    code: int
    at: float
    def __init__(self, code: _Optional[int] = ..., at: _Optional[float] = ...) -> None: ...

class Exit(_message.Message):
    __slots__ = ("pid", "name", "at", "code", "alone", "oom", "oom_proof", "stack", "stack_at", "own_bytes", "stack_is_exact")
    class OomVerdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNREADABLE: _ClassVar[Exit.OomVerdict]
        NO: _ClassVar[Exit.OomVerdict]
        LIKELY: _ClassVar[Exit.OomVerdict]
        CERTAIN: _ClassVar[Exit.OomVerdict]
    UNREADABLE: Exit.OomVerdict
    NO: Exit.OomVerdict
    LIKELY: Exit.OomVerdict
    CERTAIN: Exit.OomVerdict
    PID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    OOM_FIELD_NUMBER: _ClassVar[int]
    OOM_PROOF_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    STACK_AT_FIELD_NUMBER: _ClassVar[int]
    OWN_BYTES_FIELD_NUMBER: _ClassVar[int]
    STACK_IS_EXACT_FIELD_NUMBER: _ClassVar[int]
    pid: int
    name: str
    at: float
    code: int
    alone: bool
    oom: Exit.OomVerdict
    oom_proof: str
    stack: int
    stack_at: float
    own_bytes: int
    stack_is_exact: bool
    def __init__(self, pid: _Optional[int] = ..., name: _Optional[str] = ..., at: _Optional[float] = ..., code: _Optional[int] = ..., alone: bool = ..., oom: _Optional[_Union[Exit.OomVerdict, str]] = ..., oom_proof: _Optional[str] = ..., stack: _Optional[int] = ..., stack_at: _Optional[float] = ..., own_bytes: _Optional[int] = ..., stack_is_exact: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("text", "at", "stack", "uncaught", "cause", "raised_in", "is_passed_on", "raised_by", "error_number")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    UNCAUGHT_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    RAISED_IN_FIELD_NUMBER: _ClassVar[int]
    IS_PASSED_ON_FIELD_NUMBER: _ClassVar[int]
    RAISED_BY_FIELD_NUMBER: _ClassVar[int]
    ERROR_NUMBER_FIELD_NUMBER: _ClassVar[int]
    text: str
    at: float
    stack: int
    uncaught: bool
    cause: Failure
    raised_in: str
    is_passed_on: bool
    raised_by: _containers.RepeatedScalarFieldContainer[int]
    error_number: int
    def __init__(self, text: _Optional[str] = ..., at: _Optional[float] = ..., stack: _Optional[int] = ..., uncaught: bool = ..., cause: _Optional[_Union[Failure, _Mapping]] = ..., raised_in: _Optional[str] = ..., is_passed_on: bool = ..., raised_by: _Optional[_Iterable[int]] = ..., error_number: _Optional[int] = ...) -> None: ...

class CallCounts(_message.Message):
    __slots__ = ("issued", "finished", "read_at", "changed_at", "usual_pause_s", "timeout_s", "trains_unwrapped")
    ISSUED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    READ_AT_FIELD_NUMBER: _ClassVar[int]
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    USUAL_PAUSE_S_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    TRAINS_UNWRAPPED_FIELD_NUMBER: _ClassVar[int]
    issued: int
    finished: int
    read_at: float
    changed_at: float
    usual_pause_s: float
    timeout_s: float
    trains_unwrapped: bool
    def __init__(self, issued: _Optional[int] = ..., finished: _Optional[int] = ..., read_at: _Optional[float] = ..., changed_at: _Optional[float] = ..., usual_pause_s: _Optional[float] = ..., timeout_s: _Optional[float] = ..., trains_unwrapped: bool = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("id", "groups", "kinds", "calls", "sequences", "unfinished", "synced", "joining", "has_calls", "same_calls_as", "creation_count", "issued", "bypass", "has_started_call")
    ID_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    HAS_CALLS_FIELD_NUMBER: _ClassVar[int]
    SAME_CALLS_AS_FIELD_NUMBER: _ClassVar[int]
    CREATION_COUNT_FIELD_NUMBER: _ClassVar[int]
    ISSUED_FIELD_NUMBER: _ClassVar[int]
    BYPASS_FIELD_NUMBER: _ClassVar[int]
    HAS_STARTED_CALL_FIELD_NUMBER: _ClassVar[int]
    id: int
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    kinds: _containers.RepeatedCompositeFieldContainer[CallKind]
    calls: _containers.RepeatedScalarFieldContainer[int]
    sequences: _containers.RepeatedScalarFieldContainer[int]
    unfinished: _containers.RepeatedScalarFieldContainer[int]
    synced: _containers.RepeatedCompositeFieldContainer[SyncedValue]
    joining: Group
    has_calls: bool
    same_calls_as: int
    creation_count: int
    issued: int
    bypass: int
    has_started_call: bool
    def __init__(self, id: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., kinds: _Optional[_Iterable[_Union[CallKind, _Mapping]]] = ..., calls: _Optional[_Iterable[int]] = ..., sequences: _Optional[_Iterable[int]] = ..., unfinished: _Optional[_Iterable[int]] = ..., synced: _Optional[_Iterable[_Union[SyncedValue, _Mapping]]] = ..., joining: _Optional[_Union[Group, _Mapping]] = ..., has_calls: bool = ..., same_calls_as: _Optional[int] = ..., creation_count: _Optional[int] = ..., issued: _Optional[int] = ..., bypass: _Optional[int] = ..., has_started_call: bool = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("name", "description", "members", "backend", "own_rank", "has_calls", "on_stream", "needs_all_ranks", "store_host", "store_port")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    OWN_RANK_FIELD_NUMBER: _ClassVar[int]
    HAS_CALLS_FIELD_NUMBER: _ClassVar[int]
    ON_STREAM_FIELD_NUMBER: _ClassVar[int]
    NEEDS_ALL_RANKS_FIELD_NUMBER: _ClassVar[int]
    STORE_HOST_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    members: _containers.RepeatedScalarFieldContainer[int]
    backend: str
    own_rank: int
    has_calls: bool
    on_stream: bool
    needs_all_ranks: bool
    store_host: str
    store_port: int
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., members: _Optional[_Iterable[int]] = ..., backend: _Optional[str] = ..., own_rank: _Optional[int] = ..., has_calls: bool = ..., on_stream: bool = ..., needs_all_ranks: bool = ..., store_host: _Optional[str] = ..., store_port: _Optional[int] = ...) -> None: ...

class CallKind(_message.Message):
    __slots__ = ("group", "operation", "elements", "dtype", "site", "thread", "is_p2p", "peer", "is_connecting")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    THREAD_FIELD_NUMBER: _ClassVar[int]
    IS_P2P_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    IS_CONNECTING_FIELD_NUMBER: _ClassVar[int]
    group: int
    operation: str
    elements: int
    dtype: str
    site: int
    thread: str
    is_p2p: bool
    peer: int
    is_connecting: bool
    def __init__(self, group: _Optional[int] = ..., operation: _Optional[str] = ..., elements: _Optional[int] = ..., dtype: _Optional[str] = ..., site: _Optional[int] = ..., thread: _Optional[str] = ..., is_p2p: bool = ..., peer: _Optional[int] = ..., is_connecting: bool = ...) -> None: ...

class SyncedValue(_message.Message):
    __slots__ = ("library", "key", "hook", "site", "is_current")
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    HOOK_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    IS_CURRENT_FIELD_NUMBER: _ClassVar[int]
    library: str
    key: str
    hook: str
    site: int
    is_current: bool
    def __init__(self, library: _Optional[str] = ..., key: _Optional[str] = ..., hook: _Optional[str] = ..., site: _Optional[int] = ..., is_current: bool = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("scope", "limit_bytes", "used_bytes", "shm_size_bytes", "shm_used_bytes", "others", "kills_group")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHM_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHM_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    KILLS_GROUP_FIELD_NUMBER: _ClassVar[int]
    scope: str
    limit_bytes: int
    used_bytes: int
    shm_size_bytes: int
    shm_used_bytes: int
    others: _containers.RepeatedCompositeFieldContainer[Holder]
    kills_group: bool
    def __init__(self, scope: _Optional[str] = ..., limit_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., shm_size_bytes: _Optional[int] = ..., shm_used_bytes: _Optional[int] = ..., others: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ..., kills_group: bool = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("pid", "name", "bytes")
    PID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    pid: int
    name: str
    bytes: int
    def __init__(self, pid: _Optional[int] = ..., name: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...
