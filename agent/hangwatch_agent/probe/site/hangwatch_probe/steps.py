"""Follows the numbers that may count a rank's steps: a trainer's, the script's globals, and locals.

Which of them is the job's step is for the coordinator to say.
"""

from __future__ import annotations

import sys
from time import monotonic

from .frames import OUR_FOLDER, outline, stack
from .local_values import slots_of
from .support import fields
from .trainer_step import TrainerStep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Tuple

    from .frames import Outline, Place
    from .local_values import LocalsReader, Slot

    Key = Tuple[str, str]
    """A function and a name."""

_STEP_ENDINGS = (
    "_step", "_steps_done", "_iter", "_iteration", "_iter_num", "_it", "_epoch", "_batch_idx",
    "_batch_index", "_batch_i", "_idx", "_index", "_i",
)  # fmt: skip
_SETTING_BEGINNINGS = ("max_", "min_", "num_", "total_", "start_", "n_")
_SETTING_WORDS = ("_per_", "every", "interval", "steps_in_", "steps_trained_in_")
_MAX_STEPS, _MAX_LOCALS = 12, 6
_KEPT_S = 10.0
"""A step that has changed is still told for this long after its function has returned."""
_FIRST_SEARCH_S, _LONGEST_SEARCH_S = 1.0, 30.0
"""The gaps between searches of a function for integers that rise double from one to the other."""
_MAX_SEARCHED = 64
"""Locals in one search."""
_MAX_PLACES = 4096


class _Step:
    """One number, and when it was seen to change."""

    __slots__ = ("changed_at", "read_at", "stride", "value")

    def __init__(self, value: int, now: float) -> None:
        self.value, self.stride, self.changed_at, self.read_at = value, 0, 0.0, now

    def could_become(self, value: int) -> bool:
        return 0 <= value - self.value <= 4 * self.stride + 1


class _Function:
    """A function that has been on the sampled stack, and those of its locals that are followed."""

    def __init__(self, code: CodeType, now: float) -> None:
        """It keeps only the code's address, since the probe must never be the last to hold it."""
        self.name, self.code_address, self._slots = code.co_name, id(code), slots_of(code)
        self.followed = [slot for slot in self._slots if _is_named_like_a_step(slot[0])]
        self.seen_in_sample = -1
        self._frame_address = self._data_address = 0
        self._searched: dict[str, int] = {}
        """Its other integers, as the last search found them."""
        is_searched = self._slots and "-packages/" not in code.co_filename
        self.search_at = now + _FIRST_SEARCH_S if is_searched else float("inf")
        self._search_gap_s = _FIRST_SEARCH_S

    def search(self, reader: LocalsReader, frame_address: int, now: float) -> None:
        """Follow the integers that have risen since the last search, whatever their names."""
        others = [slot for slot in self._slots if slot not in self.followed][:_MAX_SEARCHED]
        earlier, self._searched = self._searched, self.read(reader, frame_address, others)
        risen = {name for name, value in self._searched.items() if value > earlier.get(name, value)}
        added = [slot for slot in others if slot[0] in risen][: _MAX_LOCALS - len(self.followed)]
        if len(self.followed) < _MAX_LOCALS:
            self.followed = sorted(self.followed + added, key=lambda slot: slot[1])
        self.search_at = now + self._search_gap_s
        self._search_gap_s = min(2 * self._search_gap_s, _LONGEST_SEARCH_S)

    def read(self, reader: LocalsReader, frame_address: int, slots: list[Slot]) -> dict[str, int]:
        """Return those of these locals that are integers."""
        if frame_address != self._frame_address:
            self._data_address = reader.data_address(frame_address)
        addresses = reader.addresses(self._data_address, self.code_address, slots)
        self._frame_address = frame_address if addresses else 0
        found = {}
        for name, address in addresses.items():
            value = reader.integer(address)
            if value is not None:
                found[name] = value
        return found


