"""Saves incidents and tells listeners of them, off the thread that detects."""

import gzip
import json
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from hangwatch_coordinator.evidence_file import Replay, encode
from hangwatch_coordinator.report.html import incident_html
from hangwatch_coordinator.report.lines import Document, plain
from hangwatch_coordinator.report.text import incident_lines
from hangwatch_coordinator.store import DOCUMENT, EVIDENCE, Store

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
    change: Change
    document: Document
    folder: Path | None
    """None if it could not be saved."""


Listener = Callable[[Event], None]


class Publisher:
    def __init__(self, store: Store, listeners: Sequence[Listener]) -> None:
        self.store = store
        self._listeners = listeners
        self._events: queue.Queue[tuple[Change, Document]] = queue.Queue()
        self._unsaved: dict[str, tuple[Document, Replay | None]] = {}
        self._lock = threading.Lock()  # Over `_unsaved`.
        self._saver = threading.Thread()
        self._complaint = ""
        threading.Thread(target=self._run, name="publisher", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._events.unfinished_tasks

    def unsaved(self) -> list[Document]:
        with self._lock:
            return [document for document, _ in self._unsaved.values()]

    def is_saved(self, incident_id: str) -> bool:
        return incident_id not in self._unsaved

    def publish(self, change: Change, document: Document, replay: Replay | None = None) -> None:
        """Neither argument may be changed afterwards."""
        with self._lock:
            _, earlier = self._unsaved.pop(document["id"], (None, None))
            self._unsaved[document["id"]] = document, replay or earlier
            if len(self._unsaved) > _MOST_UNSAVED and self._complaint:
                del self._unsaved[next(iter(self._unsaved))]
        self._events.put((change, document))

    def drain(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while (not self.is_idle or self._saver.is_alive()) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _run(self) -> None:
        while True:
            try:
                change, document = self._events.get(timeout=_RETRY_S)
            except queue.Empty:
                self._save_in_time(_SAVING_S)
                continue
            self._save_in_time(_SAVING_S if document["world_size"] <= _AWAITED_RANKS else 0)
            folder = self.store.folder(document["id"])
            is_there = self.is_saved(document["id"]) or not self._complaint
            for listener in self._listeners:
                try:
                    listener(Event(change, document, folder if is_there else None))
                except Exception:
                    log.exception("could not pass on incident %s", document["id"])
            self._events.task_done()

    def _save_in_time(self, wait_s: float) -> None:
        """On a thread of its own, because a write to a dead file system never returns."""
        if self._unsaved and not self._saver.is_alive():
            self._saver = threading.Thread(target=self._save_all, name="saver", daemon=True)
            self._saver.start()
            self._saver.join(wait_s)

    def _save_all(self) -> None:
        while self._unsaved:
            with self._lock:
                incident_id, pending = next(iter(self._unsaved.items()))
            try:
                self.store.save(incident_id, incident_files(*pending))
            except OSError as error:
                if error.strerror != self._complaint:
                    where = self.store.folder("")
                    log.warning(
                        "cannot save incidents in %s: %s. Still trying.", where, error.strerror
                    )
                self._complaint = error.strerror or "failed"
                return
            self._complaint = ""
            with self._lock:
                if self._unsaved.get(incident_id) is pending:
                    del self._unsaved[incident_id]


def incident_files(document: Document, replay: Replay | None) -> dict[str, bytes]:
    files = {
        DOCUMENT: json.dumps(document).encode(),
        "report.txt": plain(incident_lines(document)).encode(errors="replace"),
        "report.html": incident_html(document).encode(errors="replace"),
    }
    if replay is not None:
        files[EVIDENCE] = gzip.compress(encode(replay), compresslevel=3)
    return files
