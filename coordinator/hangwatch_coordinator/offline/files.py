"""Finds the files that `analyze` is given, and opens them."""

import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hangwatch_coordinator.incidents.store import DOCUMENT, EVIDENCE
from hangwatch_proto.errors import HangwatchError

MOST_FILES = 100_000
STDIN = Path("-")


class _CountedFile(io.FileIO):
    """A file that tells how many bytes each read gave."""

    on_read: Callable[[int], None]

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self.on_read(count or 0)
        return count


def open_counted(path: Path, on_read: Callable[[int], None]) -> io.BufferedReader:
    """Open a file or standard input, and tell `on_read` how many bytes each read gives."""
    file = _CountedFile(0, closefd=False) if path == STDIN else _CountedFile(path)
    file.on_read = on_read
    return io.BufferedReader(file)


def size_of(path: Path) -> int | None:
    """Return the size of a file in bytes, or None for a pipe."""
    return path.stat().st_size if path != STDIN and os.path.isfile(path) else None


def is_incident(folder: Path) -> bool:
    return os.path.isfile(folder / DOCUMENT) or os.path.isfile(folder / EVIDENCE)


def walk(top: Path) -> Iterator[Path]:
    """Yield the files and incident folders below a folder in natural order, hidden ones aside."""

    def refuse(error: OSError) -> None:
        raise HangwatchError(f"cannot read {error.filename}: {error.strerror}")

    count = 0
    for folder, subfolders, names in os.walk(top, onerror=refuse):
        subfolders[:] = sorted((s for s in subfolders if not s.startswith(".")), key=natural)
        count += 1 + len(names)
        if count > MOST_FILES:
            raise HangwatchError(f"{top} holds more than {MOST_FILES:,} files", "Name the dumps.")
        if is_incident(Path(folder)):
            subfolders.clear()
            yield Path(folder)
            continue
        for name in sorted(names, key=natural):
            if not name.startswith(".") and os.path.isfile(path := Path(folder, name)):
                yield path


def natural(name: str) -> list[tuple[str, int]]:
    """Return a sort key that puts node9 before node10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,18})", name)]
