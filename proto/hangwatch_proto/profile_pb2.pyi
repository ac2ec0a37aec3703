from hangwatch_proto import stacks_pb2 as _stacks_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProfileQuery(_message.Message):
    __slots__ = ("subject", "duration_s")
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    subject: str
    duration_s: float
    def __init__(self, subject: _Optional[str] = ..., duration_s: _Optional[float] = ...) -> None: ...

class ProfiledJobs(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[ProfiledJob]
    def __init__(self, jobs: _Optional[_Iterable[_Union[ProfiledJob, _Mapping]]] = ...) -> None: ...

class ProfiledJob(_message.Message):
    __slots__ = ("id", "name", "attempt", "world_size", "lost_percent", "lost_to", "open_hang")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    LOST_PERCENT_FIELD_NUMBER: _ClassVar[int]
    LOST_TO_FIELD_NUMBER: _ClassVar[int]
    OPEN_HANG_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    attempt: int
    world_size: int
    lost_percent: float
    lost_to: _containers.RepeatedScalarFieldContainer[int]
    open_hang: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., attempt: _Optional[int] = ..., world_size: _Optional[int] = ..., lost_percent: _Optional[float] = ..., lost_to: _Optional[_Iterable[int]] = ..., open_hang: _Optional[str] = ...) -> None: ...

class ProfileUpdate(_message.Message):
    __slots__ = ("node", "ranks", "outcome", "samples", "job")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DELIVERED: _ClassVar[ProfileUpdate.Outcome]
        NOT_BEGUN: _ClassVar[ProfileUpdate.Outcome]
        BROKEN_OFF: _ClassVar[ProfileUpdate.Outcome]
        BUSY: _ClassVar[ProfileUpdate.Outcome]
    DELIVERED: ProfileUpdate.Outcome
    NOT_BEGUN: ProfileUpdate.Outcome
    BROKEN_OFF: ProfileUpdate.Outcome
    BUSY: ProfileUpdate.Outcome
    NODE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    node: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    outcome: ProfileUpdate.Outcome
    samples: bytes
    job: ProfiledJob
    def __init__(self, node: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ..., outcome: _Optional[_Union[ProfileUpdate.Outcome, str]] = ..., samples: _Optional[bytes] = ..., job: _Optional[_Union[ProfiledJob, _Mapping]] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("id", "samples", "is_busy")
    ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    IS_BUSY_FIELD_NUMBER: _ClassVar[int]
    id: int
    samples: bytes
    is_busy: bool
    def __init__(self, id: _Optional[int] = ..., samples: _Optional[bytes] = ..., is_busy: bool = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NodeSamples(_message.Message):
    __slots__ = ("frames", "call_parents", "call_frames", "recordings", "errors")
    class ErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    CALL_PARENTS_FIELD_NUMBER: _ClassVar[int]
    CALL_FRAMES_FIELD_NUMBER: _ClassVar[int]
    RECORDINGS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[SampledFrame]
    call_parents: _containers.RepeatedScalarFieldContainer[int]
    call_frames: _containers.RepeatedScalarFieldContainer[int]
    recordings: _containers.RepeatedCompositeFieldContainer[Recording]
    errors: _containers.ScalarMap[int, str]
    def __init__(self, frames: _Optional[_Iterable[_Union[SampledFrame, _Mapping]]] = ..., call_parents: _Optional[_Iterable[int]] = ..., call_frames: _Optional[_Iterable[int]] = ..., recordings: _Optional[_Iterable[_Union[Recording, _Mapping]]] = ..., errors: _Optional[_Mapping[int, str]] = ...) -> None: ...

class SampledFrame(_message.Message):
    __slots__ = ("file", "line", "function", "text", "package_path", "installed", "facts")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_PATH_FIELD_NUMBER: _ClassVar[int]
    INSTALLED_FIELD_NUMBER: _ClassVar[int]
    FACTS_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    text: str
    package_path: str
    installed: bool
    facts: _stacks_pb2.SourceFacts
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., text: _Optional[str] = ..., package_path: _Optional[str] = ..., installed: bool = ..., facts: _Optional[_Union[_stacks_pb2.SourceFacts, _Mapping]] = ...) -> None: ...

class Recording(_message.Message):
    __slots__ = ("rank", "child_pid", "round", "rate", "threads")
    RANK_FIELD_NUMBER: _ClassVar[int]
    CHILD_PID_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    child_pid: int
    round: int
    rate: int
    threads: _containers.RepeatedCompositeFieldContainer[SampledThread]
    def __init__(self, rank: _Optional[int] = ..., child_pid: _Optional[int] = ..., round: _Optional[int] = ..., rate: _Optional[int] = ..., threads: _Optional[_Iterable[_Union[SampledThread, _Mapping]]] = ...) -> None: ...

class SampledThread(_message.Message):
    __slots__ = ("name", "stacks", "counts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    stacks: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., stacks: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...
