"""Writes runs on a thread of its own, so that a slow or full disk delays no detection."""

import logging
import threading

from hangwatch_coordinator.export.run import narrowed
from hangwatch_coordinator.model.runs import RunDocument, RunRecordDocument
from hangwatch_coordinator.runs.store import RunListing, RunStore, start_order

log = logging.getLogger(__name__)

_RETRY_S = 10.0
_MOST_UNSAVED = 1000


class RunSaver:
    """Saves the newest version of each run, and answers from memory until that is on disk."""

    def __init__(self, store: RunStore) -> None:
        self.store = store
        self._unsaved: dict[str, RunRecordDocument | None] = {}
        """By id. None stands for a run that is to be deleted."""
        self._has_failed = False
        """Whether the last write failed, and nobody has asked for another try since."""
        self._changed = threading.Condition()  # Over those two.
        self._problem = ""
        threading.Thread(target=self._keep_saving, name="run-saver", daemon=True).start()

    def put(self, run_id: str, record: RunRecordDocument | None) -> None:
        """Queue a record, which must not be changed afterwards. None deletes the run."""
        with self._changed:
            self._unsaved[run_id] = record
            if len(self._unsaved) > _MOST_UNSAVED:
                del self._unsaved[next(iter(self._unsaved))]
            self._changed.notify_all()

    def drain(self, timeout_s: float) -> None:
        """Wait until all is written, until another try has failed, or until the time is up."""
        with self._changed:
            self._has_failed = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._unsaved or self._has_failed, timeout_s)

    def listing(self) -> RunListing:
        with self._changed:
            unsaved = dict(self._unsaved)
        stored, damaged = self.store.listing()
        runs = [run for run in stored if run["id"] not in unsaved]
        runs += [narrowed(record, RunDocument) for record in unsaved.values() if record]
        return RunListing(sorted(runs, key=start_order), damaged)

    def record(self, run_id: str) -> RunRecordDocument:
        return self._unsaved.get(run_id) or self.store.record(run_id)

    def _keep_saving(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsaved)
                self._changed.wait_for(lambda: not self._has_failed, _RETRY_S)
                run_id, record = next(iter(self._unsaved.items()))
            is_written = self._write(run_id, record)
            with self._changed:
                self._has_failed = not is_written
                if self._unsaved.get(run_id, False) is record:
                    del self._unsaved[run_id]
                    if not is_written:
                        self._unsaved[run_id] = record  # To the back, so that it holds up no other.
                self._changed.notify_all()

    def _write(self, run_id: str, record: RunRecordDocument | None) -> bool:
        try:
            if record is None:
                self.store.delete(run_id)
            else:
                self.store.save_record(record)
        except OSError as error:
            if error.strerror != self._problem:
                log.warning("cannot save runs in %s: %s.", self.store.folder(""), error.strerror)
            self._problem = error.strerror or ""
            return False
        self._problem = ""
        return True
