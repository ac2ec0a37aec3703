"""Takes apart an exception whose text is the traceback of another, as a DataLoader's is."""

import re
from typing import NamedTuple

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.probe import values
from hangwatch_proto.formats.tracebacks import FRAME, HEADING

_FRAME = re.compile(f"^  {FRAME}", re.M)
_UNINDENTED = re.compile(r"^\S", re.M)
_COLOUR = re.compile(r"\x1b\[\d{1,3}m")
_CARRIERS = {
    r"Caught \w+ in (DataLoader worker process \d+|replica \d+ on device \d+)\.\nOriginal ": "",
    r"Caught \w+ in pin memory thread[^\n]{0,30}\nOriginal ": "the thread that pins memory",
    r"\A_?RemoteTraceback: ": "a worker of a pool",
    r"\AProcessRaisedException: ": "a child process",
}
"""The libraries' wordings, each with the helper that raised, unless its group names that."""


class CarriedError(NamedTuple):
    """The exception at the end of the traceback in another one's text."""

    text: str
    frames: list[RawFrame]
    """Innermost first. Empty unless a known library carried it: other text may be a server's."""
    raised_in: str


def carried_error(text: str) -> CarriedError | None:
    """Return the exception that a text's last traceback ends in, if it has a traceback."""
    text = _COLOUR.sub("", text)
    start = text.rfind(HEADING)
    frames = list(_FRAME.finditer(text, start)) if start >= 0 else []
    error_at = _UNINDENTED.search(text, frames[-1].end()) if frames else None
    if error_at is None:
        return None
    error = text[error_at.start() :].strip().removesuffix('"""').strip()
    for pattern, helper in _CARRIERS.items():
        if found := re.search(pattern, text):
            places = [(frame[1], int(frame[2]), frame[3] or "") for frame in reversed(frames)]
            return CarriedError(error, list(map(values.frame, places)), helper or found[1])
    return CarriedError(f"{text.partition(HEADING)[0].rstrip()} {error}", [], "")
