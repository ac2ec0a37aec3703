"""Finds py-spy's JSON in a file: any number of dumps, one after another or in one value."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hangwatch_coordinator.offline.errors import DumpError
from hangwatch_coordinator.offline.py_spy.dumps import DumpedProcess, DumpedThread, frame_of
from hangwatch_coordinator.offline.py_spy.streams import Stream
from hangwatch_proto.formats import py_spy
from hangwatch_proto.formats.values import FormatError

_START = re.compile(r"[\[{]")
_FRAGMENT = re.compile(r'[\[\]{}, ]*(?:$|"[^"]*" *:)')
_OURS = re.compile(r'"(?:thread_id|frames|filename|repr)" *:')


def holds_json(stream: Stream) -> bool:
    """Return whether the lines hold the fields of py-spy's threads."""
    return any('"thread_id"' in line and _FRAGMENT.match(line) for _, line in stream.lines) and any(
        '"owns_gil"' in line or '"frames"' in line for _, line in stream.lines
    )


def parse(stream: Stream) -> list[DumpedProcess]:
    """Return the processes in the stream's JSON, and skip the log lines in between."""
    lines = [(number, line) for number, line in stream.lines if _is_of_a_dump(line.lstrip())]
    text = "\n".join(line for _, line in lines)
    decoder, at = json.JSONDecoder(), 0
    processes: list[DumpedProcess] = []
    seen: set[int] = set()
    try:
        while start := _START.search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            for labels, thread in _threads_in(value, stream.labels):
                last = processes[-1] if processes else None
                if (
                    not last
                    or (last.pid, last.labels) != (thread.pid, labels)
                    or thread.handle in seen
                ):
                    processes.append(DumpedProcess(thread.pid, labels))
                    seen.clear()
                seen.add(thread.handle)
                _add_thread(processes[-1], thread)
    except json.JSONDecodeError as error:
        number = lines[error.lineno - 1][0]
        raise DumpError(f"its JSON is cut off or damaged at line {number}") from None
    except FormatError as error:
        raise DumpError(str(error)) from None
    except (RecursionError, ValueError):
        raise DumpError("its JSON is nested too deeply, or has too long a number") from None
    for process in processes:
        process.threads.reverse()  # The text form lists the oldest thread first.
    return processes


def _is_of_a_dump(line: str) -> bool:
    is_log_record = line.startswith('{"') and line.endswith("}") and not _OURS.search(line)
    return bool(_FRAGMENT.match(line)) and not is_log_record


def _threads_in(
    value: Any, labels: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], py_spy.Thread]]:
    """Yield the threads at any depth of a value, each after the keys that lead to it."""
    if py_spy.is_thread(value):
        yield labels, py_spy.read_thread(value)
    elif isinstance(value, list):
        for item in value:
            yield from _threads_in(item, labels)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _threads_in(item, (*labels, key[:200]))


def _add_thread(process: DumpedProcess, found: py_spy.Thread) -> None:
    thread = DumpedThread(found.os_id, found.name, found.is_active)
    for frame in found.frames:
        file, line, function = frame.place
        thread.frames.append(frame_of(function, file, line))
        process.short_paths[file] = frame.short_file
        for name, value in frame.integers.items():
            thread.add_integer(name, value)
    process.threads.append(thread)
