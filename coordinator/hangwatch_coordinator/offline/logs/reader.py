"""Reads a log of any size. Only the lines around known text are looked at one by one."""

import re
from collections import deque
from dataclasses import replace
from pathlib import PurePath

from hangwatch_coordinator.catalog.errors import UNKNOWN_ERROR, is_same_fault
from hangwatch_coordinator.catalog.errors.resources import LATE_BUS_ERROR, WORKER_BUS_ERROR
from hangwatch_coordinator.catalog.errors.schedulers import SIGNALLED
from hangwatch_coordinator.catalog.library import Mark
from hangwatch_coordinator.catalog.meaning import has_mark
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.saved import ErrorLine
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.model.terms import FaultOf
from hangwatch_coordinator.offline.file_names import spelled_rank
from hangwatch_coordinator.offline.limits import (
    LAST_LINES,
    LONG_AGO,
    QUIET_S,
    STEPPED_ON,
    SURVIVED,
    WENT_ON,
)
from hangwatch_coordinator.offline.logs import (
    launcher_lines,
    lone_errors,
    tracebacks,
    watchdog_lines,
)
from hangwatch_coordinator.offline.logs.attempts import (
    MOST_RANKS,
    Attempt,
    Timeline,
    put_bounded,
)
from hangwatch_coordinator.offline.logs.events import (
    LAUNCHER,
    TEXT_CHARS,
    Crashed,
    Raised,
    Where,
    Writer,
    quoted_error,
)
from hangwatch_coordinator.offline.logs.last_error import last_error, last_lines
from hangwatch_coordinator.offline.logs.later_progress import (
    LaterProgress,
    steps_in,
    tells_of_finish,
)
from hangwatch_coordinator.offline.logs.lone_errors import MESSAGE_LINES
from hangwatch_coordinator.offline.logs.skimming import HEADING, Skimmed, skim, starts_of_lines
from hangwatch_coordinator.offline.logs.times import seconds_between, time_in
from hangwatch_coordinator.offline.logs.tracebacks import ThreadDump
from hangwatch_coordinator.offline.logs.unwrapping import (
    PREFIX_CHARS,
    RANK_TAG,
    rejoined,
    unwrapped,
)
from hangwatch_coordinator.offline.source_code import SourceCode
from hangwatch_coordinator.offline.text import Block, host_of, writer_of

_WRAPPED_LINES = 6
_WRAPPED_ERROR_LINES = 2
_MOST_UNPLACED = 4096
_SLURM_FILE = re.compile(r"\bslurm-(\d{3,12})\.(?:out|err)")
_OF_A_RANK = re.compile(r"(?<!lora)(?<!lora.)rank.?\d", re.I)
"""The names of logs also hold settings, as in `run_r2` and `lora_rank8`."""
_NO_LOGS = (".py", ".sh", ".sbatch", ".yaml", ".yml", ".toml")
"""A job's folder may hold its scripts too, which speak of errors that never happened."""
_LABEL = re.compile(r"\s*(?:\(.*?\)|\[.*?\]\S*|\S*)")
"""A launcher's label is the first word of a line, or stands in parentheses or brackets."""
_ATTEMPT_FOLDER = re.compile(r"/attempt_(\d{1,6})/\d+/[^/]+$")
"""As torchrun's `--log-dir` has them."""


