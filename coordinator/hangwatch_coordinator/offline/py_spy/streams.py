"""Undoes what terminals, launchers and editors do to a dump on its way into a file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangwatch_coordinator.offline.text import PROGRESS_BAR, TIME, Block, cleaned, writer_of

OTHER_PREFIX = "~"
"""Begins the label for a prefix of a form that is not known."""
_PROGRESS_BAR = re.compile(r"[^|]{0,80}" + PROGRESS_BAR)
# Indentation is bounded, because a local (`step: 7`) looks just like a prefix from pdsh.
_PREFIX = re.compile(
    rf" ?\[?{TIME}\]?:? ?|> ?|\[?(?:DEBUG|INFO|WARNING)\b\]?:? ?"
    r"| {0,5}(?P<srun>\d{1,7}):(?: |$)"
    r"|\[\d+,(?P<mpirun>\d{1,7})\]<std(?:out|err)>: ?"
    r"|\[(?P<bracketed>[A-Za-z][\w./ -]{0,200})\]:? ?"
    r"|(?P<grep>[\w./-]{1,200}\.(?:txt|log|out|json)):"
    r"| {0,4}(?P<pdsh>[\w.-]{1,200}):(?: |$)"
)
_MOST_PREFIXES = 6
_THREAD = re.compile(r'Thread (?:\d+|0x\w+) \((?:idle|active|gil)|"thread_id" *: *\d+,?$')
_LONGEST_PREFIX = 300
_HEADING = re.compile(
    r"==> (?P<tail>.{1,400}) <==|[-=#* ]*(?P<rank>(?i:rank)[ _=-]?\d{1,7})[-=#*: ]*"
    r"|[-=#*]+ *(?P<host>[A-Za-z][\w.-]{0,200}?\d\w{0,40}) *[-=#*]*"
)
_DSHBAK = re.compile(r"^-{16}\n(\S+)\n-{16}$", re.M)
_BEGINS_DUMP = re.compile(r'Process \d+: |Thread .*"MainThread"|\[$|\[\s*\{')


class Stream(NamedTuple):
    """The lines that came from one source, without their prefixes."""

    labels: tuple[str, ...]
    lines: list[tuple[int, str]]
    """Each with its number in the file."""


def split(blocks: Sequence[Block]) -> list[Stream]:
    """Return the lines of each source, in the order of their first lines.

    A heading such as `== rank 3 ==` starts a new source.
    """
    by_prefix: dict[tuple[str, ...], list[tuple[int, str]]] = defaultdict(list)
    writers, widths = _other_prefixes(blocks)
    for number, whole in _lines(blocks):
        width = next((w for w in widths if writer_of(whole[:w]) in writers), 0)
        if width:
            labels, body = labels_of(whole[:width] + " "), whole[width:]
        else:
            labels, body = _without_prefixes(whole)
        if body := _without_bar(body):
            by_prefix[labels].append((number, body))
    streams = [s for labels, lines in by_prefix.items() for s in _at_headings(labels, lines)]
    return sorted(streams, key=lambda stream: stream.lines[0][0])


def labels_of(prefix: str) -> tuple[str, ...]:
    """Return the labels in a line's prefix, such as a host or a rank."""
    labels, rest = _without_prefixes(prefix)
    return (*labels, OTHER_PREFIX + writer_of(rest)) if rest.strip() else labels


def _lines(blocks: Sequence[Block]) -> Iterator[tuple[int, str]]:
    for block in blocks:
        text = _DSHBAK.sub(r"\n== \1 ==\n", cleaned(block.text).replace("\r\n", "\n"))
        for number, line in enumerate(text.split("\n"), block.first_line):
            if line := line.expandtabs(4).rstrip():
                yield number, line


def _other_prefixes(blocks: Sequence[Block]) -> tuple[set[str], list[int]]:
    """Return the prefixes of unknown form before threads' headings, and their widths.

    Whatever stands before a heading stands before its frames too. The widest comes first.
    """
    writers, widths = set(), set()
    for _, line in _lines(blocks):
        found = _THREAD.search(line, 0, _LONGEST_PREFIX)
        if found and not _THREAD.match(_without_bar(_without_prefixes(line)[1]).lstrip()):
            prefix = line[: found.start()].rstrip()
            writers.add(writer_of(prefix))
            widths.add(len(prefix))
    return writers - {""}, sorted(widths, reverse=True)


def _without_bar(body: str) -> str:
    """Return a line without the progress bar before it, which ends in no newline."""
    body = body.rpartition("\r")[2]
    return body[bar.end() :] if "%|" in body and (bar := _PROGRESS_BAR.match(body)) else body


def _without_prefixes(line: str) -> tuple[tuple[str, ...], str]:
    labels, at = [], 0
    for _ in range(_MOST_PREFIXES):
        if not (prefix := _PREFIX.match(line, at)):
            break
        at = prefix.end()
        if prefix.lastgroup:
            labels.append(prefix[prefix.lastgroup])
    return tuple(labels), line[at:]


def _at_headings(labels: tuple[str, ...], lines: list[tuple[int, str]]) -> list[Stream]:
    streams = [Stream(labels, [])]
    for index, (_, body) in enumerate(lines):
        # A log line may read `rank 3` too, so a heading counts only right above a dump.
        if index and _BEGINS_DUMP.match(body.lstrip()):
            above = lines[index - 1][1].strip()
            heading = _HEADING.fullmatch(above) if len(above) < 500 else None
            if heading and heading.lastgroup:
                streams.append(Stream((*labels, heading[heading.lastgroup]), []))
        streams[-1].lines.append(lines[index])
    return streams
