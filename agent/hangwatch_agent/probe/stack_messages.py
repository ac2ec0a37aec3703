"""Decodes the stacks in a probe's messages: the samples of one thread, and dumps of them all."""

from functools import lru_cache
from typing import Any

from hangwatch_agent.base.frames import RawFrame, RawThread, Sample
from hangwatch_agent.probe import values
from hangwatch_proto import limits
from hangwatch_proto.formats.values import Place, place_of

_MAX_STACKS, _MAX_PLACES = 2048, 1 << 14
"""A probe starts its numbering anew well before these."""
_MAX_SAMPLES = 512
_NONE_HASH = hash("None")
"""What py-spy's text for None hashes to."""
_place = lru_cache(maxsize=2048)(place_of)
"""A node's ranks run the same lines, and so share these."""


class SampleDecoder:
    """Keeps the places and stacks that a probe has given, since it names them by number after."""

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._stacks: list[tuple[Place, ...]] = []

    def decode(self, fields: dict[str, Any]) -> list[Sample]:
        """Return a message's samples. Raises one of `JUNK` if it or an earlier one is damaged."""
        if fields["known"] == [0, 0]:
            self._places, self._stacks = [], []
        places, stacks = self._places, self._stacks
        if fields["known"] != [len(places), len(stacks)]:
            raise ValueError("a message is missing")
        places.extend(_place(*place) for place in fields["places"][: _MAX_PLACES - len(places)])
        for numbers in fields["stacks"][: _MAX_STACKS - len(stacks)]:
            stacks.append(tuple(map(places.__getitem__, numbers[: limits.FRAMES_PER_STACK])))
        return [
            Sample(values.number(milliseconds) / 1000, stacks[number], bool(is_collecting))
            for milliseconds, number, is_collecting in fields["taken"][:_MAX_SAMPLES]
        ]


def decode_dump(fields: dict[str, Any], earlier: list[RawThread]) -> list[RawThread]:
    """Return a dump's threads. One that is as it was in `earlier` is that same object."""
    frames = [_frame(*frame) for frame in fields["frames"]]
    before, threads = {thread.handle: thread for thread in earlier}, []
    for handle, thread_id, name, numbers in fields["threads"][: limits.THREADS_PER_PROCESS]:
        thread = RawThread(
            values.number(thread_id, 1 << 32),
            values.name(name),
            [frames[number] for number in numbers[: limits.FRAMES_PER_STACK]],
            values.number(handle, 1 << 64),
        )
        threads.append(before[handle] if before.get(handle) == thread else thread)
    return threads


def _frame(place: list[Any], *described: list[Any]) -> RawFrame:
    frame = RawFrame(*_place(*place), {}, {}, {})
    for raw_name, kind, number in described:
        name = values.name(raw_name)
        if type(number) is not int or abs(number) > 1 << (60 if kind == "integer" else 64):
            raise ValueError("a number is out of range")
        if kind == "integer":
            frame.integers[name] = number
            continue
        frame.hashes[name] = _NONE_HASH if kind == "none" else number
        if kind == "object":
            frame.objects[name] = number
    return frame
