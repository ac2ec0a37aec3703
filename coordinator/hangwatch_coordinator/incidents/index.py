"""Lists stored incidents by their headers, without reading documents that may be megabytes.

Each folder keeps its header in a small file, with the size and time of the document that it was
made from. That file is only a cache: where it is missing, torn or outdated, it is made again.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hangwatch_coordinator.explain.tense import in_its_tense
from hangwatch_coordinator.explain.wording import ranges, short_place
from hangwatch_coordinator.incidents.store import DOCUMENT, Store, read_document
from hangwatch_coordinator.model.documents import HeaderDocument, IncidentDocument
from hangwatch_coordinator.storage.folders import is_named
from hangwatch_coordinator.storage.validation import checked
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.names import did_you_mean, means_job

HEADER = "header.json"
_MOST_NODES = 256
_SUMMARY_CHARS = 600
_CHECKED = 16
"""A read looks for changes in the open incidents, in this many of the newest, and in as many of
the rest in turn.
"""
_SETTLE_NS = 2 * 10**9
"""Two changes that are closer together may leave a folder with the same time."""

_Version = tuple[int, int] | None
"""A document's size and time of change. None if it cannot be found."""


def place_of(incident: IncidentDocument) -> str:
    """Return the one line that an incident points at: its origin, or else a culprit's line."""
    place = incident["origin"] or next((c for c in incident["culprits"] if c["file"]), None)
    return short_place(place["file"], place["line"]) if place else ""


def header_of(incident: IncidentDocument) -> HeaderDocument:
    """Return what a list shows of an incident."""
    culprits, summary = incident["culprits"], incident["summary"][:_SUMMARY_CHARS]
    nodes = sorted({each["node"] for each in culprits if each["node"]})
    return {
        "id": incident["id"],
        "job": incident["job"],
        "job_name": incident["job_name"],
        "attempt": incident["attempt"],
        "world_size": incident["world_size"],
        "kind": incident["kind"],
        "cause": incident["cause"],
        "confidence": incident["confidence"],
        "fault_of": incident["fault_of"],
        "retry": incident["retry"],
        "suspect_nodes": incident["suspect_nodes"][:_MOST_NODES],
        "summary": in_its_tense(incident, summary),
        "opened_at": incident["opened_at"],
        "opened_s": datetime.fromisoformat(incident["opened_at"]).timestamp(),
        "closed_at": incident["closed_at"],
        "resolution": incident["resolution"],
        "culprit_ranks": ranges([each["rank"] for each in culprits], 2),
        "culprit_place": place_of(incident),
        "culprit_nodes": nodes[:_MOST_NODES],
        "node_count": len(incident["nodes"]),
        "launch": incident["launch"],
    }


class Filter(NamedTuple):
    """The conditions that a listed incident must meet. A field that is left out admits all."""

    subject: str = ""
    """The start or the end of the incident's id."""
    job: str = ""
    """The job's name, or the start of its id."""
    kind: str = ""
    node: str = ""
    """The node of a culprit, or one that the incident points to."""
    is_open: bool | None = None

    def admits(self, header: HeaderDocument) -> bool:
        return (
            is_named(header["id"], self.subject)
            and (header["job"].startswith(self.job) or means_job(self.job, header["job_name"]))
            and self.kind in ("", header["kind"])
            and (not self.node or self.node in header["culprit_nodes"] + header["suspect_nodes"])
            and self.is_open in (None, header["closed_at"] is None)
        )

    def suggestion(self, headers: Sequence[HeaderDocument]) -> str:
        """Return a question that offers a near name, if no incident has this job or this node."""
        if not any(map(Filter(job=self.job).admits, headers)):
            return did_you_mean(self.job, (each["job_name"] for each in headers))
        if not any(map(Filter(node=self.node).admits, headers)):
            nodes = (each["culprit_nodes"] + each["suspect_nodes"] for each in headers)
            return did_you_mean(self.node, chain.from_iterable(nodes))
        return ""


