"""Finds the error with which a log ends, by its form alone.

Whoever passes a log is asking about a failure. So if no reader knows of one, any line that looks
like an error counts, unless the job went on afterwards. Only the end of a log can hold that line,
so the length of the log costs nothing here.
"""

import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from hangwatch_coordinator.catalog.errors import error_in, precedence
from hangwatch_coordinator.catalog.errors.bugs import NOT_FINITE
from hangwatch_coordinator.catalog.xids import OTHER_XIDS
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.terms import FaultOf
from hangwatch_coordinator.offline.limits import LAST_LINES, NOT_LAST
from hangwatch_coordinator.offline.logs.later_progress import LaterProgress, tells_of_finish
from hangwatch_coordinator.offline.logs.lone_errors import EXCUSE, RECOVERY, VARIABLE
from hangwatch_coordinator.offline.logs.skimming import HEADING
from hangwatch_coordinator.offline.logs.unwrapping import unwrapped
from hangwatch_coordinator.offline.text import Block

_NO_VALUE = (
    r"(?! *(?:-?\d[\d.e%-]*(?:$|[,|)]| +[\w-]+ ?[:=])|tensor\(|(?:nan|None|null|0)\b"
    r"|(?i:true|false)\W*$))"
)
"""A word that is followed by a value names a metric or a field, as in `test error: 0.25`."""
_FAILURE_WORD = (
    r"(?:Not?[A-Z]|Invalid|Fail|Timeout|Denied|Forbidden|Refused|Exceeded|Exhausted|Expired|Missing"
    r"|Un(?:available|authorized|supported)|Bad|Incomplete|Lost|Died|Closed|Abort|Cancel)"
)
"""Such a word tells an exception like `pyarrow.lib.ArrowInvalid` from the name of a logger."""
_EXCEPTION = re.compile(
    rf"(?<![\w./(])(?:\w+\.)*(?:[A-Z]\w*(?:Error|Exception)|(?:exceptions|errors)\.[A-Z]\w+)"
    rf"(?:\([\w.]+\))?(?: ?[:\uff1a]{_NO_VALUE}| [\u2013-] {_NO_VALUE}|\(['\"]|`|$)"
    rf"|(?:^|(?<=\]: ))(?:[a-z_]\w*\.){{2,}}(?=\w*{_FAILURE_WORD})(?:[A-Z][a-z]+){{2,}}"
    r"(?<!Warning): (?!INFO|DEBUG)"
)
_ERROR = re.compile(
    # The level of a logger.
    r"(?<![=\"'])(?<![Ll]evel )(?<![Ll]evel: )\b(?:ERROR|ERR|FATAL|CRITICAL|FAILED)\b(?!=)"
    r"|\b[EF]\d{3,4} \d\d:\d\d|\b[EF] \S+\.\w+:\d+\]|level\W{1,3}(?:error|fatal)"
    # A program's own word for it.
    r"|(?i:\b(?:error|fatal|exception|panic)(?: #?\d+| occurred| message|\])?"
    rf" ?[:\uff1a!]{_NO_VALUE}"
    r"|\bfatal error\b)|Assertion .* failed|Check failed: "
    r"|Error response from|\d/\d +(?:Error|Evicted|\w+BackOff)\b|[Jj]ob step aborted"
    r"|gloo/transport/\S+\] |nvcc fatal"
    r"|(?i:\b(?:nan|is inf)\b.{0,20}(?:(?<!early.)stopping|aborting|exiting))"
    # The kernel's log.
    r"|BUG: (?:soft lockup|unable to|kernel NULL)|hard LOCKUP|task \S+ blocked for more than"
    r"|Kernel panic|invoked oom-killer|Out of memory: Kill|\btraps: \S+\[\d+\]|I/O error, dev"
    rf"|NVRM: Xid \S+ (?!(?:{'|'.join(map(str, OTHER_XIDS))}),)"  # The table judges those it knows.
    r"|nfs: server \S+ not responding"
    # A crash.
    r"|terminate called|Segmentation fault|Bus error|core dumped|segfault at|double free"
    r"|: line \d+: +\d+ Killed|\w\(\): invalid "
)
_SENTENCE = re.compile(
    r"(?i)\b(?:job|training|task|pod|container|worker|process|rank \d+) (?:has )?"
    r"(?:failed|died|crashed|killed|preempted)|\bfailed with\b|caught collective operation timeout"
    r"|(?:received|caught|got|closing|due to|\b(?:exit|kill|terminat|die|end|abort|stop|fail)\w*"
    r" (?:\S+ )?(?:by|on|with)) signal\W+(?:\d|SIG)"
    r"|received SIG(?:TERM|KILL|SEGV|ABRT)(?![:=] *(?:false|no|0)\b)"
    r"|(?:exit|return)(?:ed)?(?: with)?[ _]?(?:code|status)\W{1,4}[1-9]|non-zero (?:exit|status)"
)
"""These tell of a failure in ordinary words, in which a program may also say what it would do."""
_SUPPOSING = re.compile(
    r"(?i)\b(?:(?:if|when|whenever|once|unless|until|whether|in case|will|would|should)\b"
    r"[\w' ]{0,60}|(?:that has|which has|not|not yet|never) )$"
)
"""Where one of these leads up to such words within their clause, they tell of no event."""
_INFORMATION = re.compile(r"\b(?:INFO|DEBUG)\b|\bI\d{3,4} \d\d:\d\d|\bI \S+\.\w+:\d+\]")
_WARNING = re.compile(r"(?i:warn)|\bW\d{3,4} \d\d:\d\d|\bW \S+\.\w+:\d+\]")
_STOPPING = re.compile(r"Sending process \d+ closing signal")
"""torchrun logs it as a warning, but only as the job ends."""
_FAILURE_AS_WARNING = re.compile(
    r"(?:NCCL|\b\w+\.(?:cc|cu|h):\d+) WARN (?!.*(?:libibverbs|Got async|[Pp]lugin|NET/OFI"
    r"|No device found|open[ _]device|Failed to open lib|topology file))"
    r".*(?i:fail|error|closed by|invalid|could not|unable to).*"
    r"|\bWarning +(?:Failed|Evicted|BackOff|NodeNotReady|UnexpectedAdmissionError) .*"
    r"|The client socket has failed to connect (?:to any|.*(?:errno: 11[03]|error: 1006[05])\b).*"
    r"|The IPv4 network addresses of .*"
)
"""NCCL, Kubernetes and torch's store log failures as warnings.

NCCL goes on without a kind of network, a library or a file of settings that the node lacks. The
store tries each address again and again, so only a host that does not answer at all counts.
"""
_RETRIED = {
    re.compile(setback): re.compile(success)
    for setback, success in (
        (r"\bWarning +Failed +(pod/\S+)?", r"\bNormal +Started +(pod/\S+)?"),
        (r"\[c10d\] The ", r"socket has connected to|Init COMPLETE|is connected to \d+ peer ranks"),
    )
}
"""For the warning of a step that is tried again, the later line which shows that it has worked.

Their groups name what they are about, and must be equal.
"""
_HARMLESS = re.compile(
    r"(?i:\bignored\b|proceeding|continuing|non-?fatal)|^\s*(?:raise|except) "
    r"|Unable to register cu\w+ factory|pip's dependency resolver|\bdf: |/ld: |collect2: "
    r"|but not documented"
)
"""The last of these are printed as TensorFlow, pip, DeepSpeed and transformers start."""
_FRAME = re.compile(r'File "[^"]+", line \d+(?:, in |$)')
_RAISING = re.compile(r"(?:^|\s)((?:raise|assert) .*)")
_CUT_OFF = "Its traceback is cut off before the exception."
_REQUESTS = (ErrorKind.INTERRUPTED, ErrorKind.TOLD_TO_STOP)


