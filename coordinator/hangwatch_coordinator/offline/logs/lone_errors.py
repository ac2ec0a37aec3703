"""Reads the errors that stand alone in a log: an exception without its traceback, or an error line.

An error line is one in which NCCL, a GPU's runtime or its driver tells of a failure.
"""

import re
from collections.abc import Callable

from hangwatch_coordinator.catalog.errors import ERROR_LINE_TRIGGERS, error_in, find_error
from hangwatch_coordinator.catalog.xids import PROGRAM_XIDS
from hangwatch_coordinator.diagnosis.ranks.gpu_faults import follows_from
from hangwatch_coordinator.model.errors import KnownError, Source
from hangwatch_coordinator.model.saved import ErrorLine
from hangwatch_coordinator.model.terms import FaultOf
from hangwatch_coordinator.offline.limits import AFTER_OWN_XID_LINES
from hangwatch_coordinator.offline.logs.attempts import put_bounded
from hangwatch_coordinator.offline.logs.events import Raised, Where, Writer, quoted_error
from hangwatch_coordinator.offline.logs.times import kernel_time_in, seconds_between
from hangwatch_coordinator.offline.source_code import SourceCode
from hangwatch_coordinator.offline.text import named_host, writer_of
from hangwatch_proto.formats.xids import xid_in

EXCEPTION_TRIGGERS = ("Error:", "Error(", "Exception:")
TRIGGERS = (
    *EXCEPTION_TRIGGERS, *ERROR_LINE_TRIGGERS, "CUDA error", "HIP error", "NCCL error",
    "AssertionError", "NCCL WARN", "Last error:", "what():", "pp:",
)  # fmt: skip

MESSAGE_LINES = 3
"""An exception's message may go on for this many lines that are still read."""

_EXCEPTION = re.compile(
    r"(?<![A-Za-z\d./(])(?<!\w_)(?:(?:[A-Za-z]\w*\.(?:\w+\.)*)?(?:[A-Z]\w*Error"
    r"|(?:[A-Z]\w*)?Exception)(?:\([\w.]+\))?:(?! *(?:-?\d+[.e]|tensor\(|nan\b))|(?:CUDA|HIP"
    r"|NCCL) error(?::| in)|AssertionError[\s`]*$"
    r"|\[Rank 0\]: Ranks? [\d, ]+ failed to pass monitoredBarrier)"
)
"""A number after the name makes it a metric, such as MeanSquaredError."""
EXCUSE = re.compile(r"(?i)warn|\[W\d* |ignor|skip|caught|except |raise |retry|attempt \d")
"""Before an error, these words show that it was handled, or is only a line of source."""
RECOVERY = re.compile(
    r"(?i)retrying|will retry|retry (?:in|loop)\b|skipping|falling back|ignoring|'GetPrototype'"
    r"|\[Service thread\]"
)
"""In or after an error, these show that it ends nothing. protobuf prints the last but one as it is
imported, and NCCL the last as a job finishes."""
VARIABLE = re.compile(r" {12}(?:[a-z_]\w*: |\w+: <)")
"""py-spy prints a frame's variables so, and their names or values may be those of errors."""
_ABORT = re.compile(r"what\(\): +(?!.*atchdog)\S")
_LAST_ERROR = "Last error:"
_TORCH_ERROR = re.compile(r"\[E(?:\d+ [\d:.]+)? \w+\.[ch]pp:\d+\]")
_UNWINDING = re.compile(r"NCCL (?:INFO|WARN) \S+:\d+ -> ?[1-5]\b")
"""NCCL follows a warning with such lines if the call then fails. Result 6 is a closed connection,
which a port scanner causes too."""
_HOST = re.compile(r"([A-Za-z][\w.-]{0,200})(?::\d+:\d+ \[\d+\] |(?<!\dZ) kernel: )")
"""As NCCL and the system's log put it before their lines."""
_PEER = re.compile(r"(?:peer|[Cc]onnect to) ([\w.:%-]{1,100})<")
_MESSAGE_START = re.compile(r"NCCL WARN|NVRM: |what\(\): ")


