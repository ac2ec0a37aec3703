"""Adds to each frame what its source says, and the lines that are shown with it."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from hangwatch_agent.base.code_masking import MaskedCode
from hangwatch_agent.base.deadline import Overdue, ReaderPool
from hangwatch_agent.base.frames import Place, RawFrame
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.linux.job_files import read_as_job
from hangwatch_agent.stacks.masked_files import MASKED_BYTES, masked_file, source_lines
from hangwatch_agent.stacks.packages import PackageFinder
from hangwatch_agent.stacks.parsing import ParsedFile, Tree
from hangwatch_agent.stacks.sampled_waits import SampledWaits
from hangwatch_agent.stacks.source_facts import read_line
from hangwatch_proto.frames.facts import NO_FACTS, SourceFacts
from hangwatch_proto.frames.waits import Wait

_MAX_HEADERS = 4
"""How many enclosing blocks are shown with a line."""
_LINE_CHARS = 160
_CACHED_FRAMES = 4000
_PARSING_CPU_S = 1.0
"""The CPU time that the facts of one stack may take. Of later frames, only the line is read."""


class Frame(NamedTuple):
    """One call on a stack, with what its source says. stacks.proto explains the fields."""

    file: str
    line: int
    function: str
    source: tuple[tuple[int, str], ...] = ()
    exit_source: tuple[tuple[int, str], ...] = ()
    facts: SourceFacts = NO_FACTS
    edited: bool = False
    package_path: str = ""
    installed: bool = False
    loop_variables: frozenset[str] = frozenset()
    """Those whose change at this line shows progress. They stay on the node."""


Stack = tuple[Frame, ...]


def is_library_file(file: str) -> bool:
    return "-packages/" in file or "/lib/python3" in file


class SourceReader:
    """Adds facts, source lines and packages to the frames of one job, and caches them."""

    def __init__(self, readers: ReaderPool, masker: Masker, *, send_text: bool) -> None:
        self.masker = masker
        self._readers, self._send_text = readers, send_text
        self._packages = PackageFinder(readers)
        self._waits = SampledWaits(self._read_bytes, self._packages)
        self._cache: dict[Place, Frame] = {}

    def annotate(
        self, pid: int, started_at: float, frames: Sequence[RawFrame], *, libraries: bool = False
    ) -> Stack:
        """Return a stack with its source. A library's is read only innermost, or if asked for."""
        if len(self._cache) > _CACHED_FRAMES:
            self._cache.clear()
        places = [Place(raw.file, raw.line, raw.function) for raw in frames]
        has_source = [
            depth == 0 or libraries or not is_library_file(place.file)
            for depth, place in enumerate(places)
        ]
        if new := {place for place in compress(places, has_source) if place not in self._cache}:
            self._read_places(pid, started_at, new)
        stack = []
        for place, is_read in zip(places, has_source, strict=True):
            frame = (is_read and self._cache.get(place)) or self._bare(place)
            is_own = not is_library_file(place.file)
            if is_own and (package := self._packages.find(pid, place.file)).path:
                path = self.masker.path(package.path)
                frame = frame._replace(package_path=path, installed=package.installed)
            stack.append(frame)
        return tuple(stack)

    def wait_of(self, pid: int, places: Sequence[Place]) -> Wait:
        """Return what a sampled stack of this process waits for. It is given innermost first."""
        return self._waits.of(pid, places)

    def lines(self, pid: int, started_at: float, file: str) -> list[str]:
        """A file's text, unmasked, for searching on this node. Empty if it cannot be read."""
        data, _ = self._read(pid, started_at, file) or (b"", False)
        return source_lines(data[:MASKED_BYTES])

    def mask_exception(
        self, pid: int, started_at: float, text: str, frames: Sequence[RawFrame]
    ) -> str:
        """Masks an exception's text, and in it the secrets that its frames' own files hold."""
        own = dict.fromkeys(raw.file for raw in frames if not is_library_file(raw.file))
        files = filter(None, (self._read_masked(pid, started_at, file) for file in own))
        return self.masker.prose(text, (secret for code, _ in files for secret in code.secrets))

    def _read_bytes(self, pid: int, file: str) -> bytes | None:
        found = self._read(pid, 0.0, file)
        return found and found[0]

    def _read_masked(
        self, pid: int, started_at: float, file: str
    ) -> tuple[MaskedCode, bool] | None:
        found = self._read(pid, started_at, file)
        return found and (masked_file(found[0]), found[1])

    def _read(self, pid: int, started_at: float, file: str) -> tuple[bytes, bool] | None:
        """The contents, and whether they were edited. None if another try may do better."""
        try:
            data, modified = self._readers.read(self, partial(read_as_job, pid, file))
        except Overdue:
            return None
        except OSError:
            # A process that has just died must not cost its siblings their source.
            return (b"", False) if os.path.exists(f"/proc/{pid}/ns/mnt") else None
        return data, modified > time.time() - (time.monotonic() - started_at) + 1

    def _read_places(self, pid: int, started_at: float, places: Iterable[Place]) -> None:
        """Put these places into the cache, except those whose file cannot be read just now."""
        by_file = defaultdict(list)
        for place in sorted(places):
            by_file[place.file].append(place)
        spent_s = 0.0
        for file, own in by_file.items():
            if (found := self._read_masked(pid, started_at, file)) is None:
                continue
            # All is read from the masked lines, so that no word of a string or comment is sent.
            (lines, _), edited = found
            parsed = ParsedFile(lines)
            for place in own:
                began_at, frame = time.thread_time(), self._bare(place)
                if 0 < place.line <= len(lines):
                    tree = parsed.tree_at(place.line) if spent_s < _PARSING_CPU_S else None
                    frame = self._described(frame._replace(edited=edited), lines, tree)
                self._cache[place] = frame
                spent_s += time.thread_time() - began_at

    def _bare(self, place: Place) -> Frame:
        return Frame(self.masker.path(place.file), place.line, place.function)

    def _described(self, frame: Frame, lines: Sequence[str], tree: Tree | None) -> Frame:
        facts, variables = read_line(tree, frame.line, lines[frame.line - 1])
        facts = facts._replace(call=self.masker.path(facts.call))
        frame = frame._replace(facts=facts, loop_variables=variables)
        if not self._send_text:
            return frame

        def quoted(numbers: Iterable[int]) -> tuple[tuple[int, str], ...]:
            mask = self.masker.path
            return tuple((n, mask(lines[n - 1]).rstrip()[:_LINE_CHARS]) for n in numbers)

        headers = [block.line for block in facts.blocks if block.line != frame.line]
        return frame._replace(
            source=quoted([*headers[-_MAX_HEADERS:], frame.line]),
            exit_source=quoted(block.line for block in facts.loop_exits),
        )
