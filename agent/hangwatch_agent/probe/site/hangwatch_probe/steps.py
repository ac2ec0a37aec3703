"""Follows the numbers that may count a rank's steps: a trainer's, the script's globals, and locals.

Which of them is the job's step is for the coordinator to say.
"""

from __future__ import annotations

import sys
from time import monotonic

from .frames import OUR_FOLDER, address_of
from .local_values import SMALL_INTEGERS
from .support import fields, torch_folder
from .trainer_step import TrainerStep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Tuple

    from .frames import Outline, Place, ThreadCopier
    from .local_values import LocalsReader, Slots

    Key = Tuple[str, str]
    """A function and a name."""

_STEP_ENDINGS = (
    "_step", "_steps_done", "_step_count", "_step_num", "_step_id", "_iter", "_iteration",
    "_iter_num", "_it", "_epoch", "_batch_id", "_batch_num", "_batch_no", "_idx", "_index", "_i",
)  # fmt: skip
"""The probe cannot import `hangwatch_proto.counter_names`, so a test holds these against it."""
_SETTING_BEGINNINGS = ("max_", "min_", "num_", "total_", "start_", "n_")
_SETTING_WORDS = ("_per_", "every", "interval", "steps_in_", "steps_trained_in_")
_STEP_WORDS = ("step", "iter", "batch")
"""A global whose name only contains one of these is followed too, and told once it has changed."""
_MAX_TOLD, _MAX_GLOBALS = 12, 32
_MAX_NAMED, _MAX_RISEN = 6, 4
"""How many locals are followed for their names, and how many because they have risen."""
_KEPT_S = 10.0
"""A step that has changed is still told for this long after its function has returned."""
_FIRST_SEARCH_S, _LONGEST_SEARCH_S = 1.0, 30.0
"""The gap between two searches of a function for rising integers. It doubles with each one."""
_MAX_SEARCHED = 64
"""One search reads at most this many locals."""
_LOWEST_ADDRESS = 1 << 46
"""A local this large is no step. The job may free its integer while it is being read, and the next
one in that memory is often an address that the probe has just read, the same in both reads. The
probe may still hold that one, so the reader's check for freed objects does not cover it."""
_MAX_PLACES = 4096
_NEVER = float("inf")


class _Step:
    """One number, and when it was seen to change."""

    __slots__ = ("changed_at", "is_named", "read_at", "stride", "value")

    def __init__(self, name: str, value: int, now: float) -> None:
        self.is_named = _is_named_like_a_step(name)
        self.value, self.stride, self.changed_at, self.read_at = value, 0, 0.0, now

    def could_become(self, value: int) -> bool:
        return 0 <= value - self.value <= 4 * self.stride + 1


class _Function:
    """A function that has been on the sampled stack, and those of its locals that are followed."""

    def __init__(self, place: Place, code_address: int, slots: Slots, now: float) -> None:
        file, _, self.name = place
        self.named = [slot for slot in slots if _is_named_like_a_step(slot[0])][:_MAX_NAMED]
        self.risen: Slots = []
        self.followed = self.named
        """Both of those, in the order of the frame."""
        self.seen_in_sample = -1
        self.search_at = now + _FIRST_SEARCH_S if slots and "-packages/" not in file else _NEVER
        self._code_address, self._slots = code_address, slots
        self._frame_address = self._data_address = 0
        self._searched: dict[str, int] = {}
        """Its other integers, as the last search found them."""
        self._search_gap_s = _FIRST_SEARCH_S

    def search(self, reader: LocalsReader, frame: str, now: float) -> None:
        """Follow the integers that have risen since the last search, whatever their names."""
        others = [slot for slot in self._slots if slot not in self.named][:_MAX_SEARCHED]
        earlier, self._searched = self._searched, self.read(reader, frame, others) or {}
        risen = {name for name, value in self._searched.items() if value > earlier.get(name, value)}
        self.risen = [slot for slot in others if slot[0] in risen or slot in self.risen][
            :_MAX_RISEN
        ]
        self.followed = sorted(self.named + self.risen, key=lambda slot: slot[1])
        self.search_at = now + self._search_gap_s
        self._search_gap_s = min(2 * self._search_gap_s, _LONGEST_SEARCH_S)

    def read(self, reader: LocalsReader, frame: str, slots: Slots) -> dict[str, int] | None:
        """Return those of these locals that are integers, or None if the frame runs other code.

        `frame` is its `repr`.
        """
        frame_address = address_of(frame)
        if frame_address != self._frame_address:
            self._data_address = reader.locate(frame_address)[0]
        addresses = reader.addresses(self._data_address, self._code_address, slots)
        self._frame_address = 0 if addresses is None else frame_address
        if addresses is None:
            return None
        found = {}
        for name, address in addresses.items():
            value = reader.integer(address)
            if value is not None and value < _LOWEST_ADDRESS:
                found[name] = value
        return found