class StepReader:
    """Reads the steps at each sample, and keeps them for the next message."""

    def __init__(self) -> None:
        self.first_rose_at = 0.0
        self._trainer_step = TrainerStep()
        self._steps: dict[Key, _Step] = {}
        self._functions: dict[tuple[int, str], _Function] = {}
        self._functions_at: dict[Place, _Function | None] = {}
        self._sample_number = 1
        self._global_names: list[str] = []
        self._global_count = 0

    def read(self, reader: LocalsReader | None, thread: int, sampled: Outline) -> bool:
        """Read the steps, and return whether any has changed. `sampled` is the thread's stack."""
        now, found, trainer_step = monotonic(), self._read_globals(), self._trainer_step.read()
        if reader:
            found = {**self._read_locals(reader, thread, sampled, now), **found}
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
        """Return the globals that are named like a step. Any thread may be raising the others."""
        values = fields(sys.modules.get("__main__"))
        if len(values) != self._global_count:
            names = list(values)
            self._global_names = [n for n in names if type(n) is str and _is_named_like_a_step(n)]
            self._global_count = len(names)
        found, names = {}, self._global_names
        # The types come first, so that the probe never holds one of the job's objects.
        for name, kind in zip(names, list(map(type, map(values.get, names)))):
            value = values.get(name) if kind is int else None
            if type(value) is int and abs(value) < 1 << 60:
                found["<module>", name] = value
        return found

    def _read_locals(
        self, reader: LocalsReader, thread: int, sampled: Outline, now: float
    ) -> dict[Key, int]:
        """Return the followed locals.

        One that is new or has jumped may be torn, so is read twice.
        """
        self._sample_number += 1
        found, doubtful = self._read_functions(reader, thread, sampled, now), []
        for key, value in found.items():
            if key not in self._steps or not self._steps[key].could_become(value):
                doubtful.append(key)
        if doubtful:
            again = self._read_functions(reader, thread, outline(thread), now)
            for key in doubtful:
                if key not in again or abs(again[key] - found[key]) > abs(found[key]) // 16:
                    del found[key]
        return found

    def _read_functions(
        self, reader: LocalsReader, thread: int, sampled: Outline, now: float
    ) -> dict[Key, int]:
        """Return the followed locals of the functions that were in the last sample too."""
        places, addresses = sampled
        if not all(map(self._functions_at.__contains__, places)):
            self._learn_places(thread, places, now)
        found: dict[Key, int] = {}
        # From the outside in, and of a recursion only the outermost call.
        calls = dict(zip(map(self._functions_at.get, places), addresses))
        for function, address in list(calls.items())[::-1]:
            if function is None:
                continue
            last, function.seen_in_sample = function.seen_in_sample, self._sample_number
            if last < self._sample_number - 1 or len(found) >= _MAX_LOCALS:
                continue
            if now >= function.search_at:
                function.search(reader, address, now)
            if function.followed:
                for name, value in function.read(reader, address, function.followed).items():
                    found.setdefault((function.name, name), value)
        return found

    def _learn_places(self, thread: int, places: list[Place], now: float) -> None:
        """Note the function at each new place. One that has returned is left for the next time."""
        if len(self._functions_at) > _MAX_PLACES:
            self._functions_at, self._functions = {}, {}
        new = {place for place in places if place not in self._functions_at}
        ignored = {place for place in new if _is_torchs_or_pythons(place[0])}
        self._functions_at.update(dict.fromkeys(ignored))
        if new == ignored:
            return
        # The thread may have moved on, so a call is known by its depth and its function.
        for place, frame in zip(reversed(places), reversed(stack(thread))):
            if place[::2] != frame.place[::2]:
                break
            if place in new and place not in ignored:
                key = id(frame.f_code), place[2]
                if key not in self._functions:
                    self._functions[key] = _Function(frame.f_code, now)
                self._functions_at[place] = self._functions[key]


def _is_torchs_or_pythons(file: str) -> bool:
    is_pythons = "/lib/python3" in file and "-packages/" not in file
    return is_pythons or "/torch/" in file or file.startswith(("<frozen", OUR_FOLDER))


def _is_named_like_a_step(name: str) -> bool:
    return (
        f"_{name}".endswith(_STEP_ENDINGS)
        and not name.startswith(_SETTING_BEGINNINGS)
        and not any(word in name for word in _SETTING_WORDS)
    )
