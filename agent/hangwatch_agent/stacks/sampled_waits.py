"""Tells what a sampled stack waits for, cheaply enough for every sample of every rank.

Only the wait comes of it and no text, so the one line that it may need is parsed without masking.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hangwatch_agent.base.frames import Place
from hangwatch_agent.stacks.masked_files import source_line
from hangwatch_agent.stacks.packages import PackageFinder
from hangwatch_proto.frames.locations import Location, locate
from hangwatch_proto.frames.statements import read_lines
from hangwatch_proto.frames.waits import Wait, wait_in_frames

_MAX_CACHED_LINES = 8192
_MAX_CACHED_BYTES = 1 << 20
"""Of whole files. A job's samples keep finding new lines in the same few."""

ReadFile = Callable[[int, str], bytes | None]
"""Reads a file as a process sees it. None means that another try may do better."""


class LocatedPlace(NamedTuple):
    """A sampled frame, as the table of waits takes it."""

    function: str
    location: Location


class SampledWaits:
    """Looks the sampled stacks of one job up in the table of waits."""

    def __init__(self, read_file: ReadFile, packages: PackageFinder) -> None:
        self._read_file, self._packages = read_file, packages
        self._lines: dict[Place, Wait] = {}
        self._files: dict[str, bytes] = {}

    def of(self, pid: int, places: Sequence[Place]) -> Wait:
        """Return the wait that the frames show, or else the one that the innermost line shows."""
        located = (LocatedPlace(each.function, self._locate(pid, each.file)) for each in places)
        if shown := wait_in_frames(located):
            return shown.wait
        return self._of_line(pid, places[0]) if places else Wait.NONE

    def _locate(self, pid: int, file: str) -> Location:
        location = locate(file)
        return location if location.package else locate(file, *self._packages.find(pid, file))

    def _of_line(self, pid: int, place: Place) -> Wait:
        if (known := self._lines.get(place)) is not None:
            return known
        if (data := self._contents(pid, place.file)) is None:
            return Wait.NONE
        if len(self._lines) > _MAX_CACHED_LINES:
            self._lines = {}
        wait = self._lines[place] = read_lines(((place.line, source_line(data, place.line)),)).wait
        return wait

    def _contents(self, pid: int, file: str) -> bytes | None:
        data = self._files.get(file)
        if data is None and (data := self._read_file(pid, file)) is not None:
            if len(data) + sum(map(len, self._files.values())) > _MAX_CACHED_BYTES:
                self._files = {}
            self._files[file] = data
        return data
