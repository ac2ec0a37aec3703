"""Follows the numbers that may count a rank's steps: a trainer's, the script's globals, and locals.

Which of them is the job's step is for the coordinator to say.
"""

from __future__ import annotations

import sys
from time import monotonic

from .frames import stack
from .local_values import local_names
from .support import fields
from .trainer_step import TrainerStep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Tuple

    from .frames import Frame
    from .local_values import LocalsReader

    Key = Tuple[str, str]
    """A function and a name."""

_STEP_ENDINGS = (
    "_step", "_steps_done", "_iter", "_iteration", "_iter_num", "_it", "_epoch", "_batch_idx",
    "_batch_index", "_batch_i", "_idx", "_index", "_i",
)  # fmt: skip
_SETTING_BEGINNINGS = ("max_", "min_", "num_", "total_", "start_", "n_")
_SETTING_WORDS = ("_per_", "every", "interval")
_MAX_STEPS, _MAX_LOCALS = 12, 6
_KEPT_S = 10.0
"""A step that has changed is still told for this long after its function has returned."""
_FIRST_SEARCH_S, _LONGEST_SEARCH_S = 1.0, 30.0
"""The gaps between searches of a function for integers that rise double from one to the other."""
_MAX_SEARCHED = 64
"""Locals in one search."""


class _Step:
    """One number, and when it was seen to change."""

    __slots__ = ("changed_at", "read_at", "stride", "value")

    def __init__(self, value: int, now: float) -> None:
        self.value, self.stride, self.changed_at, self.read_at = value, 0, 0.0, now

    def could_become(self, value: int) -> bool:
        return 0 <= value - self.value <= 4 * self.stride + 1


class _Call:
    """One call on the sampled stack, and those of its locals that are followed."""

    __slots__ = ("data_address", "integers", "names", "search_at", "search_gap_s")

    def __init__(self, now: float) -> None:
        self.names: list[str] | None = None
        """None until the call has lasted for a second sample. Most calls do not."""
        self.data_address = 0
        self.integers: dict[str, int] = {}
        """Its other integers, as the last search found them."""
        self.search_at, self.search_gap_s = now + _FIRST_SEARCH_S, _FIRST_SEARCH_S