class Selection(NamedTuple):
    """Some of the incidents, and what is wrong with the folders that cannot be read."""

    headers: list[HeaderDocument]
    """The newest first."""
    damaged: list[str]

    def where(self, wanted: Filter) -> "Selection":
        return self._replace(headers=list(filter(wanted.admits, self.headers)))

    def older_than(self, incident_id: str) -> list[HeaderDocument]:
        """Return the headers after this incident's, or all of them for an empty id.

        Paging by id keeps a page the same while new incidents open.
        """
        if not incident_id:
            return self.headers
        for position, header in enumerate(self.headers):
            if header["id"] == incident_id:
                return self.headers[position + 1 :]
        return [header for header in self.headers if header["id"] < incident_id]


class Index:
    """The headers of a store's incidents. Keep one: it reads again only what may have changed.

    Each system call gives up the GIL, and a busy engine is slow to hand it back. So a read must
    not make one for each of thousands of closed incidents.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, tuple[_Version, HeaderDocument]] = {}
        self._listed: tuple[int | None, list[str]] = None, []
        """When the store's folder had last changed, if that had settled, and the ids in it."""
        self._turn = 0
        self._lock = threading.Lock()

    def read(self, unsaved: Sequence[IncidentDocument] = ()) -> Selection:
        """Return every incident's header, including unsaved ones. Any thread may call this."""
        with self._lock:
            damaged = self._refresh()
            by_id = {name: header for name, (_, header) in self._known.items()}
        by_id |= {document["id"]: header_of(document) for document in unsaved}
        headers = sorted(
            by_id.values(), key=lambda each: (each["opened_s"], each["id"]), reverse=True
        )
        return Selection(headers, damaged)

    def _refresh(self) -> list[str]:
        """Read the headers that may have changed, and return what is wrong with damaged folders."""
        earlier, self._known, damaged = self._known, {}, []
        try:
            names = self._ids()
        except HangwatchError as error:
            return [str(error)]
        self._turn = self._turn + _CHECKED if self._turn + _CHECKED < len(names) else 0
        due = {*names[-_CHECKED:], *names[self._turn : self._turn + _CHECKED]}
        root = str(self._store.folder(""))  # Strings, as pathlib would take most of the time.
        for name in names:
            kept, folder = earlier.get(name), f"{root}/{name}"
            is_settled = kept and kept[1]["closed_at"] and name not in due
            if kept and (is_settled or kept[0] == _version(folder)):
                self._known[name] = kept
                continue
            try:
                version = _version(folder)
                self._known[name] = version, _header(folder, version) | {"id": name}
            except HangwatchError as error:
                damaged.append(str(error))
        return damaged

    def _ids(self) -> list[str]:
        """Return the ids in the store, which is listed again only if it may have changed."""
        try:
            changed_ns = self._store.folder("").stat().st_mtime_ns
        except OSError:
            return self._store.ids()
        if changed_ns != self._listed[0]:
            has_settled = changed_ns < time.time_ns() - _SETTLE_NS
            self._listed = changed_ns if has_settled else None, self._store.ids()
        return self._listed[1]


def keep_header(folder: Path, incident: IncidentDocument) -> None:
    """Bring the header of an incident that was just saved up to date, so that no list has to."""
    _cache_header(str(folder), _version(str(folder)), header_of(incident))


def _version(folder: str) -> _Version:
    with contextlib.suppress(OSError):
        status = os.stat(f"{folder}/{DOCUMENT}")
        return status.st_size, status.st_mtime_ns
    return None


def _header(folder: str, version: _Version) -> HeaderDocument:
    """Return a folder's cached header if it is of this version, and else make a new one."""
    with (
        contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError),
        open(f"{folder}/{HEADER}", "rb") as file,
    ):
        kept = json.load(file)
        if tuple(kept["version"]) == version:
            return checked(kept["header"], HeaderDocument)
    header = header_of(read_document(Path(folder)))
    _cache_header(folder, version, header)
    return header


def _cache_header(folder: str, version: _Version, header: HeaderDocument) -> None:
    path = Path(folder, HEADER)
    with contextlib.suppress(OSError):  # The folder may be read-only, or the disk full.
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(json.dumps({"version": version, "header": header}))
