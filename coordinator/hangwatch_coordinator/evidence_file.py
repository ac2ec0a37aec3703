"""Evidence as JSON, so that a saved incident can be diagnosed again."""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from hangwatch_coordinator.evidence import Job, Thresholds
from hangwatch_coordinator.stacks import Frame, Stack

FORMAT = 1


class Replay(NamedTuple):
    job: Job
    thresholds: Thresholds
    now: float


def encode(replay: Replay) -> bytes:
    stacks: dict[Stack, int] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Stack):
            return stacks.setdefault(value, len(stacks))
        if not dataclasses.is_dataclass(value):
            return list(value)
        kind: Any = type(value)
        pairs = ((name, getattr(value, name), default) for name, default in _defaults(kind))
        return {name: field for name, field, default in pairs if field != default}

    body = json.dumps({"format": FORMAT, **replay._asdict()}, default=plain, separators=(",", ":"))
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


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in dataclasses.fields(kind)]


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
