"""Reads from the name of a file which rank it belongs to."""

import re
from pathlib import PurePath

RANK = re.compile(r"(?<![a-z])(?:rank[ _=-]?|r)(\d{1,7})(?!\d|[a-z])", re.I)
EXTENSIONS = re.compile(r"(?:\.(?:txt|log|out|err|jsonl?|dump|pkl|pickle|gz|bz2|xz))+$", re.I)
_COPY = re.compile(r" \(\d+\)$")


def stem_of(path: PurePath) -> str:
    """Return a file's name without extensions, or the number that a second download gets."""
    return _COPY.sub("", EXTENSIONS.sub("", path.name))


def spelled_rank(path: PurePath) -> int | None:
    """Return the rank in a path such as `rank3.txt`, `trace_rank_3` or `rank3/dump`."""
    numbers = RANK.findall(stem_of(path))
    if not numbers and RANK.fullmatch(path.parent.name):
        numbers = RANK.findall(path.parent.name)
    return int(numbers[-1]) if numbers else None