class StepReader:
    """Reads the steps at each sample, and keeps them for the next message."""

    def __init__(self) -> None:
        self.first_rose_at = 0.0
        self._trainer_step = TrainerStep()
        self._steps: dict[Key, _Step] = {}
        self._calls: dict[tuple[int, int], _Call] = {}
        self._global_names: list[str] = []
        self._global_count = 0

    def read(self, reader: LocalsReader | None, thread: int, frames: list[Frame]) -> bool:
        """Read the steps, and return whether any has changed. `frames` is the thread's stack."""
        now, found, trainer_step = monotonic(), self._read_globals(), self._trainer_step.read()
        if reader and frames:
            found = {**self._read_locals(reader, thread, frames, now), **found}
        if trainer_step is not None:
            found = {("<trainer>", "global_step"): trainer_step, **found}
        has_changed, steps = False, {}
        for key, value in list(found.items())[:_MAX_STEPS]:
            step = steps[key] = self._steps.get(key) or _Step(value, now)
            step.read_at = now
            if value != step.value:
                has_changed, step.stride = True, max(0, value - step.value)
                step.value, step.changed_at = value, now
                self.first_rose_at = self.first_rose_at or (now if step.stride else 0.0)
        for key, step in self._steps.items():
            if step.changed_at and now - step.read_at < _KEPT_S and len(steps) < _MAX_STEPS:
                steps.setdefault(key, step)
        self._steps = steps
        return has_changed

    def message(self) -> list[Any]:
        """Moments are in milliseconds of the probe's own clock."""
        return [
            (*key, step.value, int(1000 * step.changed_at), int(1000 * step.read_at))
            for key, step in self._steps.items()
        ]

    def _read_globals(self) -> dict[Key, int]:
        """Only the name can earn a global its place, since any thread may be the one to count."""
        values = fields(sys.modules.get("__main__"))
        if len(values) != self._global_count:
            names = [name for name in list(values) if type(name) is str]
            self._global_names = list(filter(_is_named_like_a_step, names))
            self._global_count = len(names)
        found = {}
        for name in self._global_names:
            # Asked in this way, the probe never holds one of the job's objects.
            if list(map(type, map(values.get, [name]))) == [int]:
                value = values.get(name)
                if type(value) is int and abs(value) < 1 << 60:
                    found["<module>", name] = value
        return found

    def _read_locals(
        self, reader: LocalsReader, thread: int, frames: list[Frame], now: float
    ) -> dict[Key, int]:
        """A value may be torn, so one that is new or has jumped must be read alike twice."""
        found = self._read_calls(reader, frames, now)
        doubtful = [
            key
            for key, value in found.items()
            if key not in self._steps or not self._steps[key].could_become(value)
        ]
        if doubtful:
            again = self._read_calls(reader, stack(thread), now)
            for key in doubtful:
                if key not in again or abs(again[key] - found[key]) > abs(found[key]) // 16:
                    del found[key]
        return found

    def _read_calls(self, reader: LocalsReader, frames: list[Frame], now: float) -> dict[Key, int]:
        earlier, self._calls = self._calls, {}
        found: dict[Key, int] = {}
        for frame in reversed(frames):
            identity = frame.address, id(frame.f_code)
            call = earlier.get(identity)
            self._calls[identity] = call or _Call(now)
            if call is None:
                continue
            if call.names is None:
                call.names = _step_names(frame)
                call.search_at = call.search_at if _is_the_jobs(frame) else float("inf")
            if len(found) < _MAX_LOCALS and (call.names or now >= call.search_at):
                for name, value in _read_call(reader, frame, call, now).items():
                    found.setdefault((frame.place[2], name), value)
        return found


def _read_call(reader: LocalsReader, frame: Frame, call: _Call, now: float) -> dict[str, int]:
    """Return the followed integers of one call. When a search is due, follow those that rose."""
    addresses = reader.addresses(frame.f_code, call.data_address) if call.data_address else {}
    if not addresses:
        call.data_address = reader.data_address(frame)
        addresses = reader.addresses(frame.f_code, call.data_address)
    names = call.names or []
    if now >= call.search_at:
        others = [name for name in addresses if name not in names][:_MAX_SEARCHED]
        integers = _integers(reader, addresses, others)
        risen = [name for name, value in integers.items() if value > call.integers.get(name, value)]
        names = call.names = (names + risen)[:_MAX_LOCALS]
        call.integers, call.search_at = integers, now + call.search_gap_s
        call.search_gap_s = min(2 * call.search_gap_s, _LONGEST_SEARCH_S)
    return _integers(reader, addresses, names)


def _integers(reader: LocalsReader, addresses: dict[str, int], names: list[str]) -> dict[str, int]:
    found = {name: reader.integer(addresses[name]) for name in names if name in addresses}
    return {name: value for name, value in found.items() if value is not None}


def _step_names(frame: Frame) -> list[str]:
    if _is_torchs_or_pythons(frame.place[0]):
        return []
    return list(filter(_is_named_like_a_step, local_names(frame.f_code)))[:_MAX_LOCALS]


def _is_the_jobs(frame: Frame) -> bool:
    file, _, function = frame.place
    return not (function == "<module>" or "-packages/" in file or _is_torchs_or_pythons(file))


def _is_torchs_or_pythons(file: str) -> bool:
    is_pythons = "/lib/python3" in file and "-packages/" not in file
    return is_pythons or "/torch/" in file or file.startswith("<frozen")


def _is_named_like_a_step(name: str) -> bool:
    return (
        f"_{name}".endswith(_STEP_ENDINGS)
        and not name.startswith(_SETTING_BEGINNINGS)
        and not any(word in name for word in _SETTING_WORDS)
    )