class StepReader:
    """Reads the steps at each sample, and keeps them for the next message."""

    def __init__(self) -> None:
        self.first_rose_at = 0.0
        self.present: dict[str, int] = {}
        """The steps that were last read and have been seen to change, by name."""
        self.stride = 0
        """The most by which any of those rose at its last change."""
        self._trainer_step = TrainerStep()
        self._steps: dict[Key, _Step] = {}
        self._functions: dict[tuple[int, str], _Function] = {}
        self._functions_at: dict[Place, _Function | None] = {}
        self._sample_number = 1
        self._global_names: list[str] = []
        self._global_count = 0

    def read(self, reader: LocalsReader | None, thread: ThreadCopier, sampled: Outline) -> bool:
        """Read the steps, and return whether any has changed. `sampled` is the thread's stack."""
        now, found, trainer_step = monotonic(), self._read_globals(), self._trainer_step.read()
        if reader:
            found = {**self._read_locals(reader, thread, sampled, now), **found}
        if trainer_step is not None:
            found = {("<trainer>", "global_step"): trainer_step, **found}
        has_changed, steps = False, {}
        named: dict[str, _Step] = {}
        others: dict[str, _Step] = {}
        for key, value in found.items():
            step = steps[key] = self._steps.get(key) or _Step(key[1], value, now)
            step.read_at = now
            if value != step.value:
                has_changed, step.stride = True, max(0, value - step.value)
                step.value, step.changed_at = value, now
                self.first_rose_at = self.first_rose_at or (now if step.stride else 0.0)
            if step.changed_at:
                (named if step.is_named else others)[key[1]] = step
        for key, step in self._steps.items():
            if step.changed_at and now - step.read_at < _KEPT_S:
                steps.setdefault(key, step)
        # Integers of other names often differ between ranks, so they count only as a last resort.
        self._steps, self.present, self.stride = steps, {}, 0
        for name, step in (named or others).items():
            self.present[name], self.stride = step.value, max(self.stride, step.stride)
        return has_changed

    def message(self) -> list[Any]:
        """Return the steps to tell, with their moments in milliseconds of the probe's clock.

        An integer of another name may be a secret, so it must also have changed while followed.
        """
        told = [pair for pair in self._steps.items() if pair[1].is_named or pair[1].changed_at]
        told.sort(key=lambda pair: not pair[1].is_named)
        return [
            (*key, step.value, int(1000 * step.changed_at), int(1000 * step.read_at))
            for key, step in told[:_MAX_TOLD]
        ]

    def _read_globals(self) -> dict[Key, int]:
        """Return the globals that are named like a step. Any thread may be raising the others."""
        values = fields(sys.modules.get("__main__"))
        if len(values) != self._global_count:
            names = list(values)
            self._global_names = sorted(
                filter(_may_be_a_step, names), key=_is_named_like_a_step, reverse=True
            )[:_MAX_GLOBALS]
            self._global_count = len(names)
        found, names = {}, self._global_names
        # The types come first, so that the probe never holds one of the job's objects.
        for name, kind in zip(names, list(map(type, map(values.get, names)))):
            value = values.get(name) if kind is int else None
            if type(value) is int and abs(value) < 1 << 60:
                found["<module>", name] = value
        return found

    def _read_locals(
        self, reader: LocalsReader, thread: ThreadCopier, sampled: Outline, now: float
    ) -> dict[Key, int]:
        """Return the followed locals.

        One that is new or has jumped may be torn, so a second read must give the same.
        """
        self._sample_number += 1
        found, doubtful = self._read_functions(reader, sampled, now), []
        for key, value in found.items():
            step = self._steps.get(key)
            if not (value in SMALL_INTEGERS or (step and step.could_become(value))):
                doubtful.append(key)
        if doubtful:
            again = self._read_functions(reader, thread.outline(), now)
            for key in doubtful:
                if again.get(key) != found[key]:
                    del found[key]
        return found

    def _read_functions(self, reader: LocalsReader, sampled: Outline, now: float) -> dict[Key, int]:
        """Return the followed locals of the functions that were in the last sample too."""
        places, frames = sampled
        if not all(map(self._functions_at.__contains__, places)):
            self._learn_places(reader, sampled, now)
        found: dict[Key, int] = {}
        named = risen = 0
        # From the outside in, and of a recursion only the outermost call.
        calls = dict(zip(map(self._functions_at.get, places), zip(places, frames)))
        for function, (place, frame) in list(calls.items())[::-1]:
            if function is None:
                continue
            last, function.seen_in_sample = function.seen_in_sample, self._sample_number
            if last < self._sample_number - 1:
                continue
            if now >= function.search_at:
                function.search(reader, frame, now)
            slots = function.named if named < _MAX_NAMED else []
            if function.risen and risen < _MAX_RISEN:
                slots = function.followed if slots else function.risen
            named, risen = named + len(function.named), risen + len(function.risen)
            values = function.read(reader, frame, slots) if slots else {}
            if values is None:  # It has returned, or has been defined anew.
                del self._functions_at[place]
            for name, value in (values or {}).items():
                found.setdefault((function.name, name), value)
        return found

    def _learn_places(self, reader: LocalsReader, sampled: Outline, now: float) -> None:
        """Note the function at each new place. One that has returned is left for the next time."""
        if max(len(self._functions_at), len(self._functions)) > _MAX_PLACES:
            self._functions_at, self._functions = {}, {}
        ignored = (torch_folder(), OUR_FOLDER, "<frozen")
        for place, frame in zip(*sampled):
            file, _, name = place
            if place in self._functions_at:
                continue
            if file.startswith(ignored) or ("/lib/python3" in file and "-packages/" not in file):
                self._functions_at[place] = None
                continue
            code_address = reader.locate(address_of(frame))[1]
            slots = reader.slots(code_address, name)
            if slots is not None:
                new = _Function(place, code_address, slots, now)
                self._functions_at[place] = self._functions.setdefault((code_address, name), new)


def _may_be_a_step(name: object) -> bool:
    if type(name) is not str:
        return False
    return _is_named_like_a_step(name) or any(word in name for word in _STEP_WORDS)


def _is_named_like_a_step(name: str) -> bool:
    return (
        f"_{name}".endswith(_STEP_ENDINGS)
        and not name.startswith(_SETTING_BEGINNINGS)
        and not any(word in name for word in _SETTING_WORDS)
    )
