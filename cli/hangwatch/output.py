"""Writes to standard output and error, in colour only on a terminal."""

import contextlib
import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import click

from hangwatch_coordinator.render.lines import Line, Style, printable

STYLES: dict[Style, dict[str, Any]] = {
    "alarm": {"fg": "red", "bold": True},
    "warning": {"fg": "yellow"},
    "good": {"fg": "green"},
    "strong": {"bold": True},
    "faint": {"dim": True},
}
_PRINTING_S = 1.0
_ASCII = str.maketrans("┌├└│─…◀→▁▂▃▄▅▆▇█", ",|`|-~<>_.-:=+*#")


def print_json(document: Mapping[str, object]) -> None:
    click.echo(json.dumps(document, check_circular=False))


def print_lines(lines: Iterable[Line], *, to_stderr: bool = False) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
    rows = (
        "".join(click.style(t, **STYLES[style]) if coloured and style else t for t, style in line)
        for line in lines
    )
    text = "".join(row.rstrip() + "\n" for row in rows)
    try:
        text.encode(stream.encoding)
    except UnicodeError:
        text = text.translate(_ASCII).encode("ascii", "backslashreplace").decode()
    # In one write, so that a job's own output does not land in the middle of a report.
    stream.write(text)
    stream.flush()


def print_aside(lines: Iterable[Line]) -> None:
    """Print to stderr without blocking for long, since an unread stderr may be the very hang."""

    def write() -> None:
        with contextlib.suppress(OSError):
            print_lines(lines, to_stderr=True)

    printer = threading.Thread(target=write, daemon=True)
    printer.start()
    printer.join(_PRINTING_S)


def warn(message: str) -> None:
    click.echo(f"hangwatch: {printable(message)}", err=True)


class _Formatter(logging.Formatter):
    """Formats a log line, with a job's control characters spelled out."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"hangwatch: {printable(record.message)}"


def set_up_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.raiseExceptions = False  # Whoever read our stderr may be gone.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)


def log_progress() -> None:
    for package in ("hangwatch", "hangwatch_agent", "hangwatch_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
