"""Evidence as JSON, so that a saved incident can be diagnosed again."""

import dataclasses
import json
import math
import signal
import types
import typing
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from hangwatch_coordinator.diagnosis.growth import may_reach_limit
from hangwatch_coordinator.evidence import Job, Rank, Thresholds
from hangwatch_coordinator.stacks import Frame, Stack

FORMAT = 1
_WHOLE_RANKS = 1024
_HISTORIES = 64


class Replay(NamedTuple):
    job: Job
    thresholds: Thresholds
    now: float


def encode(replay: Replay) -> bytes:
    stacks: dict[Stack, int] = {}

    def plain(value: Any) -> Any:
        kind: Any = type(value)
        if kind is Stack:
            return stacks.setdefault(value, len(stacks))
        if not (defaults := _defaults(kind)):
            return list(value)
        return {n: field for n, default in defaults if (field := getattr(value, n)) != default}

    fields = {"format": FORMAT, **replay._asdict(), "job": _abridged(replay.job)}
    body = json.dumps(fields, default=plain, check_circular=False, separators=(",", ":"))
    frames = json.dumps([stack.frames for stack in stacks], separators=(",", ":"))
    return f'{body[:-1]},"stacks":{frames}}}'.encode()


def decode(data: bytes) -> Replay:
    """Raises ValueError with the reason."""
    try:
        fields = json.loads(data)
        if fields["format"] != FORMAT:
            raise ValueError(f"format {fields['format']!r} needs a newer hangwatch")
        stacks = [
            Stack(_build(Frame, frame, []) for frame in frames) for frames in fields["stacks"]
        ]
        job: Job = _build(Job, fields["job"], stacks)
        if not all(p.threads for rank in job.ranks for p in (rank.process, *rank.children)):
            raise ValueError("a process has no threads")
        return Replay(
            job, _build(Thresholds, fields["thresholds"], []), _build(float, fields["now"], [])
        )
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"it is not hangwatch evidence ({type(error).__name__}: {error})"
        ) from None


def _abridged(job: Job) -> Job:
    """A large job goes without the children that diagnosis did not look at, and keeps the history
    of only those nodes where something was killed or memory is shortest.
    """
    if len(job.ranks) <= _WHOLE_RANKS:
        return job
    struck = {rank.node for rank in job.ranks if rank.silent or _has_kill(rank)}
    telling = sorted(
        job.parts,
        key=lambda part: (
            part.node not in struck,
            not may_reach_limit(part),
            part.memory.limit_bytes - part.memory.used_bytes if part.memory else math.inf,
        ),
    )
    kept = set(map(id, telling[:_HISTORIES]))
    parts = [p if id(p) in kept else dataclasses.replace(p, history=()) for p in job.parts]
    ranks = [
        rank
        if getattr(rank.children, "were_used", True)
        else dataclasses.replace(rank, children=())
        for rank in job.ranks
    ]
    return dataclasses.replace(job, ranks=ranks, parts=parts)


def _has_kill(rank: Rank) -> bool:
    exits = (rank.exit, *rank.child_exits)
    return any(each and each.code in (None, -signal.SIGKILL) for each in exits)


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [(field.name, field.default) for field in fields]


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _build(kind: Any, value: Any, stacks: list[Stack]) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _build(arguments[0], value, stacks)
    if origin is tuple and arguments[-1] is not Ellipsis:
        return tuple(_build(k, item, stacks) for k, item in zip(arguments, value, strict=True))
    if origin in (tuple, Sequence):
        return tuple(_build(arguments[0], item, stacks) for item in value)
    if kind is Stack:
        return stacks[value]
    if kind is Frame:
        return Frame(
            *(
                _build(k, item, stacks)
                for k, item in zip(_hints(Frame).values(), value, strict=False)
            )
        )
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{n: _build(hints[n], v, stacks) for n, v in value.items() if n in hints})
    if kind is float and isinstance(value, int | float) and math.isfinite(value):
        return value
    if value in arguments if origin is Literal else kind is not float and isinstance(value, kind):
        return value
    raise TypeError(f"unexpected value {value!r:.40}")