class LoneErrorReader:
    """Reads the lines that no other reader knows."""

    def __init__(
        self,
        source: SourceCode,
        on_raised: Callable[[Writer, Raised], None],
        on_line: Callable[[ErrorLine, Where], None],
    ) -> None:
        self._source, self._on_raised, self._on_line = source, on_raised, on_line
        self._last_line = -MESSAGE_LINES
        """The number of the last exception or warning, whose next line may tell if it was fatal."""
        self._warning: tuple[str, Where] | None = None
        self._reason_line = 0
        """The number of the line that follows NCCL's "Last error:"."""
        self._own_xids: dict[str, tuple[int, Where]] = {}
        """The last Xid that a program caused, by host and GPU."""

    def expects_more(self, line: int) -> bool:
        return line == self._reason_line or 0 < line - self._last_line <= MESSAGE_LINES

    def read(self, rank: int | None, text: str, where: Where) -> bool:
        """Read a line, and return whether it tells of an error. `text` follows any rank tag."""
        if VARIABLE.search(text):
            return False
        if text.rstrip(" `*").endswith(_LAST_ERROR):
            self._reason_line = where.line + 1
        warning, self._warning = self._warning, None
        if warning and where.line <= self._last_line + 1 and _UNWINDING.search(text):
            self._add_line(*warning)
            return True
        if _ABORT.search(text):
            self._add_line(text, where)
            return True
        is_reason = where.line == self._reason_line or _LAST_ERROR in text
        is_of_library = _MESSAGE_START.search(text) is not None
        found = None if is_of_library else _EXCEPTION.search(text)
        before = text[: found.start()] if found else "" if is_of_library or is_reason else text
        is_excused = bool(RECOVERY.search(text) or EXCUSE.search(before))
        if found and not is_excused:
            self._last_line = where.line
            prefix = writer_of(text[: found.start()]) if rank is None else ""
            masked = quoted_error(text[found.start() :], self._source)
            self._on_raised(
                Writer(rank, prefix), Raised(masked, None, where, may_be_last=True, is_fatal=False)
            )
            return True
        if _is_error_line(text, is_reason=is_reason, is_excused=is_excused):
            self._add_line(text, where)
            return True
        if "NCCL WARN" in text and not is_excused:
            self._warning, self._last_line = (text, where), where.line
        return False

    def _add_line(self, text: str, where: Where) -> None:
        error, host = error_in(text), _HOST.search(text)
        start = _MESSAGE_START.search(text)
        message = text[start.start() if start else 0 :]
        where = where._replace(time=where.time or kernel_time_in(text))
        name = host[1] if host else ""
        if not self._follows_own_xid(text, name, where):
            self._on_line(
                error_line(quoted_error(message, self._source), where, error, name), where
            )

    def _follows_own_xid(self, text: str, host: str, where: Where) -> bool:
        """Return whether an Xid is only a consequence of one that a program caused on that GPU."""
        if not (xid := xid_in(text, at_start=False)):
            return False
        gpu, code = host + xid.bus, xid.code
        if code in PROGRAM_XIDS:
            put_bounded(self._own_xids, gpu, (code, where))
        if gpu not in self._own_xids:
            return False
        own_code, own = self._own_xids[gpu]
        gap_s = seconds_between(own.time, where.time)
        is_near = gap_s is not None or where.line - own.line <= AFTER_OWN_XID_LINES
        return is_near and follows_from(code, own_code, gap_s or 0)


def _is_error_line(text: str, *, is_reason: bool, is_excused: bool) -> bool:
    """Return whether the table knows a line as a failure. A broken machine is one in any line.

    Any row counts if NCCL gives the line as its last error, or torch logs it as an error.
    """
    is_called_error = is_reason or _TORCH_ERROR.search(text) is not None
    if not (is_called_error or any(trigger in text for trigger in ERROR_LINE_TRIGGERS)):
        return False
    error = error_in(text)
    if is_excused:
        return error.fault_of is FaultOf.MACHINE
    return bool(error.triggers) or (is_called_error and error.fault_of is not FaultOf.UNKNOWN)


def ranks_in(line: ErrorLine) -> list[int]:
    """Return the ranks that a line names as at fault, as NCCL names two that share a GPU."""
    details = find_error(Source.EXCEPTION, line.text).details
    return [int(details[name]) for name in ("rank", "other") if name in details]


def error_line(text: str, where: Where, error: KnownError, host: str | None) -> ErrorLine:
    """Return an error line, with the address of the peer that its text names."""
    peer = _PEER.search(text)
    return ErrorLine(error, named_host(host or ""), text, str(where), peer[1] if peer else "")
