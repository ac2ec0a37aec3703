"""Adds source lines to frames."""

import os
import re
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from hangwatch_agent.base.code_masking import MaskedCode
from hangwatch_agent.base.deadline import Overdue, ReaderPool
from hangwatch_agent.base.frames import Place, RawFrame
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.linux.job_files import read_as_job
from hangwatch_agent.stacks.blocks import block_at, enclosing_blocks
from hangwatch_agent.stacks.branches import is_one_sided
from hangwatch_agent.stacks.loop_exits import loop_exits
from hangwatch_agent.stacks.masked_files import masked_file, source_lines
from hangwatch_agent.stacks.packages import PackageFinder
from hangwatch_agent.stacks.sampled_waits import SampledWaits
from hangwatch_proto.frames.waits import Wait

_MAX_HEADERS = 4
"""How many enclosing blocks are shown with a line."""
_LINE_CHARS = 160
_CACHED_FRAMES = 4000
_LIBRARY = re.compile(r"-packages/|/lib/python\d")
_HANDS_TO = re.compile(
    r"\b(\w+)\.(?:put|put_nowait|set|set_result|notify|notify_all|release|acquire|task_done)\("
    r"|\b(\w+)\.get\((?:\)|timeout|block|True)"  # A queue's `get`, and not a dict's.
    r"|\bwith (?:\w+\.)*(\w+):"
)
"""A use of a queue, event or lock that may end another thread's wait."""
_POLLS = re.compile(r"\.(?:poll|is_alive|done|ready|is_set|empty|qsize)\(|returncode|exitcode")
"""A question whether a thread or a process has finished."""
_COUNTS = re.compile(r"\bin (?:itertools\.)?(?:range|count|cycle)\(")
_LEAVES = re.compile(r"\b(?:break|return)\b")
_BIDES = re.compile(r"\bexcept\b|sleep\(|\.wait\(")
"""With the two above: a counted loop that leaves on success, and else waits, is a retry loop."""


class Frame(NamedTuple):
    """One call on a stack, with what its source says. watch.proto explains the fields."""

    file: str
    line: int
    function: str
    source: tuple[tuple[int, str], ...] = ()
    hands_to: tuple[str, ...] = ()
    polls: bool = False
    edited: bool = False
    loop_variables: frozenset[str] = frozenset()
    package_path: str = ""
    installed: bool = False
    loop_exits: tuple[tuple[int, str], ...] = ()
    is_one_sided: bool = False


Stack = tuple[Frame, ...]


def is_library_file(file: str) -> bool:
    return bool(_LIBRARY.search(file))


class SourceReader:
    """Adds source lines and packages to the frames of one job, and caches them."""

    def __init__(self, readers: ReaderPool, masker: Masker, *, send_text: bool) -> None:
        self.masker = masker
        self._readers, self._send_text = readers, send_text
        self._packages = PackageFinder(readers)
        self._waits = SampledWaits(self._read_bytes, self._packages)
        self._cache: dict[tuple[str, int, str], Frame] = {}

    def annotate(
        self, pid: int, started_at: float, frames: Sequence[RawFrame], *, libraries: bool = False
    ) -> Stack:
        """Library frames get source only where they are innermost, or with `libraries`."""
        if len(self._cache) > _CACHED_FRAMES:
            self._cache.clear()
        files: dict[str, tuple[MaskedCode, bool] | None] = {}
        stack = []
        for depth, raw in enumerate(frames):
            key = raw.file, raw.line, raw.function
            is_library = is_library_file(raw.file)
            frame = Frame(self.masker.path(raw.file), raw.line, raw.function)
            if depth == 0 or libraries or not is_library:
                if cached := self._cache.get(key):
                    frame = cached
                else:
                    if raw.file not in files:
                        files[raw.file] = self._read_masked(pid, started_at, raw.file)
                    if file := files[raw.file]:
                        frame = self._cache[key] = self._describe(frame, *file)
            if not is_library and (package := self._packages.find(pid, raw.file)).path:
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
        return source_lines(data)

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

    def _describe(self, frame: Frame, code: MaskedCode, edited: bool) -> Frame:
        """All is read from the masked lines, so that no word of a string or comment is sent."""
        lines = code.lines
        if not 0 < frame.line <= len(lines):
            return frame
        headers, start = enclosing_blocks(lines, frame.line - 1)
        variables = frozenset(
            name for at in [*headers, frame.line - 1] for name in _progress_variables(lines, at)
        )
        if not self._send_text:
            return frame._replace(loop_variables=variables)
        shown = [*headers[-_MAX_HEADERS:], frame.line - 1]
        body = "\n".join(block_at(lines, start))

        def quoted(indexes: Sequence[int]) -> tuple[tuple[int, str], ...]:
            mask = self.masker.path
            return tuple((at + 1, mask(lines[at]).rstrip()[:_LINE_CHARS]) for at in indexes)

        return frame._replace(
            source=quoted(shown),
            loop_exits=quoted(loop_exits(lines, frame.line - 1)),
            hands_to=tuple(sorted({"".join(names)[:64] for names in _HANDS_TO.findall(body)})[:16]),
            polls=bool(_POLLS.search(body)),
            edited=edited,
            is_one_sided=is_one_sided(lines, frame.line - 1),
            loop_variables=variables,
        )


def _progress_variables(lines: Sequence[str], index: int) -> list[str]:
    """Those of a `for` loop, unless it only tries one thing again and again."""
    loop = re.match(r"\s*(?:async )?for (.+?) in\b", lines[index])
    if loop is None:
        return []
    body = "\n".join(block_at(lines, index)[1:])
    retries = _COUNTS.search(lines[index]) and _LEAVES.search(body) and _BIDES.search(body)
    return [] if retries else re.findall(r"\w+", loop[1])
