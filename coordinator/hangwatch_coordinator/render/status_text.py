"""Shows live jobs as text in 80 columns, for two ranks or thousands."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from hangwatch_coordinator.explain.calls import unrecorded_calls_sentence
from hangwatch_coordinator.explain.wording import (
    age_note,
    counted,
    duration,
    is_old,
    job_title,
    listing,
    loss_phrase,
    ranges,
    ranks_phrase,
    short_place,
    size,
)
from hangwatch_coordinator.model.documents import GpuDocument, JobDocument, RankDocument
from hangwatch_coordinator.render.lines import (
    NO_JOBS,
    Line,
    Span,
    Style,
    join_blocks,
    paragraph,
    span,
    table,
)

_WIDTH = 80
_MOST_ROWS = 16
_MOST_GPU_ERRORS = 3
_INPUT_BOUND_PERCENT = 10
_STYLES: dict[str, Style] = {
    "running": "good",
    "finished": "good",
    "working": "good",
    "waiting": "warning",
    "unknown": "warning",
    "suspended": "warning",
    "stalled": "alarm",
    "deadlocked": "alarm",
    "failed": "alarm",
    "blocked": "alarm",
}


def status_lines(jobs: Sequence[JobDocument], *, most_rows: int = _MOST_ROWS) -> list[Line]:
    if not jobs:
        return [[span(NO_JOBS)]]
    return join_blocks([_job(job, most_rows) for job in jobs])


def _job(job: JobDocument, most_rows: int) -> list[Line]:
    nodes = len({node["name"] for node in job["nodes"]})
    lines = [
        [
            span(job["state"].upper(), _STYLES.get(job["state"], "strong")),
            span(f" for {duration(job['paused_s'])}" if job["paused_s"] is not None else ""),
            span(f"  {job_title(job['name'][:28], job['world_size'], nodes, job['attempt'])}"),
            span(f"  job {job['id']}", "faint"),
        ]
    ]
    if job["summary"]:
        lines += paragraph(job["summary"], style="strong", width=_WIDTH)
    lines += _table(job, most_rows, with_nodes=nodes > 1)
    for text, style in _notes(job):
        lines += paragraph(text, style=style, width=_WIDTH)
    return lines


def _table(job: JobDocument, most_rows: int, *, with_nodes: bool) -> list[Line]:
    """Return a table with a row for each rank if they fit, and else one for each place."""
    ranks, awaited = job["ranks"], set(job["waited_for"])
    if len(ranks) > most_rows:  # Only some ranks of a huge job are asked for fresh stacks.
        ranks = list(map(_without_old_place, ranks))
        awaited = awaited or set(job["lost_to"])
    by_row: dict[object, list[RankDocument]] = defaultdict(list)
    for rank in ranks:
        alike = rank["rank"] in awaited, rank["activity"], rank["file"], rank["line"]
        by_row[rank["rank"] if len(ranks) <= most_rows else alike].append(rank)
    rows = list(by_row.values())
    if len(ranks) > most_rows:
        rows.sort(key=lambda row: (row[0]["rank"] not in awaited, -len(row)))
    titles = ("RANK", "NODE", "ACTIVITY", "STEP", "WAIT", "DATA", "GPU", "RSS", "PLACE")
    cells = [_row(row, with_nodes=with_nodes) for row in rows[:most_rows]]
    lines = [_clip(line) for line in table([[span(title, "faint") for title in titles], *cells])]
    if rest := rows[most_rows:]:
        text = f"… {counted(sum(map(len, rest)), 'rank')} in {counted(len(rest), 'other place')}"
        lines.append([span(text, "faint")])
    return lines


def _without_old_place(rank: RankDocument) -> RankDocument:
    has_moved_on = rank["activity"] == "working" and is_old(rank["stack_age_s"])
    return rank | {"file": None, "line": None} if has_moved_on else rank


def _row(ranks: list[RankDocument], *, with_nodes: bool) -> Line:
    first = ranks[0]
    nodes = {rank["node"] for rank in ranks}
    gpus = _shown_gpus(ranks)
    has_gpus = any(rank["gpus"] for rank in ranks if rank["activity"] != "gone")
    percent = _median([gpu["utilization_percent"] for gpu in gpus], "{}%".format)
    watts = _median([gpu["power_watts"] for gpu in gpus], "{:.0f} W".format)
    numbers = ranges([rank["rank"] for rank in ranks], 2)
    place = short_place(first["file"], first["line"])
    if place:
        place += age_note(max(rank["stack_age_s"] or 0 for rank in ranks))
    return [
        span(numbers if len(numbers) <= 14 else counted(len(ranks), "rank")),
        span((nodes.pop()[:12] if len(nodes) == 1 else f"{len(nodes):,} nodes") * with_nodes),
        span(first["activity"], _STYLES.get(first["activity"], "")),
        span(_median([rank["step"] for rank in ranks], str)),
        span(_median([rank["wait_percent"] for rank in ranks], "{:.0f}%".format)),
        span(_median([rank["data_percent"] or None for rank in ranks], "{:.0f}%".format)),
        span(f"{percent} {watts}".strip() or ("?" if has_gpus else "")),
        span(_median([rank["rss_bytes"] for rank in ranks], size)),
        span(place),
    ]


def _shown_gpus(ranks: Sequence[RankDocument]) -> list[GpuDocument]:
    """Return the GPU readings of living ranks, without those from before a rank's standstill."""
    gpus = (gpu for rank in ranks if rank["activity"] != "gone" for gpu in rank["gpus"])
    return [gpu for gpu in gpus if not gpu["is_before_standstill"]]


