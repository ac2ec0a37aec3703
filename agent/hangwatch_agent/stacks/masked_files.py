"""Masks whole source files, each only once, since tokenizing a large one takes a tenth of a second.

Files are known by their contents, so that all jobs, attempts and profiles share the work.
"""

import hashlib
import threading
import zlib
from collections import OrderedDict

from hangwatch_agent.base.code_masking import MaskedCode, mask_code
from hangwatch_proto.frames.syntax import LINE_CHARS

MASKED_BYTES = 1 << 20
"""Lines that lie further into a file are not shown. Such a file is generated, or holds data."""
_KEPT_BYTES = 4 << 20
"""Of compressed text, which is enough for a thousand files of a library."""

_kept: OrderedDict[bytes, tuple[bytes, frozenset[str]]] = OrderedDict()
_lock = threading.Lock()  # Over `_kept`: a profile reads source on a thread of its own.


def source_lines(data: bytes) -> list[str]:
    """Split a file into lines as Python counts them. They are not masked."""
    return [line.decode("utf-8-sig", "replace").expandtabs(4) for line in data.splitlines()]


def source_line(data: bytes, line: int) -> str:
    """Return the start of one line of a file, which is not masked. Empty if there is none."""
    found = b"".join(data.splitlines()[line - 1 : line])[:LINE_CHARS]
    return "".join(source_lines(found))


def masked_file(data: bytes) -> MaskedCode:
    """Return the masked lines of a file, up to `MASKED_BYTES` of it."""
    if len(data) > MASKED_BYTES:
        data = data[: data.rfind(b"\n", 0, MASKED_BYTES) + 1]
    if not data:
        return mask_code([])
    digest = hashlib.blake2b(data, digest_size=16).digest()
    with _lock:
        if kept := _kept.get(digest):
            _kept.move_to_end(digest)
            return MaskedCode(zlib.decompress(kept[0]).decode().split("\n"), kept[1])
    code = mask_code(source_lines(data))
    with _lock:
        _kept[digest] = zlib.compress("\n".join(code.lines).encode(), 1), code.secrets
        while sum(len(packed) for packed, _ in _kept.values()) > _KEPT_BYTES:
            _kept.popitem(last=False)
    return code
