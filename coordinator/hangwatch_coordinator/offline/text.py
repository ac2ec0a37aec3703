"""Reads text of any size in blocks, and undoes what terminals and launchers do to its lines."""

import io
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from hangwatch_coordinator.offline.archives import Content
from hangwatch_coordinator.offline.errors import NoDump

TIME = (
    r"(?:\d{4}-\d\d-\d\d[T _]|[A-Z][a-z]{2} [ \d]\d )?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|"
    r"[+-]\d\d:?\d\d)?"
)
PROGRESS_BAR = r"\d{1,3}%\|[^|]{0,400}\|[^\[]{0,40}\[[^\]]{0,200}\]"
"""tqdm's, from its percentage on."""
_ANY_TIME = re.compile(rf"{TIME}|(?<![\w.])\d+\.\d+s?(?![\w.])|\b\d{{10,19}}\b")
_BLOCK_CHARS = 1 << 16
_HOLE = r"\0{8,}"
"""Rotation, a crash or two writers leave runs of NULs in a log. No encoding of text has them."""
_MARKDOWN_ESCAPE = re.compile(r"(?<!\\)\\(?=[_*\[\]])")
_ESCAPE = re.compile(r"(?:\x1b|\^\[|#033)\[[0-9;?]{0,32}[A-Za-z]|\x1b\(B|[\ufeff\u200b\x00\x1a]")
_HOST = re.compile(
    r"^([A-Za-z][\w.-]*\d[\w.-]*|\d+(?:\.\d+){3}): (?<!\.py: )(?<!Error: )"  # pdsh
    r"(?=\[|Traceback| +File |[\w.]+Error\b)"
    r"|^\S{0,12}\([^()]*pid=\d+, ip=(\d[\d.]+)\)"  # Ray
    r"|^\[pod/([\w.-]+)/"  # kubectl
    r"|^[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d ([\w.-]+) \S+\[\d+\]: "  # The system's log
    r"|(?<![\w.-])([A-Za-z][\w.-]*):\d+:\d+ \[\d+\] NCCL "
)


class Block(NamedTuple):
    """Some whole lines of a file. A line that is longer than a block is split."""

    first_line: int
    text: str


def blocks(content: Content) -> Iterator[Block]:
    """Yield the text of a file in UTF-8, UTF-16 or UTF-32. Raise NoDump if it holds no text."""
    encoding = json.detect_encoding(re.sub(_HOLE.encode(), b"", content.head))
    file = io.TextIOWrapper(io.BufferedReader(content), encoding, "replace", newline="\n")
    number, has_text = 1, False
    while text := file.read(_BLOCK_CHARS) + file.readline(_BLOCK_CHARS):
        text = re.sub(_HOLE, "", text) if "\0" in text else text
        if not has_text and _is_binary(text[:4096]):
            raise NoDump("it is binary data")
        has_text = has_text or bool(text)
        text = _MARKDOWN_ESCAPE.sub("", text) if "\\_" in text else text
        if "\n" not in text.strip():
            text = text.replace("\r", "\n")
        yield Block(number, text)
        number += text.count("\n")
    if content.head and not has_text:
        raise NoDump("it is binary data")


def _is_binary(start: str) -> bool:
    """Return whether a file begins with a header of numbers, or with much that is no text."""
    junk = sum(c == "\ufffd" or not (c.isascii() or c.isprintable()) for c in start)
    return "\0\0" in start[:64] or junk > len(start) // 8


def cleaned(text: str) -> str:
    """Return the text without colours and invisible characters, and with a web page's `<` back."""
    return _ESCAPE.sub("", text).replace("\xa0", " ").replace("&lt;", "<").replace("&gt;", ">")


def host_of(prefix: str) -> str:
    """Return the host that the start of a line names, or an empty text."""
    found = _HOST.search(prefix)
    return named_host(found[found.lastindex or 0]) if found else ""


def named_host(host: str) -> str:
    """Return a host's name, or an empty text for the one that fits any machine."""
    return "" if host == "localhost" else host


@lru_cache(maxsize=1 << 12)
def writer_of(prefix: str) -> str:
    """Return a line's prefix without its times, which is equal on all lines of one process."""
    return " ".join(_ANY_TIME.sub("", prefix).split())