def _median(values: list[float | None], show: Callable[[float], str]) -> str:
    """Show the median of the values that are known, or nothing if none is."""
    known = sorted(value for value in values if value is not None)
    return show(known[len(known) // 2]) if known else ""


def _clip(line: Line) -> Line:
    """Fit a row to the width by cutting the start of its place, which keeps the line number."""
    *cells, (text, style) = line
    room = max(12, _WIDTH - sum(len(cell.text) for cell in cells))
    return [*cells, Span(text if len(text) <= room else "…" + text[1 - room :], style)]


def _pace(job: JobDocument) -> str:
    rate, lost, parts = job["steps_per_second"], job["lost_percent"], []
    if rate:
        speed = f"{rate:g} steps a second" if rate >= 1 else f"{1 / rate:.3g} s a step"
        parts.append(f"{speed}{age_note(job['steps_per_second_age_s'])}.")
    if lost is not None:
        parts.append(f"{loss_phrase(lost, job['lost_to'])}.")
    if (loading := job["data_percent"] or 0) >= _INPUT_BOUND_PERCENT:
        parts.append(f"Its ranks spend {loading:.0f}% of their time waiting for their DataLoaders.")
    return " ".join(parts) if job["state"] == "running" else ""


def _step_and_phase(job: JobDocument) -> str:
    ranks, parts = job["ranks"], []
    phases: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        if rank["phase"]:
            phases[rank["phase"]].append(rank["rank"])
    if len(phases) > 1:
        named = [f"{phase} on {ranks_phrase(numbers, 2)}" for phase, numbers in phases.items()]
        parts.append(f"Phase: {', '.join(named)}.")
    elif phases:
        parts.append(f"Phase: {next(iter(phases))}.")
    if job["step_name"]:
        age_s = max(rank["step_age_s"] or 0 for rank in ranks)
        age = f", as read up to {duration(age_s)} ago" if is_old(age_s) else ""
        parts.append(f"STEP is {job['step_name']}{age}.")
    return " ".join(parts)


def _old_columns(ranks: Sequence[RankDocument]) -> str:
    """Say how old the table's readings of GPUs and of memory are, unless they are current."""
    ages_s = {
        "GPU": max((gpu["age_s"] or 0 for gpu in _shown_gpus(ranks)), default=0),
        "RSS": max((rank["rss_age_s"] or 0 for rank in ranks), default=0),
    }
    return " ".join(
        f"{column} was read up to {duration(age_s)} ago."
        for column, age_s in ages_s.items()
        if is_old(age_s)
    )


def _legend(ranks: Sequence[RankDocument]) -> str:
    """Say what the table's columns of percentages mean, if it has any."""
    parts = []
    if any(rank["wait_percent"] is not None for rank in ranks):
        parts.append("WAIT is time spent waiting for other ranks.")
    if any(rank["data_percent"] for rank in ranks):
        parts.append("DATA is time spent waiting for batches.")
    return " ".join(parts)


def _notes(job: JobDocument) -> list[tuple[str, Style]]:
    """Return the sentences below a job's table, each with its style."""
    notes: list[tuple[str, Style]] = [
        (text, "") for text in (_step_and_phase(job), _pace(job)) if text
    ]
    nodes, ranks = job["nodes"], job["ranks"]
    notes += [(text, "faint") for text in (_legend(ranks), _old_columns(ranks)) if text]
    if silent := [(n["name"], n["silent_for_s"]) for n in nodes if n["silent_for_s"] is not None]:
        names = listing(sorted({name for name, _ in silent}))
        seconds = duration(min(silent_s for _, silent_s in silent))
        notes.append((f"No word from the agent on {names} for {seconds}.", "warning"))
    if len(ranks) < job["world_size"]:
        missing = sorted(set(range(job["world_size"])).difference(r["rank"] for r in ranks))
        notes.append((f"No agent reports {ranks_phrase(missing)}.", "warning"))
    living = [rank for rank in ranks if rank["activity"] != "gone"]
    if unread := [rank for rank in living if rank["stack_error"]]:
        named = ranks_phrase([rank["rank"] for rank in unread])
        notes.append((f"No stacks of {named}: {unread[0]['stack_error']}", "warning"))
    if unrecorded := {rank["rank"]: rank["calls_error"] for rank in living if rank["calls_error"]}:
        reason = next(iter(unrecorded.values()))
        notes.append((unrecorded_calls_sentence(list(unrecorded), reason), "warning"))
    by_error: dict[str, list[int]] = defaultdict(list)
    for rank in living:
        if rank["gpu_error"]:
            by_error[rank["gpu_error"]].append(rank["rank"])
    for error, numbers in list(by_error.items())[:_MOST_GPU_ERRORS]:
        notes.append((f"No GPU reading of {ranks_phrase(numbers)}: {error}.", "warning"))
    limited = [
        (limit - (node["memory_used_bytes"] or 0), limit, node)
        for node in nodes
        if (limit := node["memory_limit_bytes"])
    ]
    if limited and job["state"] not in ("finished", "failed"):
        free, limit, node = min(limited, key=lambda each: each[0])
        room = f"{size(max(0, free))} of {size(limit)} ({node['memory_scope']})"
        age = age_note(node["memory_age_s"])
        notes.append((f"Free memory: {room} on {node['name']}{age}.", "faint"))
    warnings = (
        job["desync_warning"],
        job["memory_warning"],
        job["slow_warning"],
        job["timeout_warning"],
    )
    notes += [(text, "warning") for text in warnings if text]
    notes += [(f"Report: hangwatch incidents {name}", "") for name in job["incidents"][-2:]]
    return notes
