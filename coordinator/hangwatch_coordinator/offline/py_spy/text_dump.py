"""Reads py-spy's text form, and skips the log lines in between."""

import re
from functools import lru_cache
from typing import cast

from hangwatch_coordinator.model.evidence import Exit, OomVerdict
from hangwatch_coordinator.model.saved import SNAPSHOT_AT
from hangwatch_coordinator.model.stacks import Frame
from hangwatch_coordinator.offline.py_spy.dumps import DumpedProcess, DumpedThread, frame_of
from hangwatch_coordinator.offline.py_spy.streams import Stream
from hangwatch_proto import limits
from hangwatch_proto.formats.py_spy import integer_in

_LONGEST_FRAME = 4096
_PROCESS = re.compile(r"(Parent )?Process (\d{1,10}):(?: (.*))?")
_VERSION = re.compile(r"Python v\d")
_THREAD_HEAD = r"Thread (\d{1,20}|0x[0-9A-Fa-f]{1,16})"
_THREAD = re.compile(_THREAD_HEAD + r'(?: \((idle|active|gil|active\+gil)\))?(?:: ["“](.*)["”])?')
_PYTHON_FRAME = re.compile(r"(?:([\w.<>]+) |(?=\(\S+\.py:))\((.+\.py|<.+>|[^ ()]+):(\d{1,9})\)")
"""It has no name if a web page has taken `<module>` for a tag, and swallowed it."""
_NATIVE_FRAME = re.compile(
    r"(\S.*) \(([^ ()]+\.(?:so[\d.]*|py|c|cc|cpp|h|hpp|pyx)|python[\d.]*)(?::(\d{1,9}))?\)"
)
_LOCAL = re.compile(r"(\w+): (.*)")
_RANK_OPTION = re.compile(r"(?:^| )--(local[-_]|global[-_])?rank[= ](\d{1,7})(?!\S)")
_EXIT = re.compile(
    r"Exit code: (-?\d{1,3}|None)\.(?: OOM kill: (certain|likely|no|unreadable)\.)? ?(.*)"
)


def parse(stream: Stream) -> list[DumpedProcess]:
    """Return the processes whose dumps are in the stream."""
    reader = _Reader(stream.labels)
    for number, line in stream.lines:
        reader.read(number, line)
    return reader.processes


class _Reader:
    """Reads the lines of one stream, and collects the dumps in them."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.processes: list[DumpedProcess] = []
        self._labels = labels
        self._announced: list[DumpedProcess] = []
        """`Process` lines since the last thread. A job's log may have printed some of them."""
        self._confirmed: DumpedProcess | None = None
        self._thread: DumpedThread | None = None
        self._thread_indent = self._frame_indent = 0

    def read(self, number: int, line: str) -> None:
        text = line.lstrip()
        indent = len(line) - len(text)
        thread = self._thread
        if thread and len(text) < _LONGEST_FRAME and (frame := _frame(text)):
            self._add_frame(thread, frame, indent)
        elif thread and thread.frames and indent > self._frame_indent + 4:
            if (local := _LOCAL.fullmatch(text)) and (value := integer_in(local[2])) is not None:
                thread.add_integer(local[1], value)
        elif header := _THREAD.fullmatch(text):
            self._begin_thread(header, indent)
        elif process := _PROCESS.fullmatch(text):
            self._announce(bool(process[1]), int(process[2]), process[3] or "")
        elif self._announced and _VERSION.match(text):
            self._confirmed, self._thread = self._announced[-1], None
        elif self._announced and (exit_ := _EXIT.fullmatch(text)):
            self._announced[-1].exit = _exit(self._announced[-1].pid, exit_)

    def _add_frame(self, thread: DumpedThread, frame: Frame, indent: int) -> None:
        """Add a frame if it is indented like the others, or a paste took all indentation away."""
        if not thread.frames or self._frame_indent <= self._thread_indent < indent:
            thread.frames, self._frame_indent = [frame], indent
        elif abs(indent - self._frame_indent) <= 1:
            thread.frames.append(frame)

    def _announce(self, is_parent: bool, pid: int, command: str) -> None:
        if is_parent:
            if self._confirmed:
                self._confirmed.parent_pid = pid
            return
        process = DumpedProcess(pid, self._labels, command_hash=hash(command))
        for scope, number in _RANK_OPTION.findall(command):
            if scope.startswith("local"):
                process.local_rank_option = int(number)
            else:
                process.rank_option = int(number)
        self._announced.append(process)

    def _begin_thread(self, header: re.Match[str], indent: int) -> None:
        id_ = 0 if header[1].startswith("0x") else int(header[1])
        name = (header[3] or "")[: limits.TEXT_CHARS]
        thread = DumpedThread(id_, name, header[2] != "idle")
        named = next((p for p in reversed(self._announced) if p.pid == id_), self._confirmed)
        if named is None and self._is_of_another_process(thread):
            pid = id_ if name in ("", "MainThread") else 0
            named = self._announced[-1] if self._announced and not pid else None
            named = named or DumpedProcess(pid, self._labels)
        if named is not None:
            self.processes.append(named)
        self.processes[-1].threads.append(thread)
        self._announced, self._confirmed = [], None
        self._thread, self._thread_indent = thread, indent

    def _is_of_another_process(self, thread: DumpedThread) -> bool:
        """Return whether a thread begins the next process, where `Process` lines are left out."""
        if not self.processes:
            return True
        last = self.processes[-1]
        if thread.name == "MainThread" and any(t.name == thread.name for t in last.threads):
            return True
        if not last.pid and thread.name == "MainThread":
            last.pid = thread.id
        is_bare = not last.command_hash and not thread.name and not last.threads[0].name
        return is_bare or 0 < thread.id == last.threads[0].id


@lru_cache(maxsize=1 << 14)
def _frame(text: str) -> Frame | None:
    if not text.endswith(")") or text.startswith(("Process ", "Parent Process ", "Python v")):
        return None
    if match := _PYTHON_FRAME.fullmatch(text):
        return frame_of(match[1] or "<module>", match[2], int(match[3]))
    match = _NATIVE_FRAME.fullmatch(text)
    # Only C++ names have spaces: anything else is a local or a line of a log.
    if match and not _LOCAL.match(text) and (" " not in match[1] or "::" in match[1]):
        return frame_of(match[1], match[2], int(match[3] or 0))
    return None


def _exit(pid: int, line: re.Match[str]) -> Exit:
    """Return the exit in a line of the dumps that the agent saves by itself."""
    code = None if line[1] == "None" else int(line[1])
    verdict = cast(OomVerdict, line[2] or "unreadable")
    return Exit(pid, SNAPSHOT_AT, code, oom=verdict, oom_proof=line[3][: limits.TEXT_CHARS])
