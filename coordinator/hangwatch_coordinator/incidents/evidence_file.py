"""Evidence as JSON, so that a saved incident can be diagnosed again."""

import dataclasses
import json
import math
import operator
import signal
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hangwatch_coordinator.catalog.frames import library_path, make_frame
from hangwatch_coordinator.diagnosis.deaths.growth import may_reach_limit
from hangwatch_coordinator.incidents.migration.evidence import (
    FORMAT,
    StoredFields,
    migrate_evidence,
)
from hangwatch_coordinator.model.evidence import Job, Rank
from hangwatch_coordinator.model.records import Call, CallHistory
from hangwatch_coordinator.model.stacks import Frame, SourceLines, Stack
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_proto.frames.facts import NO_FACTS, Block, SourceFacts

if TYPE_CHECKING:
    import cattrs

_WHOLE_RANKS = 1024
"""A larger job is abridged."""
_HISTORIES = 64
_RANKS_PER_PIECE = 128

_STORED_HISTORY: Any = tuple[tuple[Call, ...], tuple[int, ...], tuple[int, ...]]
_stacks: ContextVar[list[Stack]] = ContextVar("stacks")
_histories: ContextVar[list[CallHistory]] = ContextVar("histories")
"""Those of the file that is being read, which refers to them by position."""


class SavedEvidence(NamedTuple):
    """The arguments of one diagnosis."""

    job: Job
    thresholds: Thresholds
    now: float


@dataclasses.dataclass(frozen=True)
class _StoredFrame:
    """A frame as the file has it: without its location, which follows from its paths."""

    file: str
    line: int
    function: str
    library_path: str = ""
    source: SourceLines = ()
    exit_source: SourceLines = ()
    facts: SourceFacts = NO_FACTS
    edited: bool = False


def encode(evidence: SavedEvidence) -> Iterator[bytes]:
    """Yield the file in pieces. All at once, a large job's would double the coordinator's memory.

    Stacks and histories of calls are shared by many ranks, so each is written once.
    """
    tables: dict[type, dict[Any, int]] = {Stack: {}, CallHistory: {}}
    unstructure, job = _converter().unstructure, _abridged(evidence.job)

    def dump(value: object) -> bytes:
        return json.dumps(
            value,
            default=lambda each: tables[type(each)].setdefault(each, len(tables[type(each)])),
            check_circular=False,
            separators=(",", ":"),
        ).encode()

    yield b'{"format":%d,"job":{"ranks":[' % FORMAT
    for start in range(0, len(job.ranks), _RANKS_PER_PIECE):
        ranks = job.ranks[start : start + _RANKS_PER_PIECE]
        yield b"," * bool(start) + dump(list(map(unstructure, ranks)))[1:-1]
    rest = unstructure(dataclasses.replace(job, ranks=()))
    del rest["ranks"]
    yield b"]," + dump(rest)[1:]
    yield b',"thresholds":%b,"now":%b' % (
        dump(unstructure(evidence.thresholds)),
        dump(evidence.now),
    )
    if histories := tables[CallHistory]:
        stored = [(list(map(unstructure, h.kinds)), h.calls, h.sequences) for h in histories]
        yield b',"histories":' + dump(stored)
    frames = [[unstructure(_stored_frame(f)) for f in stack.frames] for stack in tables[Stack]]
    yield b',"stacks":%b}' % dump(frames)


def decode(data: bytes) -> SavedEvidence:
    """Load a file of this or an earlier format. Raises ValueError with the reason."""
    structure = _converter().structure
    try:
        fields = json.loads(data)
        migrate_evidence(fields)
        stacks = structure(fields["stacks"], list[list[_StoredFrame]])
        _stacks.set([Stack(map(_loaded_frame, frames)) for frames in stacks])
        stored = fields.get("histories", ())
        _histories.set([CallHistory(*structure(each, _STORED_HISTORY)) for each in stored])
        job = structure(fields["job"], Job)
        if not all(p.threads for rank in job.ranks for p in (rank.process, *rank.children)):
            raise ValueError("a process has no threads")
        return SavedEvidence(
            job, structure(fields["thresholds"], Thresholds), structure(fields["now"], float)
        )
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"it is not hangwatch evidence ({type(error).__name__}: {error})"
        ) from None


