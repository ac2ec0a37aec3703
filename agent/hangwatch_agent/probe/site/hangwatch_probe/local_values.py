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
from .support import fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, List, Tuple

    Slots = List[Tuple[str, int]]
    """Some of a function's locals, each as its name and its number in the frame."""

_WORD = 8
_HEAD = object.__basicsize__
"""Every object begins with this many bytes, of which the last word is its type."""
_BEGINS_WITH_COUNT = _HEAD == 2 * _WORD
"""Debug and free-threaded builds have other fields before the reference count."""
_OBJECT_BYTES = _HEAD + 32
"""The first read of an object takes this much, which holds an integer or the length of a text."""
_HASHED_CHARS, _HASHED_ITEMS = 256, 4
"""A hash covers only the start of a text, a list or a tuple."""
_SEARCHED_WORDS = 64
"""How far into a frame or a code object its fields are searched for."""
_MAX_NAMES, _MAX_FUNCTIONS = 512, 4096
_ASCII_OFFSET, _UNICODE_OFFSET = sys.getsizeof("") - 1, sys.getsizeof(chr(233) * 2) - 3
_BYTES_OFFSET = sys.getsizeof(b"") - 1
_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}
"""By the bytes that a text takes for each character. Python knows these without an import."""
_STATE_SHIFT = 8 if _HEAD > 16 and sys.version_info >= (3, 14) else 2
"""The bits of a text's state that come before its width. A free-threaded build has more."""
_UNTAGGED = ~(_WORD - 1)
"""From Python 3.14, the low bits of a frame's pointers hold flags."""
_DIGIT_BITS = sys.int_info.bits_per_digit
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1
SMALL_INTEGERS = range(-5, 257)
"""Python has one object for each of these. It need not be read, so it cannot be torn."""
_SMALL_AT = {id(number): number for number in SMALL_INTEGERS}
_FRAME_POINTS_TO_ITS_DATA = sys.version_info >= (3, 11)
_HAS_TAGGED_INTEGERS = sys.version_info >= (3, 12)
_INT, _STR, _BYTES, _LIST, _TUPLE, _DICT = map(id, (int, str, bytes, list, tuple, dict))
_FLOAT, _BOOL, _NONE = id(float), id(bool), id(None)


class UnknownLayout(Exception):
    """This Python keeps its locals in a way that the probe does not know."""


