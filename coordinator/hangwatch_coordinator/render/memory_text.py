"""Shows memory over time as text, with one bar chart in each line."""

from bisect import bisect_left
from collections.abc import Collection, Sequence

from hangwatch_coordinator.explain.wording import duration, size
from hangwatch_coordinator.model.documents import HistoryDocument
from hangwatch_coordinator.render.lines import Line, span, table

_BARS = "▁▂▃▄▅▆▇█"
_COLUMNS = 40
_ROWS = 4


def memory_lines(history: HistoryDocument, blamed: Collection[int], *, full: bool) -> list[Line]:
    """Chart a node's memory, and that of its culprits and its fastest-growing ranks.

    All rows share one scale, whose top is the limit.
    """
    seconds, limit = history["seconds"], history["limit_bytes"]
    if len(seconds) < 2 or not limit:
        return []
    series = [
        (
            rank["rank"] not in blamed,
            f"{whose} {rank['rank']}",
            [value or 0 for value in held],
        )
        for rank in history["ranks"]
        for whose, held in (("rank", rank["own_bytes"]), ("workers of rank", rank["workers_bytes"]))
        if any(held)
    ]
    series.sort(key=lambda row: (row[0], row[2][0] - row[2][-1]))
    shown = [(label, values) for _, label, values in series[: None if full else _ROWS]]
    rows = [[span(""), span(""), span("")]] + [
        [
            span(f"  {label}"),
            span(_chart(seconds, values, limit)),
            span(f"{size(values[0])} → {size(values[-1])}"),
        ]
        for label, values in [("all", history["used_bytes"]), *shown]
    ]
    title = (
        f"Memory on {history['node']} over {duration(seconds[-1] - seconds[0])}. "
        f"A full bar is the limit, {size(limit)} ({history['scope']})."
    )
    return [[span(title, "faint")], *table(rows)[1:]]


def _chart(seconds: Sequence[float], values: Sequence[int], limit: int) -> str:
    stride = (seconds[-1] - seconds[0]) / (_COLUMNS - 1)
    moments = (seconds[0] + stride * column for column in range(_COLUMNS))
    picked = (values[min(len(values) - 1, bisect_left(seconds, at))] for at in moments)
    return "".join(_BARS[min(len(_BARS) - 1, value * len(_BARS) // limit)] for value in picked)
