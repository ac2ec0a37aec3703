"""Gives back the lines that a job printed, from the records in which others keep them."""

import html
import json
import re
from collections import Counter
from contextlib import suppress

from hangwatch_coordinator.offline.limits import TERMINAL_COLUMNS
from hangwatch_coordinator.offline.text import PROGRESS_BAR, cleaned

_PROGRESS_BAR = re.compile(r"(?:[A-Z][\w ]{0,40}: )? {0,2}" + PROGRESS_BAR)
_MESSAGE_FIELDS = ("log", "message", "MESSAGE", "msg", "textPayload", "data", "line", "text")
_LINE_CHARS = 4000
PREFIX_CHARS = 200
_JSON_FIELD = re.compile(rf'\s+("(?:{"|".join(_MESSAGE_FIELDS)})": ".*"),?\s*$')
_CSV_FIELD = re.compile(r'([^"]{1,200},)"((?:[^"]|"")*)"\s*$')
_LINE_NUMBER = re.compile(r"^ *\d+\t")

_LINE_END = re.compile(r"\\n|<br ?/?>|#012")
_LINE_START = re.compile(
    r'(?:Original )?Traceback \(most recent call last|File \\?"[^"]{1,500}", line \d'
    r"|During handling of the above|The above exception was|Error executing job with"
    r"|(?<![\w.(])(?:\w+\.)*[A-Z]\w*(?:Error|Exception)(?:\([\w.]+\))?:|what\(\): "
    r"|\[?\b[EWI]\d{3,4} \d\d:\d\d:\d\d|\[[EW] \w+\.[ch]pp:|(?:ERROR|WARNING):torch\."
    r"|\[?\d{4}-\d\d-\d\d \d\d:|\b(?:srun|slurmstepd): |\b(?:time|host|rank|exitcode) +: "
    r"|(?<![\w.-])[\w.-]+(?::\d+:\d+ \[\d+\] | kernel: )|\[ *\d+\.\d{6}\] "
    r"|Fatal Python error|(?:Current t|T)hread 0x"
)
"""How the lines that matter begin."""
_JOINED_STARTS = 3
"""One line may have two such beginnings: that of a logger, and that of its message."""
_SHORTEST_JOINED = 80
RANK_TAG = re.compile(r"\[rank(\d{1,6})\[?\]:")
"""torch puts it before the lines of an uncaught exception, and of its own log."""
_AFTER_TAG = re.compile(r"(\[rank\d+\]: *)\n")
_BEFORE_SOURCE = re.compile(r'(", line \d+,? in [\w<>.]+) +(?=\S)')
_USUAL_COLUMNS = (80, 120)
_LAID_OUT = re.compile(r"\S {3,}\S.* {3}\S|  $|^(.)\1*$")
"""A row of a table, a padded line or a rule is as wide as its neighbours without being cut."""
_AS_ZEROS = str.maketrans("123456789", "0" * 9)


def rejoined(text: str) -> str:
    """Return a text with the lines made whole that a terminal has cut at its right edge.

    The edge shows as a width that several different lines have, and hardly any exceeds. Empty
    lines take the place of the pieces, so that all lines keep their numbers.
    """
    lines = text.replace("\r\n", "\n").split("\n")
    widths = Counter(map(len, lines))
    edge = max(sorted(widths, reverse=True), key=lambda w: widths[w] * (w in TERMINAL_COLUMNS))
    longer = sum(count for width, count in widths.items() if width > edge)
    if edge not in TERMINAL_COLUMNS or 4 * longer > widths[edge]:
        return text
    ends = {line[-8:] for line in lines if len(line) == edge}
    if len({end.translate(_AS_ZEROS) for end in ends}) < 2 and edge not in _USUAL_COLUMNS:
        return text
    start, is_cut = 0, False
    for at, line in enumerate(lines):
        if is_cut and line and not _begins_a_line(line, lines[start]):
            lines[start], lines[at] = lines[start] + line, ""
            is_cut = len(line) == edge and line[-2:] != "  " and len(lines[start]) < _LINE_CHARS
        else:
            # Full lines that follow one another have a fixed format, as those of steps may.
            follows_full = at > 0 and len(lines[at - 1]) == edge
            start, is_cut = at, len(line) == edge and not (follows_full or _LAID_OUT.search(line))
    return "\n".join(lines)


def _begins_a_line(text: str, previous: str) -> bool:
    """Return whether a text begins as the line before it does, or as lines usually do."""
    is_alike = text[:4].translate(_AS_ZEROS) == previous[:4].translate(_AS_ZEROS)
    is_drawn = text.startswith(("   ", "╭", "│", "╰"))
    return is_alike or is_drawn or bool(RANK_TAG.match(text) or _LINE_START.match(text.lstrip()))


def unwrapped(line: str) -> list[str]:
    """Return the printed lines in a line of the file, which may be a record in JSON or CSV."""
    if found := _JSON_FIELD.match(line):
        line = f"{{{found[1]}}}"
    elif found := _CSV_FIELD.match(line, 0, _LINE_CHARS):
        line = found[1] + found[2].replace('""', '"')
    elif "&quot;" in line:
        line = html.unescape(line[:_LINE_CHARS])
    if line.startswith('{"'):
        with suppress(ValueError, RecursionError, StopIteration):
            record = json.loads(line)
            message = next(m for n in _MESSAGE_FIELDS if isinstance(m := record.get(n), str))
            text = message.encode(errors="replace").decode()
            return list(map(_as_shown, text.rstrip("\n").split("\n")))
    return list(map(_as_shown, _with_line_ends(line)))


def _with_line_ends(text: str) -> list[str]:
    """Return the lines of a text whose line ends were lost or escaped, or else the text itself."""
    if len(text) < _SHORTEST_JOINED or "\r" in text.rstrip():
        return [text]
    plain = _LINE_END.sub("\n", cleaned(text))
    if len(_LINE_START.findall(plain)) < _JOINED_STARTS:
        return [text]
    plain = _LINE_START.sub(lambda start: f"\n{start[0]}", RANK_TAG.sub("\n\\g<0>", plain))
    plain = _BEFORE_SOURCE.sub("\\1\n    ", _AFTER_TAG.sub("\\1", plain))
    return plain.split("\n")


def _as_shown(line: str) -> str:
    """Return a line as a terminal shows it at last, without a progress bar that redrew itself."""
    first, *redrawn = cleaned(line).rstrip().split("\r")
    if redrawn:
        is_prefix = len(first) < PREFIX_CHARS and "%|" not in first
        first = first * is_prefix + redrawn[-1]
    if "%|" in first:
        first = _PROGRESS_BAR.sub("", first, count=1)
    if first.count("`") % 2:  # It opens or closes a span of code in Markdown.
        first = first.strip("`")
    return _LINE_NUMBER.sub("", first[:_LINE_CHARS])
