"""Reads the locals of running functions out of the process's memory, as py-spy does from outside.

Before Python 3.13, `frame.f_locals` makes a copy that keeps the function's tensors alive, and
undoes what a debugger has set. Reading /proc/self/mem touches no object, and a wrong address gives
an error and no crash. The price is that the job runs on meanwhile, so a value may be torn.
"""

from __future__ import annotations

import os
import sys
from os import pread

from .files import Descriptor
from .frames import Frame, own_frame
from .support import fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Tuple

    Slot = Tuple[str, int, bool]
    """A local's name, its number in the frame, and whether a cell holds it."""

_WORD = 8
_HEAD = object.__basicsize__
"""Every object begins with this many bytes, of which the last word is its type."""
_OBJECT_BYTES, _TEXT_BYTES, _ITEMS, _SEARCHED_BYTES = _HEAD + 32, 256, 4, 512
_TEXT_OFFSETS = {id(str): sys.getsizeof("") - 1, id(bytes): sys.getsizeof(b"") - 1}
_UNTAGGED = ~(_WORD - 1)
"""From Python 3.14, the low bits of a frame's pointers hold flags."""
_DIGIT_BITS = sys.int_info.bits_per_digit
_DIGIT_MASK, _INT = (1 << _DIGIT_BITS) - 1, id(int)
_SMALL_INTEGERS = {id(number): number for number in range(-5, 257)}
"""Python has one object for each of these, which need not be read."""
_HAS_DATA_APART = sys.version_info >= (3, 11)
"""A frame object then only points to the frame's data."""
_HAS_TAGGED_INTEGERS = sys.version_info >= (3, 12)


class UnknownLayout(Exception):
    """This Python keeps its locals in a way that the probe does not know."""


class LocalsReader:
    """Gives the addresses of a frame's locals, and what it can tell of the objects there."""

    def __init__(self) -> None:
        """Raises OSError if the memory cannot be opened, and UnknownLayout."""
        self._memory = Descriptor(os.open("/proc/self/mem", os.O_RDONLY))
        try:
            self._find_layout(-500, (1 << 40) + 3)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._memory.close()

    def data_address(self, frame_address: int) -> int:
        """Return where a frame's locals are kept. That holds until its function returns."""
        if not _HAS_DATA_APART:
            return frame_address
        return _word(self._read(frame_address + _HEAD + _WORD, _WORD), 0)

    def addresses(self, data_address: int, code_address: int, slots: list[Slot]) -> dict[str, int]:
        """Return the address of each of these locals that is bound. `slots` must be in order.

        The result is empty if the data there is by now that of another function.
        """
        count = self._first_local + (slots[-1][1] + 1 if slots else 0)
        words = self._words(data_address, count)
        if len(words) < count or words[self._code] & _UNTAGGED != code_address:
            return {}
        found = {}
        for name, index, is_cell in slots:
            address = words[self._first_local + index] & _UNTAGGED
            if address and is_cell:
                cell = self._words(address + _HEAD - _WORD, 2)
                address = cell[1] if len(cell) == 2 and cell[0] == _CELL else address
            if address:
                found[name] = address
        return found

    def addresses_in(self, frame: Frame) -> dict[str, int]:
        """Return the address of each of a frame's bound locals."""
        code = frame.f_code
        return self.addresses(self.data_address(frame.address), id(code), slots_of(code))

    def integer(self, address: int) -> int | None:
        """Return the integer of up to 60 bits at this address, or None if it is something else."""
        small = _SMALL_INTEGERS.get(address)
        return _integer(self._read(address, _OBJECT_BYTES)) if small is None else small

    def describe(self, address: int) -> tuple[str, int]:
        """Return the kind of a value, and a number for it.

        That is an "integer" and itself, "data" such as a text or a list and a hash of how it
        begins, or an "object" and its address.
        """
        data = self._read(address, _OBJECT_BYTES)
        integer = _integer(data)
        if integer is not None:
            return "integer", integer
        kind, length = _word(data, _HEAD - _WORD), _word(data, _HEAD)
        if kind in _TEXT_OFFSETS:
            content = self._read(address + _TEXT_OFFSETS[kind], min(length, _TEXT_BYTES))
        elif kind == id(list):
            content = self._read(_word(data, _HEAD + _WORD), _WORD * min(length, _ITEMS))
        elif kind == id(tuple):
            content = self._read(address + tuple.__basicsize__, _WORD * min(length, _ITEMS))
        elif kind == id(dict):
            content = data[_HEAD:]
        elif kind in (id(float), id(bool), id(int)):
            content = data[_HEAD : _HEAD + (_WORD if kind == id(float) else _WORD + 4)]
        else:
            return "object", address
        return "data", hash((kind, length, content))

    def _find_layout(self, first: int, second: int) -> None:
        """Find this call's own code and arguments in its frame, and check that they read right."""
        frame = own_frame()
        data_address = self.data_address(frame.address)
        words = [word & _UNTAGGED for word in self._words(data_address, _SEARCHED_BYTES // _WORD)]
        if id(frame.f_code) not in words or id(second) not in words:
            raise UnknownLayout
        self._code = words.index(id(frame.f_code))
        self._first_local = words.index(id(second)) - frame.f_code.co_varnames.index("second")
        found = self.addresses_in(frame)
        if [self.integer(found.get(name, 0)) for name in ("first", "second")] != [first, second]:
            raise UnknownLayout

    def _read(self, address: int, size: int) -> bytes:
        try:
            return pread(self._memory.number, size, address)
        except (OSError, OverflowError):
            return b""

    def _words(self, address: int, count: int) -> list[int]:
        data = self._read(address, _WORD * count)
        return memoryview(data[: len(data) & _UNTAGGED]).cast("Q").tolist()


def slots_of(code: CodeType) -> list[Slot]:
    """Return a function's locals, in the order in which its frame keeps them."""
    plain, cells = code.co_varnames, code.co_cellvars + code.co_freevars
    # Where the data is apart, an argument that is also a cell has one slot for both.
    rest = [name for name in cells if not (_HAS_DATA_APART and name in plain)]
    return [(name, index, name in cells) for index, name in enumerate([*plain, *rest])]


def _word(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + _WORD], sys.byteorder)


def _integer(data: bytes) -> int | None:
    if len(data) < _HEAD + 2 * _WORD:
        return None
    kind, size, digits = memoryview(data[_HEAD - _WORD : _HEAD + 2 * _WORD]).cast("q")
    if kind != _INT:
        is_numpys = kind == id(fields(sys.modules.get("numpy")).get("int64", int))
        return size if is_numpys and abs(size) < 1 << 60 else None
    if _HAS_TAGGED_INTEGERS:
        size = (size >> 3) * (1 - (size & 3))
    if not -2 <= size <= 2:
        return None
    value = digits & _DIGIT_MASK if size else 0
    if size in (-2, 2):
        value |= (digits >> 32 & _DIGIT_MASK) << _DIGIT_BITS
    return -value if size < 0 else value


def _cell_type(value: None = None) -> type:
    """Return the type of a cell, which `types` names only from Python 3.8."""
    return type((lambda: value).__closure__[0])  # type: ignore[index]


_CELL = id(_cell_type())