@cache
def _converter() -> "cattrs.Converter":
    # Not at the top: most commands, and most coordinators, never touch an evidence file.
    import cattrs
    from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn

    converter = cattrs.Converter(detailed_validation=False)
    for kind in (bool, int, float, str):
        converter.register_structure_hook_func(partial(operator.is_, kind), _checked)
    converter.register_structure_hook(Stack, lambda position, _: _stacks.get()[position])
    converter.register_unstructure_hook_factory(
        dataclasses.is_dataclass,
        lambda kind: make_dict_unstructure_fn(kind, converter, _cattrs_omit_if_default=True),
    )
    converter.register_structure_hook_factory(
        dataclasses.is_dataclass,
        lambda kind: make_dict_structure_fn(kind, converter, _cattrs_detailed_validation=False),
    )
    for fields in (SourceFacts, Block):
        converter.register_unstructure_hook(fields, _changed_fields)
        converter.register_structure_hook(fields, _from_fields)
    converter.register_unstructure_hook(CallHistory, lambda history: history)
    converter.register_structure_hook(CallHistory, lambda position, _: _histories.get()[position])
    return converter


def _checked(value: Any, kind: type) -> Any:
    """Refuse a value of another type, which cattrs would convert, as a list to a string."""
    if math.isfinite(value) if kind is float else isinstance(value, kind):
        return value
    raise TypeError(f"unexpected value {value!r:.40}")


def _changed_fields(value: SourceFacts | Block) -> StoredFields:
    """Return the fields by name, without those that have their defaults."""
    fields = {k: v for k, v in value._asdict().items() if v != value._field_defaults.get(k)}
    return {name: _converter().unstructure(each) for name, each in fields.items()}


def _from_fields(stored: StoredFields, kind: type[SourceFacts | Block]) -> SourceFacts | Block:
    types, structure = kind.__annotations__, _converter().structure
    return kind(**{name: structure(value, types[name]) for name, value in stored.items()})


def _stored_frame(frame: Frame) -> _StoredFrame:
    return _StoredFrame(
        frame.file,
        frame.line,
        frame.function,
        library_path(frame),
        frame.source,
        frame.exit_source,
        frame.facts,
        frame.edited,
    )


def _loaded_frame(stored: _StoredFrame) -> Frame:
    return make_frame(
        stored.file,
        stored.line,
        stored.function,
        stored.source,
        exit_source=stored.exit_source,
        facts=stored.facts,
        edited=stored.edited,
        package_path=stored.library_path,
        installed=True,
    )


def _abridged(job: Job) -> Job:
    """Return a job without what a large one can spare.

    That is the children that diagnosis did not look at, and the history of all nodes but those
    where something was killed or memory is shortest.
    """
    if len(job.ranks) <= _WHOLE_RANKS:
        return job
    struck = {rank.node for rank in job.ranks if rank.silent or _has_kill(rank)}
    telling = sorted(
        job.nodes,
        key=lambda node: (
            node.name not in struck,
            not may_reach_limit(node),
            node.memory.limit_bytes - node.memory.used_bytes if node.memory else math.inf,
        ),
    )
    kept = set(map(id, telling[:_HISTORIES]))
    nodes = [n if id(n) in kept else dataclasses.replace(n, history=()) for n in job.nodes]
    ranks = [
        rank
        if getattr(rank.children, "were_used", True)
        else dataclasses.replace(rank, children=())
        for rank in job.ranks
    ]
    return dataclasses.replace(job, ranks=ranks, nodes=nodes)


def _has_kill(rank: Rank) -> bool:
    exits = (rank.exit, *rank.child_exits)
    return any(each and each.code in (None, -signal.SIGKILL) for each in exits)
