"""Saves incidents and tells listeners of them, off the thread that detects."""

import contextlib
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
        self._events: queue.Queue[tuple[Change, Document, int, float]] = queue.Queue()
        self._unsaved: dict[str, tuple[Document, Replay | None]] = {}
        self._asked = self._tried = 0
        """Requests to save are numbered: the last that was made, and the last that was met."""
        self._lock = threading.Condition()  # Over those three.
        self._complaint = ""
        # Apart, because either can block for ever: on an unread stderr, or a dead file system.
        threading.Thread(target=self._tell, name="publisher", daemon=True).start()
        threading.Thread(target=self._keep_saving, name="saver", daemon=True).start()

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
            wait_s = _SAVING_S if document["world_size"] <= _AWAITED_RANKS else 0
            self._events.put((change, document, self._ask_to_save(), time.monotonic() + wait_s))

    def drain(self, timeout_s: float) -> None:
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

    def _tell(self) -> None:
        while True:
            change, document, request, deadline = self._events.get()
            self._await_saving(request, deadline)
            folder = self.store.folder(document["id"])
            is_there = self.is_saved(document["id"]) or not self._complaint
            for listener in self._listeners:
                try:
                    listener(Event(change, document, folder if is_there else None))
                except Exception:
                    log.exception("could not pass on incident %s", document["id"])
            self._events.task_done()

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
            except Exception:  # Left in the queue, it would keep every later one from the disk.
                log.exception("incident %s is saved without its reports", incident_id)
                with contextlib.suppress(Exception):
                    self.store.save(incident_id, {DOCUMENT: json.dumps(pending[0]).encode()})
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
