"""Shows incidents and dumps as text: the verdict, then the evidence, then what to do."""

from datetime import datetime

from hangwatch_coordinator.explain.attribution import answer_of, conclusions
from hangwatch_coordinator.explain.causes import cause_phrase
from hangwatch_coordinator.explain.wording import (
    clipped,
    duration,
    job_title,
    ranks_phrase,
    short_place,
)
from hangwatch_coordinator.model.documents import DumpDocument, IncidentDocument
from hangwatch_coordinator.model.terms import WARNINGS, Kind
from hangwatch_coordinator.render.calls import origin_lines, table_lines
from hangwatch_coordinator.render.lines import Line, join_blocks, paragraph, paragraphs, span
from hangwatch_coordinator.render.memory_text import memory_lines
from hangwatch_coordinator.render.tree_text import tree_lines

_VERDICT_CHARS = 1000
_ENDINGS = {
    "recovered": "the job recovered",
    "ended": "the job ended",
    "killed": "hangwatch ended the ranks, as --kill-on asks",
}


def incident_lines(
    document: IncidentDocument, *, full: bool = False, folder: str = ""
) -> list[Line]:
    """Return an incident's report. It fits a screen unless `full` asks for every stack."""
    kind, groups = document["kind"], document["groups"]
    title = job_title(
        document["job_name"], document["world_size"], len(document["nodes"]), document["attempt"]
    )
    paused = document["paused_s"]
    heading = [
        span(kind.upper(), "warning" if kind in WARNINGS else "alarm"),
        span(f"  {title}", "strong"),
        span(f"  no progress for {duration(paused)}" if paused is not None else ""),
    ]
    cause = f"Cause: {cause_phrase(document['cause'])}. Confidence: {document['confidence']}."
    is_wait = kind not in (Kind.DEATH, Kind.MEMORY)
    if kind == Kind.DESYNC and not full:  # The ranks have long left the line at fault.
        groups = []
    pointer = "look here" if is_wait else "last seen here"
    if not is_wait and not full:  # Where the others happened to be says nothing.
        groups = [group for group in groups if group["is_culprit"] and group["frames"]]
    about_memory = document["history"] and document["cause"] in ("growth", "oom_kill")
    blamed = {culprit["rank"] for culprit in document["culprits"]}
    closing = paragraphs("Seen:   ", document["observed"])
    for label, texts in conclusions(document).items():
        closing += paragraphs(f"{label}:".ljust(8), texts)
    if since := document["untrusted_since"]:
        moment = f"{datetime.fromisoformat(since):%Y-%m-%d %H:%M:%S} UTC"
        closing += paragraph(f"Results are not to be trusted from {moment} on.", label="Since:  ")
    if document["closed_at"]:
        closing += paragraph(f"{ending(document)}.", label="Closed: ")
    if folder:
        closing.append([span("Saved:  ", "strong"), span(folder)])
    blocks = [
        [heading, [span(cause)]],
        paragraph(document["summary"], style="strong"),
        origin_lines(document["origin"], groups),
        table_lines(document["collectives"]),
        tree_lines(groups, document["world_size"], full=full, pointer=pointer),
        memory_lines(document["history"][0], blamed, full=full) if about_memory else [],
        closing,
    ]
    return join_blocks(blocks)


def news_lines(document: IncidentDocument, *, folder: str = "") -> list[Line]:
    """Return what to print of a new incident: its report, or one line if it repeats an earlier."""
    if not document["repeat_of"]:
        return incident_lines(document, folder=folder)
    blamed = [culprit["rank"] for culprit in document["culprits"]]
    frame = document["origin"] or next(iter(document["culprits"]), None)
    place = short_place(frame["file"], frame["line"]) if frame else ""
    what = document["kind"] + (f" of {ranks_phrase(blamed, 2)}" if blamed else "")
    attempt = f"Restart {document['attempt']}" if document["attempt"] else "The next attempt"
    text = (
        f"{attempt} of {document['job_name']} failed in the same way: {what}"
        f"{place and f' at {place}'}. {answer_of(document)}"
    )
    return [[span("AGAIN  ", "alarm"), span(text)]]


def verdict_lines(document: IncidentDocument) -> list[Line]:
    """Return the least that someone needs who sees nothing else of a job that has failed."""
    texts = [
        f"{document['kind'].upper()} in {document['job_name']}. {answer_of(document)}",
        clipped(document["summary"], _VERDICT_CHARS),
        *(f"Next: {text}" for text in document["next"][:1]),
        f"Report: hangwatch incidents {document['id']}",
    ]
    return [[span(text)] for text in texts]


def ending(document: IncidentDocument) -> str:
    """Say when and how an incident was closed. An open one gives nothing."""
    closed_at, resolution = document["closed_at"], document["resolution"] or "closed"
    return f"{_local(closed_at)}, {_ENDINGS.get(resolution, resolution)}" if closed_at else ""


def dump_lines(job: DumpDocument, *, full: bool) -> list[Line]:
    title = job_title(job["name"], job["world_size"], 1, job["attempt"])
    heading = [span(f"{title}  {job['state']}", "strong"), span(f"  job {job['id']}", "faint")]
    notes = [line for note in job["notes"] for line in paragraph(note, style="warning")]
    return join_blocks([[heading], tree_lines(job["groups"], job["world_size"], full=full), notes])


def _local(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
