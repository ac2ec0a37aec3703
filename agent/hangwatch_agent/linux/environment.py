"""Reads the variables that a process has now, from its memory. That does not pause it.

/proc/PID/environ has only those of the last exec, and a new process title overwrites it. The C
library's `environ` also has what `os.environ` was given since.
"""

import os
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import takewhile

from hangwatch_agent.linux import procfs

_Read = Callable[[int, int], bytes]
"""From a size and an address to the bytes there, or fewer."""

_SYMBOL = b"environ"
_GNU_HASH = reduce(lambda value, byte: (33 * value + byte) % (1 << 32), _SYMBOL, 5381)
_LIBC = re.compile(r"/(?:libc[.-]|ld-musl-)[^/]*$")
_MOST_VARIABLES, _MOST_BYTES = 4096, 4096
"""Longer values are cut."""
_MOST_ENTRIES = 256
"""Of a dynamic section, and of a hash chain."""
_ET_EXEC, _PT_DYNAMIC, _DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 2, 2, 5, 6, 0x6FFFFEF5


def current_environment(pid: int) -> dict[str, str] | None:
    """Return a process's environment as it is now, from its memory.

    None if ptrace is denied, or the program is not a 64-bit one with a shared C library.
    """
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            read = partial(os.pread, memory.fileno())
            found = (_find_symbol(read, start) for start in _starts_of_program_and_libc(pid))
            address = next(filter(None, found), None)
            return _variables(read, address) if address else None
    except (OSError, OverflowError, LookupError, ZeroDivisionError, struct.error):
        return None


def _starts_of_program_and_libc(pid: int) -> list[int]:
    """Return where the program and the C library are mapped.

    The program comes first: if it has a copy of the symbol, the library uses that one.
    """
    program = os.readlink(f"/proc/{pid}/exe")
    starts: dict[bool, int] = {}
    for line in procfs.read_text(f"/proc/{pid}/maps").splitlines():
        if line.endswith(program) or _LIBC.search(line):
            starts.setdefault(not line.endswith(program), int(line.partition("-")[0], 16))
    return [starts[is_libc] for is_libc in sorted(starts)]


def _find_symbol(read: _Read, start: int) -> int | None:
    """Look a symbol up as the dynamic linker does, in the ELF file that is mapped at `start`."""
    kind, headers_at, header_count = struct.unpack("=16xH14xQ16xH", read(58, start))
    bias = 0 if kind == _ET_EXEC else start
    headers = dict(struct.iter_unpack("=I12xQ32x", read(56 * header_count, start + headers_at)))
    entries = struct.iter_unpack("=qQ", read(16 * _MOST_ENTRIES, bias + headers[_PT_DYNAMIC]))
    # glibc has added the bias to these addresses, and musl has not.
    tables = {tag: at + bias * (at < bias) for tag, at in takewhile(lambda e: e[0], entries)}
    for index in _candidates(read, tables[_DT_GNU_HASH]):
        name_at, section, value = struct.unpack("=I2xHQ", read(16, tables[_DT_SYMTAB] + 24 * index))
        if section and read(len(_SYMBOL) + 1, tables[_DT_STRTAB] + name_at) == _SYMBOL + b"\0":
            return int(bias + value)
    return None


def _candidates(read: _Read, table_at: int) -> Iterator[int]:
    """Yield the indexes of the symbols in the name's bucket of the GNU hash table."""
    bucket_count, first_hashed, filter_words = struct.unpack("=3I", read(12, table_at))
    buckets_at = table_at + 16 + 8 * filter_words
    (first,) = struct.unpack("=I", read(4, buckets_at + 4 * (_GNU_HASH % bucket_count)))
    if first < max(first_hashed, 1):
        return
    chain = read(4 * _MOST_ENTRIES, buckets_at + 4 * (bucket_count + first - first_hashed))
    for index, (hashed,) in enumerate(struct.iter_unpack("=I", chain), first):
        yield index
        if hashed & 1:
            return


def _variables(read: _Read, symbol_at: int) -> dict[str, str]:
    (array_at,) = struct.unpack("=Q", read(8, symbol_at))
    pointers = (at for (at,) in struct.iter_unpack("=Q", read(8 * _MOST_VARIABLES, array_at)))
    texts = (read(_MOST_BYTES, at).partition(b"\0")[0] for at in takewhile(bool, pointers))
    return dict(os.fsdecode(text).partition("=")[::2] for text in texts)
