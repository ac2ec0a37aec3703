"""`hangwatch status --watch`."""

import contextlib
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.style import Style
from rich.text import Text

from hangwatch import output
from hangwatch_coordinator.explain.wording import counted, duration, is_old
from hangwatch_coordinator.model.documents import JobDocument
from hangwatch_coordinator.render.lines import Line, paragraph, span
from hangwatch_coordinator.render.status_text import status_lines
from hangwatch_proto.errors import HangwatchError

Ask = Callable[[], tuple[list[JobDocument], list[str]]]
"""Returns the jobs, and why some coordinators did not answer. Raises HangwatchError if none did."""

_WIDTH = 80
_POLL_S, _SLOWEST_POLL_S = 1.0, 10.0
_REST = 4
"""Times as long as the last answer took: a huge job's status is real work for its coordinator."""
_FEWEST_ROWS = 2
_BY_URGENCY = (
    "deadlocked",
    "stalled",
    "waiting",
    "failed",
    "unknown",
    "suspended",
    "starting",
    "running",
    "idle",
)
_STYLES = {
    name: Style(color=style.get("fg"), bold=style.get("bold"), dim=style.get("dim"))
    for name, style in output.STYLES.items()
}


class Answer(NamedTuple):
    """The latest that the coordinators have said."""

    jobs: list[JobDocument] | None
    """None if nobody answered."""
    problems: list[str]


def watch(ask: Ask, *, as_json: bool) -> None:
    """Show the jobs again and again, until Ctrl-C."""
    answers: queue.Queue[Answer] = queue.Queue(maxsize=1)
    threading.Thread(target=_poll, args=(ask, answers), name="poll", daemon=True).start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # To give the screen back then too.
    console = Console()
    with contextlib.suppress(KeyboardInterrupt):
        if as_json or not sys.stdout.isatty() or console.is_dumb_terminal:
            _stream(answers, as_json=as_json)
        else:
            _animate(answers, console)


def _poll(ask: Ask, answers: queue.Queue[Answer]) -> None:
    while True:
        started = time.monotonic()
        try:
            answers.put(Answer(*ask()))
            rest_s = _REST * (time.monotonic() - started)
        except HangwatchError as error:
            answers.put(Answer(None, [str(error)]))
            rest_s = 0
        time.sleep(min(max(_POLL_S, rest_s), _SLOWEST_POLL_S))


def _stream(answers: queue.Queue[Answer], *, as_json: bool) -> None:
    """Print a line of JSON for each answer, or the text whenever a job's state changes."""
    problems: list[str] = []
    printed = None
    while True:
        answer = answers.get()
        for problem in answer.problems:
            if problem not in problems:
                output.warn(problem)
        problems = answer.problems
        if answer.jobs is None:
            printed = None
        elif as_json:
            output.print_json({"jobs": answer.jobs})
        elif (states := [(j["id"], j["state"], j["incidents"]) for j in answer.jobs]) != printed:
            printed = states
            stamp = [span(time.strftime("%Y-%m-%d %H:%M:%S"), "faint")]
            output.print_lines([stamp, *status_lines(answer.jobs), []])


def _animate(answers: queue.Queue[Answer], console: Console) -> None:
    """Redraw the whole terminal with each answer."""
    shown, heard_at = Answer(None, []), time.monotonic()
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            lines = screen(shown, time.monotonic() - heard_at, console.height)
            live.update(_text(lines, console.encoding), refresh=True)
            with contextlib.suppress(queue.Empty):
                answer = answers.get(timeout=_POLL_S)
                if answer.jobs is None:  # What was last seen is still the best that is known.
                    shown = shown._replace(problems=answer.problems)
                else:
                    shown, heard_at = answer, time.monotonic()


def _text(lines: Sequence[Line], encoding: str) -> Text:
    text = Text(no_wrap=True, overflow="crop")
    for number, line in enumerate(lines):
        text.append("\n" if number else "")
        for piece, style in line:
            text.append(piece.encode(encoding, "replace").decode(encoding), _STYLES.get(style))
    return text


def screen(answer: Answer, age_s: float, height: int) -> list[Line]:
    """Return the view of an answer that is `age_s` old, in no more than `height` lines."""
    jobs = answer.jobs
    title = [span("hangwatch", "strong"), span(time.strftime("  %H:%M:%S"))]
    if jobs is not None:
        title.append(span(f"  {counted(len(jobs), 'job')}"))
        if is_old(age_s):
            title.append(span(f" as of {duration(age_s)} ago", "warning"))
    top = [[*title, span("  Ctrl-C quits", "faint")]]
    for problem in answer.problems[:2]:
        top += paragraph(problem, style="warning", width=_WIDTH)
    top.append([])
    if jobs is None:
        return [*top, [span("Waiting for an answer.", "faint")]][:height]
    return [*top, *_fitted(sorted(jobs, key=_urgency), max(1, height - len(top)))][:height]


def _urgency(job: JobDocument) -> int:
    return _BY_URGENCY.index(job["state"]) if job["state"] in _BY_URGENCY else len(_BY_URGENCY)


def _fitted(jobs: list[JobDocument], height: int) -> list[Line]:
    """Fit jobs into a height by dropping rows, then the tables of calmer jobs, then jobs."""
    if not jobs:
        return status_lines(jobs)
    rows = height // len(jobs)
    while rows >= _FEWEST_ROWS:
        lines = status_lines(jobs, most_rows=rows)
        if len(lines) <= height:
            return lines
        rows -= max(1, (len(lines) - height) // len(jobs), rows // 4)
    lines, rest = [], list(jobs)
    while rest:
        room = height - len(lines) - min(len(rest) - 1, height // 3)
        block = status_lines(rest[:1], most_rows=_FEWEST_ROWS)
        if lines and len(block) >= room:
            break
        lines += [*block, []][:room]
        del rest[0]
    room = height - len(lines)
    named = len(rest) if len(rest) <= room else max(0, room - 1)
    lines += [status_lines([job], most_rows=_FEWEST_ROWS)[0] for job in rest[:named]]
    if rest[named:]:
        lines.append([span(f"… {counted(len(rest) - named, 'more job')}", "faint")])
    return lines