class Line(NamedTuple):
    """A printed line, and its number in the file."""

    number: int
    text: str


class LastError(NamedTuple):
    """A line that looks like an error, and the part of it that says what happened."""

    line: Line
    message: str


def last_lines(blocks: Sequence[Block]) -> list[Line]:
    """Return the last printed lines of some blocks."""
    numbered = [
        each
        for block in blocks
        for each in enumerate(block.text.split("\n"), block.first_line)
        if each[1].strip()
    ]
    lines = [Line(n, part) for n, text in numbered[-LAST_LINES:] for part in unwrapped(text)]
    return lines[-LAST_LINES:]


def last_error(lines: Sequence[Line], caught: Container[int]) -> LastError | None:
    """Return the error that says most, or else the first, of those that the job did not survive.

    `caught` has the numbers of the lines whose exceptions are known to have ended nothing.
    """
    return min(_errors_from_end(lines, caught), key=_precedence, default=None)


def _errors_from_end(lines: Sequence[Line], caught: Container[int]) -> list[LastError]:
    """Read backwards, and gather errors until a line shows that the job was still going on."""
    found: list[LastError] = []
    progress, survived, has_exception = LaterProgress(), set[bool](), False
    successes: set[tuple[re.Pattern[str], object]] = set()
    progress.after(NOT_LAST, "end", lambda: survived.add(True))
    for at, line in reversed(list(enumerate(lines))):
        frames = [_FRAME.search(each.text) for each in lines[max(0, at - 2) : at]]
        is_source = any(frames[-1:]) and "  " in line.text
        raising = _RAISING.search(line.text) if any(frames) else None  # A frame may be wrapped.
        has_exception = has_exception or line.number in caught
        successes.update(_matches(_RETRIED.values(), line.text))
        if any((_RETRIED[each], of) in successes for each, of in _matches(_RETRIED, line.text)):
            continue
        if raising or HEADING in line.text:
            if not has_exception:
                found.append(LastError(line, raising[1] if raising else _CUT_OFF))
            has_exception = True
        elif not (is_source or line.number in caught) and (message := _message_in(line.text)):
            has_exception = has_exception or bool(_EXCEPTION.match(message))
            if error_in(message).kind not in _REQUESTS:
                found.append(LastError(line, message))
        elif RECOVERY.search(line.text):
            break
        elif "train" in line.text.lower() and tells_of_finish(line.text):
            # Libraries complain as they shut down. Only a known fault, as in saving, counts then.
            return [
                each for each in found if error_in(each.message).fault_of is not FaultOf.UNKNOWN
            ]
        elif not (is_source or _FRAME.search(line.text)):
            progress.read(line.text + "\n")
        if survived:
            break
    return found


