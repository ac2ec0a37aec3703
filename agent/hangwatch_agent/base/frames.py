"""Stacks as py-spy and the probe give them, before source lines are added."""

from typing import NamedTuple

from hangwatch_proto.formats.values import Place as Place


class RawFrame(NamedTuple):
    """One call on a stack.

    Only integers, addresses and hashes are kept of its locals, which may hold secrets.
    """

    file: str
    line: int
    function: str
    integers: dict[str, int]
    objects: dict[str, int]
    hashes: dict[str, int]
    """Of the locals that are not integers."""


class RawThread(NamedTuple):
    """One Python thread, with its frames from the innermost outwards."""

    id: int
    """As the process itself sees it, which differs from our view across PID namespaces.

    0 if it is unknown. Before Python 3.11, py-spy learns it only by pausing the process.
    """
    name: str
    frames: list[RawFrame]
    handle: int = 0
    """Its `pthread_t`."""


class Sample(NamedTuple):
    """Where a thread stood at one moment, and for how long a time that moment stands."""

    seconds: float
    stack: tuple[Place, ...]
    """The innermost call comes first."""
    is_collecting: bool = False
    """Whether the garbage collector was running. Only the probe can tell."""
