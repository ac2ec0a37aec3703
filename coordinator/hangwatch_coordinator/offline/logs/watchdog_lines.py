"""Reads the lines of NCCL's watchdog, by their text in PyTorch from 2.0 on.

There are two watchdogs: that of ProcessGroupNCCL, and that of its rewrite, which is the default
from torch 2.15. The rewrite's lines start with `[TC]`, and say nothing about the call.
"""

import re

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.model.stacks import Stack
from hangwatch_coordinator.offline.logs.attempts import Timeline, put_bounded
from hangwatch_coordinator.offline.logs.events import (
    DEFAULT_GROUP,
    NcclTimeout,
    Raised,
    Where,
    Writer,
    error_text,
)
from hangwatch_coordinator.offline.source_code import SourceCode
from hangwatch_coordinator.offline.text import writer_of
from hangwatch_proto import limits
from hangwatch_proto.formats.flight_recorder import operation_name

_STUCK = ("watchdog got stuck", "Heartbeat monitor timed out")
TRIGGERS = (
    "atchdog ", "ast enqueued ", "Received a dump signal", "of the failed collective", "[TC][",
    "FlightRecorderHook: ", " debug info", *_STUCK,
)  # fmt: skip
UNFINISHED = re.compile(
    r"Watchdog caught|by watchdog|Received a dump signal|Timeout at NCCL work"
    r"|\[TC\]\[\S*\](?: Operation(?: timed)?)?$"
)
"""The start of a message, whose rest may have been wrapped onto the next line."""

_TIMEOUT = re.compile(
    r"Watchdogcaughtcollectiveoperationtimeout:WorkNCCL\((?:SeqNum=(\d{1,18}),)?OpType=(\w+)"
    r"(?:,NumelIn=(\d{1,20})(?:,NumelOut=(\d{1,20}))?)?.*\)"
)
"""It is looked for without the spaces, since a terminal may have wrapped the line anywhere."""
_COUNTS = re.compile(
    r"ast\s+enqueued\s+(?:NCCL\s+)?work:\s+(-?\d{1,18}),.*?completed\s+(?:NCCL\s+)?work:\s+"
    r"(-?\d{1,18})"
)
_COUNTED_TIMEOUT = re.compile(r"Timeout at NCCL work: (\d{1,18})")
_ALARM = re.compile(r"dump signal .{0,40}?from +(?:rank (\d{1,5})|this local rank)")
_REPEATED = re.compile(r"\[repeated \d+x across cluster\]")
_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID )?(\w{1,64})")
_RANK = re.compile(r"\bRank (\d{1,6})\]")
_ERROR = re.compile(r"watchdog thread terminated with exception: (.*)")
_REWRITE_FAILURE = re.compile(
    r"\[TC\]\[rank=(?P<in_group>\d{1,6})\]\[name=(?P<group>[^\]]{0,200})\]\s+"
    r"(?:Operation\s+timed\s+out|Aborting\s+process\s+on\s+rank\s+\d+\s+due\s+to\s+"
    r"(?:timeout|(?:error\s+-\s+)?(?P<error>\S.*)))"
)
_DUMPING = re.compile(
    r"dumping trace on collective failure|preparing to dump debug info"
    r"|Finished writing (?:Flight Recorder|NCCLPG) debug info to (?P<file>\S{1,500})"
)
_FRAME = re.compile(r"#(\d{1,4}) (\S*) from (.{1,500}):(\d{1,9})$")
_NO_SIZE = 1 << 63
_OPEN_LINES = 200


