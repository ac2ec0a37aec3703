"""Saves incidents and tells listeners of them, off the thread that detects."""

import gzip
import io
import json
import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from hangwatch_coordinator.incidents.evidence_file import SavedEvidence, encode
from hangwatch_coordinator.incidents.index import keep_header
from hangwatch_coordinator.incidents.store import DOCUMENT, EVIDENCE, Store
from hangwatch_coordinator.model.documents import IncidentDocument
from hangwatch_coordinator.render.html import incident_html
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.text import incident_lines

log = logging.getLogger(__name__)

_SAVING_S = 3.0
"""How long a report waits for the disk before it goes out without it."""
_AWAITED_RANKS = 1024
"""The evidence of a larger job takes seconds to write, so its report does not wait for that."""
_RETRY_S = 10.0
_MOST_UNSAVED = 100

Change = Literal["opened", "revised", "refreshed", "closed"]
"""`revised` has another verdict; `refreshed` has only newer figures."""


class Event(NamedTuple):
    """A change to an incident, as listeners get it."""

    change: Change
    document: IncidentDocument
    folder: Path | None
    """None if it could not be saved."""


Listener = Callable[[Event], None]


class Publisher:
    """Takes incidents from the engine, and never makes it wait for a disk or a listener."""

    def __init__(self, store: Store, listeners: Sequence[Listener]) -> None:
        self.store = store
        self._listeners = listeners
        self._events: queue.Queue[Callable[[], None]] = queue.Queue()
        self._undelivered: Counter[str] = Counter()
        """How many changes of each incident the listeners are still to get."""
        self._unsaved: dict[str, tuple[IncidentDocument, SavedEvidence | None]] = {}
        self._never_saved: set[str] = set()
        """Those with no version on disk."""
        self._asked = self._tried = 0
        """Requests to save are numbered: the last that was made, and the last that was met."""
        self._lock = threading.Condition()  # Over those five.
        self._save_problem = ""
        # Apart, because either can block for ever: on an unread stderr, or a dead file system.
        threading.Thread(target=self._keep_notifying, name="publisher", daemon=True).start()
        threading.Thread(target=self._keep_saving, name="saver", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._events.unfinished_tasks

    def unsaved(self) -> list[IncidentDocument]:
        """Return the incidents whose latest version is not on disk yet."""
        with self._lock:
            return [document for document, _ in self._unsaved.values()]

    def is_reported(self, incident_id: str) -> bool:
        """Return whether an incident is on disk or the listeners have it.

        Either is enough, because a full disk may be why the job hangs.
        """
        return incident_id not in self._unsaved or not self._undelivered[incident_id]

    def save_error(self, incident_id: str) -> str | None:
        """Return why no version of an incident is on disk, or None if one is."""
        if incident_id not in self._never_saved:
            return None
        where, problem = self.store.folder(""), self._save_problem
        return f"cannot write to {where}: {problem}" if problem else f"still writing to {where}"

    def warn(self, text: str) -> None:
        """Log a warning on the listeners' thread, since logging blocks if nobody reads stderr."""
        self._events.put(partial(log.warning, "%s", text))

    def publish(
        self, change: Change, document: IncidentDocument, evidence: SavedEvidence | None = None
    ) -> None:
        """Queue a change for the disk and the listeners. No argument may be changed afterwards."""
        with self._lock:
            _, earlier = self._unsaved.pop(document["id"], (None, None))
            self._unsaved[document["id"]] = document, evidence or earlier
            if change == "opened":
                self._never_saved.add(document["id"])
            if len(self._unsaved) > _MOST_UNSAVED and self._save_problem:
                del self._unsaved[next(iter(self._unsaved))]
            wait_s = _SAVING_S if document["world_size"] <= _AWAITED_RANKS else 0
            self._undelivered[document["id"]] += 1
            request, deadline = self._ask_to_save(), time.monotonic() + wait_s
            self._events.put(partial(self._notify, change, document, request, deadline))

    def drain(self, timeout_s: float) -> None:
        """Wait until every change is saved and passed on, or until the time is up."""
        deadline = time.monotonic() + timeout_s
        self._await_saving(self._ask_to_save(), deadline)  # There may be room again by now.
        while not self.is_idle and time.monotonic() < deadline:
            time.sleep(0.02)

    def _ask_to_save(self) -> int:
        with self._lock:
            self._asked += 1
            self._lock.notify_all()
            return self._asked

    def _await_saving(self, request: int, deadline: float) -> None:
        with self._lock:
            self._lock.wait_for(lambda: self._tried >= request, deadline - time.monotonic())

    def _keep_notifying(self) -> None:
        while True:
            self._events.get()()
            self._events.task_done()

    def _notify(
        self, change: Change, document: IncidentDocument, request: int, deadline: float
    ) -> None:
        self._await_saving(request, deadline)
        incident_id = document["id"]
        is_awaited = document["world_size"] <= _AWAITED_RANKS
        is_there = incident_id not in self._never_saved or not (is_awaited or self._save_problem)
        event = Event(change, document, self.store.folder(incident_id) if is_there else None)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                log.exception("could not pass on incident %s", incident_id)
        with self._lock:
            self._undelivered -= Counter([incident_id])

    def _keep_saving(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._tried < self._asked, _RETRY_S)
                request = self._asked
            self._save_all()
            with self._lock:
                self._tried = request
                self._lock.notify_all()

    def _save_all(self) -> None:
        while self._unsaved:
            with self._lock:
                incident_id, pending = next(iter(self._unsaved.items()))
            document, evidence = pending
            try:
                self.store.save(incident_id, _files_or_document(document, evidence))
            except OSError as error:
                if error.strerror != self._save_problem:
                    where = self.store.folder("")
                    log.warning(
                        "cannot save incidents in %s: %s. Still trying.", where, error.strerror
                    )
                self._save_problem = error.strerror or "failed"
                return
            self._save_problem = ""
            keep_header(self.store.folder(incident_id), document)
            with self._lock:
                self._never_saved.discard(incident_id)
                if self._unsaved.get(incident_id) is pending:
                    del self._unsaved[incident_id]


def _files_or_document(
    document: IncidentDocument, evidence: SavedEvidence | None
) -> dict[str, bytes]:
    """Return an incident's files or, if its reports cannot be made, its document alone."""
    try:
        return incident_files(document, evidence)
    except Exception:  # Left in the queue, it would keep every later one from the disk.
        log.exception("incident %s is saved without its reports", document["id"])
        return {DOCUMENT: json.dumps(document, default=repr).encode()}


def incident_files(document: IncidentDocument, evidence: SavedEvidence | None) -> dict[str, bytes]:
    """Return the contents of an incident's folder, by the name of each file."""
    files = {
        DOCUMENT: json.dumps(document).encode(),
        "report.txt": plain(incident_lines(document)).encode(errors="replace"),
        "report.html": incident_html(document).encode(errors="replace"),
    }
    if evidence is not None:
        packed = io.BytesIO()
        with gzip.open(packed, "wb", compresslevel=3) as file:
            file.writelines(encode(evidence))
        files[EVIDENCE] = packed.getvalue()
    return files
