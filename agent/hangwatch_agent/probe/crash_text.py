"""Reads what faulthandler wrote as a signal killed a process."""

from hangwatch_agent.base.frames import RawFrame
from hangwatch_proto.formats import faulthandler

_MAX_TEXT_CHARS = 1 << 20


def crashed_stack(text: str) -> list[RawFrame]:
    """Return the frames of the thread that crashed, the innermost first."""
    dump = faulthandler.last_crash(text[-_MAX_TEXT_CHARS:])
    return [RawFrame(*place, {}, {}, {}) for place in dump.crashed_stack()]
