"""Reads the error of torch's distributed checkpoint, which all ranks raise if one of them fails."""

from __future__ import annotations

from ..groups import identity
from ..support import fields, is_a, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NAMED_RANKS = 64


def shared_error(error: BaseException) -> tuple[BaseException, list[Any], dict[str, Any]] | None:
    """Return the error inside a CheckpointException, its places, and which ranks raised it.

    That is this rank's own error if it had one. Ranks are numbered within the checkpoint's group.
    """
    failures = fields(error).get("_failures") if is_a(error, "CheckpointException") else None
    if type(failures) is not dict or not failures:
        return None
    trace: Any = error.__traceback__
    while trace.tb_next is not None:
        trace = trace.tb_next
    own_rank = (quietly(identity) or [None])[0]
    number = fields(trace.tb_frame.f_locals.get("self")).get("rank", own_rank)
    inner, summary = failures[number if number in failures else min(failures)]
    places = [[frame.filename, frame.lineno or 0, frame.name] for frame in summary or ()]
    if number in failures:
        return inner, places, {}
    raised_by = sorted(failures)[:_NAMED_RANKS] if number == own_rank else []
    return inner, places, {"raised_by": raised_by}