class LocalsReader:
    """Gives the addresses of a frame's locals, and what it can tell of the objects there.

    It does not check that the descriptor is still its own. Any other file is empty that far in.
    """

    def __init__(self) -> None:
        """Raises OSError if the memory cannot be opened, and UnknownLayout."""
        self._slots: dict[tuple[int, str], Slots] = {}
        self._memory = Descriptor(os.open("/proc/self/mem", os.O_RDONLY))
        try:
            self._find_layout()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._memory.close()

    def locate(self, frame_address: int) -> tuple[int, int]:
        """Return the addresses of a frame's data and its code, which hold until it returns."""
        data_address = self._data_address(frame_address)
        return data_address, self._word_at(data_address + _WORD * self._code) & _UNTAGGED

    def slots(self, code_address: int, function: str) -> Slots | None:
        """Return all locals of the code at this address, or None if it is not this function's."""
        key = code_address, function
        if key not in self._slots:
            words = self._words(code_address, _SEARCHED_WORDS)
            if len(words) <= max(self._name, *self._name_tuples):
                return None
            if self._text(words[self._name]) != function[:_HASHED_CHARS]:
                return None
            if len(self._slots) > _MAX_FUNCTIONS:
                self._slots = {}
            names = [name for at in self._name_tuples for name in self._texts(words[at])]
            self._slots[key] = [(name, number) for number, name in enumerate(names)]
        return self._slots[key]

    def addresses(
        self, data_address: int, code_address: int, slots: Slots
    ) -> dict[str, int] | None:
        """Return the address of each of these locals that is bound. `slots` must be in order.

        Return None if the data there is by now that of another function.
        """
        count = self._first_local + (slots[-1][1] + 1 if slots else 0)
        words = self._words(data_address, count)
        if len(words) < count or words[self._code] & _UNTAGGED != code_address:
            return None
        found = {}
        for name, number in slots:
            address = words[self._first_local + number] & _UNTAGGED
            if address:
                found[name] = address
        return found

    def addresses_in(self, frame_address: int, function: str) -> dict[str, int]:
        """Return the address of each of a frame's bound locals."""
        data_address, code_address = self.locate(frame_address)
        slots = self.slots(code_address, function)
        return (slots and self.addresses(data_address, code_address, slots)) or {}

    def integer(self, address: int) -> int | None:
        """Return the integer of up to 60 bits at this address, or None if it is something else."""
        small = _SMALL_AT.get(address)
        if small is not None:
            return small
        data = self._object_at(address)[1]
        return None if _is_freed(data) else _integer(data)

    def describe(self, address: int) -> tuple[str, int]:
        """Return the kind of a value, and a number for it.

        That is an "integer" and itself, "data" such as a text or a list and a hash of how it
        begins, an "object" and its address, or "none".
        """
        address, data = self._object_at(address)
        integer = _integer(data)
        if integer is not None:
            return "integer", integer
        kind, length = _word(data, _HEAD - _WORD), _word(data, _HEAD)
        if kind == _STR:
            content = self._characters(address, data)[0]
        elif kind == _BYTES:
            content = self._read(address + _BYTES_OFFSET, min(length, _HASHED_CHARS))
        elif kind in (_LIST, _TUPLE):
            items = _word(data, _HEAD + _WORD) if kind == _LIST else address + tuple.__basicsize__
            content = self._read(items, _WORD * min(length, _HASHED_ITEMS))
        elif kind in (_DICT, _FLOAT, _BOOL, _INT):  # A dict's head changes with its contents.
            content = data[_HEAD : {_DICT: None, _FLOAT: _HEAD}.get(kind, _HEAD + _WORD + 4)]
        else:
            return ("none", 0) if address in (_NONE, 0) else ("object", address)
        return "data", hash((kind, length, content))

    def _find_layout(self) -> None:
        """Find the fields in a frame and a code object of our own, and check what they give."""
        free = -500

        def specimen(plain: int) -> bool:
            cell = plain + free
            self._find_fields(sys._getframe(), plain)
            found = self.addresses_in(id(sys._getframe()), "specimen")
            read = [self.integer(found.get(name, 0)) for name in ("plain", "cell", "free")]
            return read == [plain, (lambda: cell)(), free]

        try:
            is_known = specimen((1 << 40) + 3)
        except ValueError:
            is_known = False
        if not is_known:
            raise UnknownLayout

    def _find_fields(self, frame: Any, first_local: int) -> None:
        """Raises ValueError if one of them is not there."""
        code = frame.f_code
        words = self._words(self._data_address(id(frame)), _SEARCHED_WORDS)
        words = [word & _UNTAGGED for word in words]
        self._code, self._first_local = words.index(id(code)), words.index(id(first_local))
        words = self._words(id(code), min(_SEARCHED_WORDS, type(code).__basicsize__ // _WORD))
        self._name = words.index(id(code.co_name))
        names = [code.co_varnames, code.co_cellvars, code.co_freevars]
        if _FRAME_POINTS_TO_ITS_DATA:  # Those releases keep all three in one tuple.
            names = [sum(names, ())]
        found = [tuple(self._texts(word)) for word in words]
        self._name_tuples = [found.index(each) for each in names]

    def _data_address(self, frame_address: int) -> int:
        if _FRAME_POINTS_TO_ITS_DATA:
            return self._word_at(frame_address + _HEAD + _WORD)
        return frame_address

    def _object_at(self, address: int) -> tuple[int, bytes]:
        """Return the address and the start of an object, or of the one that a cell there holds."""
        data = self._read(address, _OBJECT_BYTES)
        if _word(data, _HEAD - _WORD) != _CELL:
            return address, data
        address = _word(data, _HEAD)
        return address, self._read(address, _OBJECT_BYTES)

    def _texts(self, address: int) -> list[str]:
        """Return the texts in the tuple at this address. Empty if there is no tuple."""
        data = self._read(address, _OBJECT_BYTES)
        if _word(data, _HEAD - _WORD) != _TUPLE or _word(data, _HEAD) > _MAX_NAMES:
            return []
        return list(map(self._text, self._words(address + tuple.__basicsize__, _word(data, _HEAD))))

    def _text(self, address: int) -> str:
        data = self._read(address, _OBJECT_BYTES)
        if _word(data, _HEAD - _WORD) != _STR:
            return ""
        characters, width = self._characters(address, data)
        return characters.decode(_ENCODINGS.get(width, "latin-1"), "replace")

    def _characters(self, address: int, data: bytes) -> tuple[bytes, int]:
        """Return the start of the text whose head is `data`, and the bytes for each character."""
        state = _word(data, _HEAD + 2 * _WORD) >> _STATE_SHIFT
        width, is_ascii = state & 7, state >> 4 & 1
        size = width * min(_word(data, _HEAD), _HASHED_CHARS)
        return self._read(address + (_ASCII_OFFSET if is_ascii else _UNICODE_OFFSET), size), width

    def _read(self, address: int, size: int) -> bytes:
        try:
            return pread(self._memory.number, size, address)
        except (OSError, OverflowError):
            return b""

    def _words(self, address: int, count: int) -> list[int]:
        data = self._read(address, _WORD * count)
        return memoryview(data[: len(data) & _UNTAGGED]).cast("Q").tolist()

    def _word_at(self, address: int) -> int:
        return _word(self._read(address, _WORD), 0)


def _word(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + _WORD], sys.byteorder)


def _is_freed(data: bytes) -> bool:
    """Return whether an object has a link to other free memory in place of its reference count.

    The rest of a freed integer looks whole, and may be one that the probe itself has just used.
    """
    return _BEGINS_WITH_COUNT and not 0 < _word(data, 0) < 1 << 32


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