class WatchdogReader:
    """Reads timeouts, counts of calls, and the stacks of the calls that timed out."""

    def __init__(self, timeline: Timeline, source: SourceCode) -> None:
        self._timeline, self._source = timeline, source
        self._latest: dict[int, NcclTimeout] = {}
        self._printing: dict[str, NcclTimeout] = {}
        """By prefix, since the frames of a stack do not have the rank before them."""
        self._last_line = -_OPEN_LINES
        self._has_tags = False

    def expects_more(self, line: int) -> bool:
        """Return whether a stack is being printed, whose lines have none of the triggers."""
        if line > self._last_line + _OPEN_LINES:
            self._printing.clear()
        return bool(self._printing)

    def read(self, rank: int | None, prefix: str, text: str, where: Where) -> bool:
        """Read a line, and return whether it was the watchdog's. `prefix` precedes the rank."""
        if self._printing and (found := _FRAME.search(text)):
            self._add_frame(writer_of(text[: found.start()] if rank is None else prefix), found)
            self._last_line = where.line
            return True
        if found := _DUMPING.search(text):
            pending = self._timeline.pending
            pending.dump_file = pending.dump_file or self._source.mask_prose(found["file"] or "")
            return True
        if found := _REWRITE_FAILURE.search(text):
            self._add_rewrite_failure(rank, found, where)
            return True
        # Before torch 2.2 there is only the rank within the group. Later releases print that too,
        # without the tag, as they repeat the message in aborting.
        is_tagged, in_group = rank is not None, _rank_in_group(text)
        if not is_tagged and not (self._has_tags and _ERROR.search(text)):
            rank = in_group
        found = _TIMEOUT.search(text.replace(" ", ""))
        if found and rank is None and not self._has_tags:
            error = f"NCCL: Watchdog caught collective operation timeout in {found[2][:64]}"
            self._add_error(None, error, where)
            return True
        if rank is None or not self._timeline.admits(rank):
            return False
        pending, timeout = self._timeline.pending, self._latest.get(rank)
        if found:
            # Later calls of a rank time out only for being behind its first.
            if not (timeout and _ERROR.search(text)):
                elements = int(found[3]) if found[3] and int(found[3]) < _NO_SIZE else None
                operation = operation_name(found[2][:64])
                sequence = int(found[1]) if found[1] else None
                timeout = NcclTimeout(sequence, operation, elements, where, in_group)
                timeout.is_between_two = _is_between_two(found)
                self._add(rank, timeout)
        elif found := _COUNTS.search(text):
            self._add_counts(rank, found, where)
        elif "trace of the failed collective:" in text and timeout and timeout.stack is None:
            self._printing[writer_of(prefix)], self._last_line = timeout, where.line
        elif any(each in text for each in _STUCK):
            pending.stuck_watchdogs[rank] = where
        elif (found := _ERROR.search(text)) and not UNFINISHED.search(text):
            self._add_error(rank, found[1], where)
        else:
            if "Watchdog caught" in text and not timeout:
                pending.cut_timeouts.setdefault(rank, where)
            return False
        self._has_tags |= is_tagged
        pending.is_abridged |= bool(_REPEATED.search(text))
        return True

    def _add_rewrite_failure(self, rank: int | None, found: re.Match[str], where: Where) -> None:
        """Add a timeout or an error. Only in the default group is `[rank=R]` the global rank."""
        pending, in_group, group = self._timeline.pending, int(found["in_group"]), found["group"]
        if rank is None and group == DEFAULT_GROUP and self._timeline.admits(in_group):
            rank = in_group
        if found["error"]:
            self._add_error(rank, f"NCCL: {found['error']}", where)
        elif rank is None:
            self._add_error(None, "NCCL operation timed out", where)
        else:
            pending.timeouts.setdefault(rank, NcclTimeout(None, "", None, where, in_group, group))
        pending.is_abridged |= bool(_REPEATED.search(found.string))

    def _add_error(self, rank: int | None, text: str, where: Where) -> None:
        raised = Raised(error_text(text, self._source), None, where)
        self._timeline.pending.raised.setdefault(Writer(rank), raised)

    def _add(self, rank: int, timeout: NcclTimeout) -> None:
        self._latest[rank] = timeout
        self._timeline.pending.timeouts.setdefault(rank, timeout)

    def _add_counts(self, rank: int, counts: re.Match[str], where: Where) -> None:
        text, pending = counts.string, self._timeline.pending
        if "dump signal" in text:
            pending.counts[rank] = int(counts[1]), int(counts[2])
            if found := _ALARM.search(text):
                pending.alarms.setdefault(int(found[1] or rank), where)
            return
        if rank not in self._latest and (found := _COUNTED_TIMEOUT.search(text)):
            self._add(rank, NcclTimeout(int(found[1]), "", None, where, _rank_in_group(text)))
        elif rank not in self._latest and self._latest:  # Or else it may be about an error.
            pending.cut_timeouts.setdefault(rank, where)
        if group := _GROUP.search(text):
            put_bounded(pending.timed_out_groups, group[1], where)
        if (timeout := self._latest.get(rank)) and not timeout.last_enqueued:
            timeout.group, timeout.last_enqueued = group[1] if group else "", int(counts[1])

    def _add_frame(self, prefix: str, found: re.Match[str]) -> None:
        timeout = self._printing.get(prefix) or next(reversed(self._printing.values()))
        frames = timeout.stack.frames if timeout.stack else ()
        if int(found[1]) == len(frames) < limits.FRAMES_PER_STACK:
            frame = make_frame(found[3], int(found[4]), found[2][:200] or "<module>")
            timeout.stack = Stack((*frames, frame))


def _is_between_two(timeout: re.Match[str]) -> bool:
    smaller, larger = sorted(int(size or 0) for size in timeout.group(3, 4))
    is_sharded = "ALLGATHER" in timeout[2] or "REDUCE_SCATTER" in timeout[2]
    return is_sharded and 0 < 2 * smaller == larger


def _rank_in_group(text: str) -> int | None:
    return int(found[1]) if (found := _RANK.search(text)) else None
