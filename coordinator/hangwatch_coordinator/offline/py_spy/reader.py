"""Finds py-spy's dumps in a text of any size, and keeps only the blocks around them."""

import re

from hangwatch_coordinator.offline.errors import DumpError, NoDump
from hangwatch_coordinator.offline.py_spy import json_dump, streams, text_dump
from hangwatch_coordinator.offline.py_spy.dumps import DumpedProcess
from hangwatch_coordinator.offline.text import Block, cleaned

MOST_CHARS = 256 << 20
"""Of the blocks that are kept, in all files together."""

_TRIGGERS = ("Thread ", '"thread_id"')
_DUMP = re.compile(
    r'Thread (?:\d+|0x\w+)(?: \((?:idle|active|gil)|: ["“]|\s*$)|"owns_gil"|"frames"', re.M
)
# The file's own words are never quoted: it may be anything.
_PY_SPY_ERRORS = [
    (r"Permission Denied: Try running", "permission was denied (run it as root)"),
    (r"Error: Failed to get process executable name", "the process was gone"),
    (r"Error: Failed to find (?:a )?python", "the process was not Python"),
    (r"Error: Failed to suspend process", "the process is stopped or traced (use --nonblocking)"),
    (r"Error: Unsupported [\w -]{0,20}version of Python", "it does not know that Python version"),
]
_OTHER_FORMS = [
    (r"\A\s*\Z", "it is empty"),
    (r"<svg|speedscope\.app|\A.*:\d+\);\w", "it is a profile from `py-spy record`, not a dump"),
    (
        r"profiling_name['\"]:",
        "it holds Flight Recorder's entries, but not as a pickle or pure JSON",
    ),
    (r'\A\s*\{\s*"(?:jobs|incidents|format)"', "it is a report of hangwatch's, with no evidence"),
]


class StackDumpReader:
    """Collects the parts of one file that hold py-spy's dumps, and then parses them."""

    def __init__(self, kept_chars: int = 0) -> None:
        self.kept_chars = kept_chars
        self._start = ""
        self._kept: list[Block] = []
        self._before: Block | None = None
        self._is_open = False

    def read(self, block: Block) -> None:
        """Keep a block that has a dump, and those beside it, in which the dump may begin or end."""
        self._start = self._start or block.text
        text = block.text
        has_dump = any(t in text for t in _TRIGGERS) and bool(_DUMP.search(cleaned(text)))
        new = [self._before, block] if has_dump else [block] if self._is_open else []
        for each in filter(None, new):
            self._kept.append(each)
            self.kept_chars += len(each.text)
        if self.kept_chars > MOST_CHARS:
            raise DumpError(f"with it, py-spy's dumps are over the limit of {MOST_CHARS >> 20} MiB")
        self._before, self._is_open = None if new else block, has_dump

    def result(self, *, is_log: bool) -> tuple[list[DumpedProcess], list[str]]:
        """Return the dumped processes, and why py-spy failed on any others.

        In a log that shows a failure, a dump that was cut off by it is no error.
        """
        texts = [cleaned(block.text) for block in self._kept] or [cleaned(self._start)]
        failures = [cause for p, cause in _PY_SPY_ERRORS if any(re.search(p, t) for t in texts)]
        try:
            processes = self._processes()
        except DumpError:
            if not is_log:
                raise
            return [], ["its dump is cut off or damaged"]
        if processes or is_log:
            return processes, failures
        if failures:
            raise NoDump(f"py-spy wrote an error in place of stacks: {failures[0]}")
        for pattern, cause in _OTHER_FORMS:
            if re.search(pattern, cleaned(self._start)):
                raise NoDump(cause)
        return [], []

    def _processes(self) -> list[DumpedProcess]:
        processes = []
        for stream in streams.split(self._kept):
            if json_dump.holds_json(stream):
                processes += json_dump.parse(stream)
            if any("Thread " in line for _, line in stream.lines):
                processes += text_dump.parse(stream)
        if any(p.exit or any(thread.frames for thread in p.threads) for p in processes):
            return processes
        if processes:
            raise DumpError(
                "its threads have no frames: it is cut off, or the stacks were not read"
            )
        return []