def _matches(
    patterns: Iterable[re.Pattern[str]], text: str
) -> list[tuple[re.Pattern[str], object]]:
    return [(pattern, found.groups()) for pattern in patterns if (found := pattern.search(text))]


def _message_in(text: str) -> str:
    """Return the message of a line that has the form of an error, or is one of the table's."""
    if RECOVERY.search(text) or _HARMLESS.search(text) or VARIABLE.search(text):
        return ""
    if warning := _FAILURE_AS_WARNING.search(text):
        return warning[0].strip()
    exception, error = _EXCEPTION.search(text), _ERROR.search(text)
    said = [each for each in _SENTENCE.finditer(text) if not _is_supposed(each)]
    if starts := [found.start() for found in (exception, error, *said) if found]:
        if _WARNING.search(text, 0, min(starts)) and not _STOPPING.search(text):
            return ""
        return text[exception.start() :] if exception else text
    if EXCUSE.search(text) or _WARNING.search(text) or _INFORMATION.search(text):
        return ""
    row = error_in(text)
    is_specific = row is not NOT_FINITE and (row.cause or row.fault_of is not FaultOf.UNKNOWN)
    return text if is_specific else ""


def _is_supposed(words: re.Match[str]) -> bool:
    return _SUPPOSING.search(words.string, 0, words.start()) is not None


def _precedence(found: LastError) -> tuple[tuple[bool, bool], bool, int]:
    row = error_in(found.message)
    return precedence(row), not row.cause, found.line.number