class LogReader:
    """Collects the failures in one file."""

    def __init__(self, name: str, source: SourceCode) -> None:
        self.timeline = Timeline()
        self.thread_dumps: dict[Writer, ThreadDump] = {}
        """faulthandler's stacks of processes that went on living."""
        self.caught = 0
        """How many tracebacks may have been caught and logged."""
        self.last_caught: Raised | None = None
        self._progress = LaterProgress()
        self._name, path = name, PurePath(name)
        self._named_rank = (
            spelled_rank(path) if _OF_A_RANK.search("/".join(path.parts[-2:])) else None
        )
        self._stacks = tracebacks.StackReader(source, self._add_raised, self._add_threads)
        self._watchdog = watchdog_lines.WatchdogReader(self.timeline, source)
        self._launchers = launcher_lines.LauncherReader(self.timeline)
        self._lone = lone_errors.LoneErrorReader(source, self._add_raised, self._add_error_line)
        self._held: Skimmed | None = None
        """A block of a flood, which is read unless the flood goes on."""
        self._is_in_flood = False
        self._wrapped: list[str] = []
        self._previous = 0, ""
        self._announcing: tuple[Writer, Where] | None = None
        """The last exception, if its message is on the lines that follow it."""
        self._last_blocks: deque[Block] = deque(maxlen=2)
        self._harmless: deque[int] = deque(maxlen=LAST_LINES)
        """The numbers of the last lines whose exceptions ended nothing."""
        self._last_error, self._source = (Writer(), ""), source

    def read(self, block: Block) -> None:
        """Read the next block. Of a flood of caught exceptions, only both ends are read."""
        block = block._replace(text=rejoined(block.text))
        self._last_blocks.append(block)
        skimmed, held, self._held = skim(block), self._held, None
        if held:
            (self._pass_over if skimmed.is_flood else self._read_block)(held.block, held.triggers)
        if skimmed.is_flood and self._is_in_flood:
            self._held = skimmed
        else:
            self._read_block(block, skimmed.triggers)
        self._is_in_flood = skimmed.is_flood

    def _pass_over(self, block: Block, triggers: list[str]) -> None:
        """Count a block's tracebacks, and read only those that it may share with its neighbours."""
        text, number = block.text, block.first_line
        first, last = (text.rfind("\n", 0, find(HEADING)) + 1 for find in (text.find, text.rfind))
        self._read_block(Block(number, text[:first]), triggers)
        self._progress.read(text[first:last])
        self.caught += text.count(HEADING, first, last)
        self._read_block(Block(number + text.count("\n", 0, last), text[last:]), triggers)

    def _read_block(self, block: Block, triggers: list[str]) -> None:
        text, number, at = block.text, block.first_line, 0
        starts = sorted(set(starts_of_lines(text, triggers)), reverse=True)
        while at < len(text):
            while starts and starts[-1] < at:
                starts.pop()
            is_open = any(
                r.expects_more(number) for r in (self._stacks, self._watchdog, self._lone)
            )
            if not (is_open or self._wrapped):
                self._progress.read(text[at : starts[-1] if starts else None])
                if not starts:
                    return
                number, at = number + text.count("\n", at, starts[-1]), starts[-1]
            end = text.find("\n", at) + 1 or len(text)
            for part, line in enumerate(unwrapped(text[at:end])):
                if not self._read_line(line, number, part):
                    self._progress.read(line + "\n")
            number, at = number + 1, end

    def attempts(self) -> list[Attempt]:
        if self._held:
            self._read_block(self._held.block, self._held.triggers)
        self._stacks.close()
        attempts = self.timeline.attempts()
        job, folder = _SLURM_FILE.search(self._name), _ATTEMPT_FOLDER.search(self._name)
        for attempt in attempts:
            attempt.slurm_job = int(job[1]) if job else None
        if folder:
            attempts[-1].number = attempts[-1].folder_number = int(folder[1])
        return attempts

    @property
    def has_finished(self) -> bool:
        """Whether the last line says that the job is done."""
        last = self._last_blocks[-1].text if self._last_blocks else ""
        return tells_of_finish(last.rstrip().rpartition("\n")[2])

    def ending_in_error(self) -> Attempt:
        """Return an attempt with the error that the log ends in, for when no failure is known."""
        is_log = PurePath(self._name).suffix not in _NO_LOGS
        found = last_error(last_lines(self._last_blocks), self._harmless) if is_log else None
        if found is None:
            return Attempt()
        (number, line), message = found
        tag, label = RANK_TAG.search(line), _LABEL.match(line)
        writer = Writer(None, writer_of(label[0]) if label else "")
        writer = Writer(int(tag[1])) if tag and self.timeline.admits(int(tag[1])) else writer
        text = quoted_error(RANK_TAG.split(message)[-1].strip() or message, self._source)
        raised = Raised(text, None, self._where(line, number))
        warnings = self.timeline.attempts()[-1].error_lines
        return Attempt(raised={self._with_named_rank(writer): raised}, error_lines=warnings)

    def _where(self, line: str, number: int, part: int = 0) -> Where:
        prefix = line[:PREFIX_CHARS]
        return Where(self._name, number, time_in(prefix), part, host_of(prefix))

    def _read_line(self, line: str, number: int, part: int) -> bool:
        """Read one line, and return whether any reader knew it."""
        previous, self._previous = self._previous, (number, line)
        if previous == (number - 1, line):  # Two handlers of one logger print each line twice.
            return False
        wrapped, self._wrapped = self._wrapped, []
        if wrapped and not RANK_TAG.search(line):
            line = f"{wrapped[-1]} {line}"
        else:
            wrapped = []
        where = self._where(line, number, part)
        # Ranks that print at the same moment run their lines together.
        prefix, *tagged = RANK_TAG.split(line)
        pieces: list[tuple[int | None, str]]
        pieces = [(int(n), text) for n, text in zip(tagged[::2], tagged[1::2], strict=True)]
        is_known = False
        for rank, text in pieces or [(None, line)]:
            if not self.timeline.admits(rank or 0) or self._read_text(rank, prefix, text, where):
                is_known = True
            else:
                self._continue_message(rank, text, number)
                is_cut = watchdog_lines.UNFINISHED.search(text) and len(wrapped) < _WRAPPED_LINES
                self._wrapped = [*wrapped, line] if is_cut else []
        if not is_known and lone_errors.RECOVERY.search(line):
            self._take_as_recovered(number)
        if not (is_known or pieces):
            self._continue_error(line, number)
        return is_known

    def _take_as_recovered(self, number: int) -> None:
        writer, _ = self._last_error
        raised = self.timeline.pending.raised.get(writer)
        if raised and not raised.is_fatal and number - raised.where.line <= _WRAPPED_ERROR_LINES:
            self._take_as_caught(writer, raised)

    def _continue_message(self, rank: int | None, text: str, number: int) -> None:
        """Add a line to an exception whose first line ends in a colon, until it is known."""
        if self._announcing is None:
            return
        writer, where = self._announcing
        raised = self.timeline.pending.raised.get(writer)
        is_next = raised and raised.where == where and number - where.line <= MESSAGE_LINES
        if not (raised and is_next and rank in (None, writer.rank)):
            return
        if raised.text.endswith(":") or raised.error is UNKNOWN_ERROR:
            longer = f"{raised.text} {quoted_error(text, self._source)}".rstrip()[:TEXT_CHARS]
            self.timeline.pending.raised[writer] = replace(raised, text=longer)

    def _continue_error(self, line: str, number: int) -> None:
        writer, rest = self._last_error
        # Without a tag, the next line may be another rank's error.
        raised = self.timeline.pending.raised.get(writer) if writer.rank is not None else None
        if raised and raised.is_fatal and number - raised.where.line <= _WRAPPED_ERROR_LINES:
            self._last_error = writer, rest + line
            more = self._source.mask_prose(rest + line)[:PREFIX_CHARS]
            self.timeline.pending.raised[writer] = raised.continued(more)

    def _read_text(self, rank: int | None, prefix: str, text: str, where: Where) -> bool:
        if (seconds_between(self.timeline.pending.time, where.time) or 0) > QUIET_S:
            self.timeline.cut()
        pending = self.timeline.pending
        time, pending.time = pending.time, where.time or pending.time
        is_known = (
            self._stacks.read(rank, text, where)
            or self._watchdog.read(rank, prefix, text, where)
            or self._launchers.read(text, where)
        )
        if not is_known:
            pending.time = time  # The kernel's lines may be of any day, so lone errors set none.
            return self._lone.read(rank, text, where)
        if self._stacks.has_thread_dumps:
            self._progress.after(WENT_ON, "threads", self._drop_thread_dumps)
        if self.timeline.pending is not pending and self.timeline.was_told_to_stop:
            self._progress.after(LONG_AGO, "stop request", self.timeline.restart)
            self._progress.after(WENT_ON, "stop request", self.timeline.go_on)
        return True

    def _add_raised(self, writer: Writer, raised: Raised, is_chained: bool = False) -> None:
        if has_mark(raised.stack, Mark.LAUNCHER):
            self._add_launchers_error(raised)
            return
        is_of_helper = has_mark(raised.stack, Mark.HELPER_PROCESS)
        if is_of_helper or not raised.may_be_fatal:
            self._harmless.append(raised.where.line)
        if is_of_helper:
            return
        # Only torch's hook for uncaught exceptions puts the rank before each line.
        is_doubtful = writer.rank is None and not _is_from_runpy(raised.stack)
        writer = self._with_named_rank(writer)
        earlier = self.timeline.pending.raised.get(writer)
        if writer.rank is None and raised.kind is ErrorKind.CHILD_FAILED:
            # The child's own error says more, and may stand before it.
            raised = replace(raised, is_fatal=False, may_be_last=True)
            is_chained = earlier is not None and earlier.may_be_fatal
        elif earlier and earlier.may_be_fatal and not earlier.is_fatal and raised.is_fatal:
            is_chained = is_chained or is_same_fault(earlier.error, raised.error)
        if earlier and is_chained:
            raised = earlier.chained_to(raised)
        elif earlier and earlier.stack and not raised.stack:
            # It repeats that one, or is a further line of its message, which may be the reason.
            is_next = raised.where.line - earlier.where.line <= _WRAPPED_ERROR_LINES
            if not (is_next and earlier.error is UNKNOWN_ERROR):
                return
            raised = replace(earlier, text=raised.text)
        elif earlier and earlier.is_fatal and writer.rank is not None:
            if not (raised.is_fatal and earlier.stack) or raised.text == earlier.text:
                return
            self.timeline.cut()
        elif earlier and earlier.is_fatal and (earlier.is_own or not raised.is_fatal):
            return  # Several ranks may share a prefix. One's own failure says the most.
        if raised.error is WORKER_BUS_ERROR and self._has_stepped_before(raised.where.line):
            line = ErrorLine(LATE_BUS_ERROR, "", raised.text, str(raised.where))
            self._add_error_line(line, raised.where)
        if raised.stack and not raised.is_fatal:
            self.caught, self.last_caught = self.caught + 1, raised
        if writer.rank is not None or earlier or len(self.timeline.pending.raised) < _MOST_UNPLACED:
            self.timeline.pending.raised[writer], self._last_error = raised, (writer, "")
            self._announcing = (writer, raised.where) if raised.text.endswith(":") else None
            if is_doubtful or not raised.is_fatal:
                progress = WENT_ON if raised.is_fatal else SURVIVED
                self._progress.after(progress, writer, lambda: self._take_as_caught(writer, raised))
                self._progress.after(
                    LONG_AGO if raised.stack else SURVIVED,
                    writer,
                    lambda: self._forget(writer, raised),
                )

    def _has_stepped_before(self, number: int) -> bool:
        earlier = (
            "\n".join(block.text.split("\n")[: max(0, number - block.first_line)])
            for block in self._last_blocks
        )
        return sum(map(steps_in, earlier)) >= WENT_ON.steps

    def _take_as_caught(self, writer: Writer, raised: Raised) -> None:
        for attempt in self.timeline.unfinished:
            if (kept := attempt.raised.get(writer)) and kept.where == raised.where:
                attempt.raised[writer] = replace(kept, is_fatal=False, may_be_last=False)
                if kept.is_fatal:
                    self.caught, self.last_caught = self.caught + 1, kept

    def _forget(self, writer: Writer, raised: Raised) -> None:
        for attempt in self.timeline.unfinished:
            if (kept := attempt.raised.get(writer)) and kept.where == raised.where:
                del attempt.raised[writer]

    def _add_error_line(self, line: ErrorLine, where: Where) -> None:
        def forget() -> None:
            for attempt in self.timeline.unfinished:
                attempt.error_lines.pop(line, None)

        if len(self.timeline.pending.error_lines) < _MOST_UNPLACED:
            self.timeline.pending.error_lines.setdefault(line, where)
            self.timeline.pending.named.update(dict.fromkeys(lone_errors.ranks_in(line), line))
            is_of_machine = line.error.fault_of is FaultOf.MACHINE
            self._progress.after(STEPPED_ON if is_of_machine else SURVIVED, line, forget)

    def _add_launchers_error(self, raised: Raised) -> None:
        if self._launchers.read(raised.text, raised.where):
            return
        if raised.kind is ErrorKind.TOLD_TO_STOP:
            self.timeline.pending.endings.setdefault(SIGNALLED, raised.where)
        elif raised.kind is not ErrorKind.CHILD_FAILED:
            self.timeline.pending.raised.setdefault(LAUNCHER, replace(raised, is_fatal=True))

    def _add_threads(self, writer: Writer, dump: ThreadDump) -> None:
        writer = self._with_named_rank(writer)
        if dump.signal is not None:
            frames = tracebacks.frames_at(dump.crashed_stack())
            crashed = Crashed(dump.signal, Stack(frames) if frames else None, dump.where)
            put_bounded(self.timeline.pending.crashed, writer, crashed)
        elif any(dump.threads) and len(self.thread_dumps) < MOST_RANKS:
            # With no prefix to tell them apart, each dump is taken for another process's.
            is_told_apart = writer.rank is not None or writer.prefix
            key = writer if is_told_apart else Writer(None, f"line {dump.where.line}")
            if is_told_apart or len(self.thread_dumps) < _MOST_UNPLACED:
                self.thread_dumps[key] = dump

    def _drop_thread_dumps(self) -> None:
        """Forget faulthandler's stacks of a job that went on: they only show where it once was."""
        self._stacks.close_thread_dumps()
        self.thread_dumps.clear()

    def _with_named_rank(self, writer: Writer) -> Writer:
        is_named = writer.rank is None and self.timeline.admits(self._named_rank or 0)
        return Writer(self._named_rank) if is_named and self._named_rank is not None else writer


def _is_from_runpy(stack: Stack | None) -> bool:
    """Return whether a traceback reaches runpy, and so was not caught by the job."""
    return bool(stack and stack.frames[-1].function == "_run_module_as_main")
