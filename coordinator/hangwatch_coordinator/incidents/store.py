"""Keeps incidents on disk, each in a private folder that appears whole or not at all."""

import contextlib
import gzip
import json
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hangwatch_coordinator.incidents.migration.documents import migrate_document
from hangwatch_coordinator.incidents.validation import WrongField, checked
from hangwatch_coordinator.model.documents import FORMAT, IncidentDocument
from hangwatch_proto import limits
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.state import make_private_dir, write_private

if TYPE_CHECKING:
    from hangwatch_coordinator.incidents.evidence_file import SavedEvidence

DOCUMENT, EVIDENCE = "incident.json", "evidence.json.gz"
KEPT_INCIDENTS = 1000
KEPT_BYTES = 2 << 30

_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4,}")
_ABANDONED_S = 3600


class Listing(NamedTuple):
    """The incidents that could be read, and what is wrong with the rest."""

    incidents: list[IncidentDocument]
    """The oldest first."""
    damaged: list[str]
    """What is wrong with each folder that cannot be read."""


def new_incident_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


class Store:
    """The `incidents` folder of a state folder."""

    def __init__(self, state_dir: Path, kept: int = KEPT_INCIDENTS) -> None:
        self._root, self._kept = state_dir / "incidents", kept
        self._sizes: dict[str, int] = {}

    def folder(self, incident_id: str) -> Path:
        return self._root / incident_id

    def ids(self) -> list[str]:
        try:
            return sorted(path.name for path in self._root.iterdir() if _ID.fullmatch(path.name))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise HangwatchError(f"cannot read {self._root}: {error.strerror}") from None

    def listing(self, subject: str = "") -> Listing:
        """Read the incidents whose id starts or ends with `subject`."""
        found = Listing([], [])
        for name in self.ids():
            if is_named(name, subject):
                try:
                    found.incidents.append(read_document(self.folder(name)))
                except HangwatchError as error:
                    found.damaged.append(str(error))
        found.incidents.sort(key=lambda document: document["opened_at"])
        return found

    def save(self, incident_id: str, files: Mapping[str, bytes]) -> None:
        """Write files into an incident's folder. An OSError leaves every file whole."""
        folder = self.folder(incident_id)
        self._sizes.pop(incident_id, None)
        if folder.is_dir():
            _write(folder, files)
            return
        draft = make_private_dir(make_private_dir(self._root) / f".draft-{secrets.token_hex(4)}")
        try:
            _write(draft, files)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._prune(incident_id)

    def _prune(self, newest: str) -> None:
        """Delete abandoned drafts, and the oldest incidents beyond the limits. `newest` stays."""
        with contextlib.suppress(OSError, HangwatchError):
            for draft in self._root.glob(".draft-*"):
                if draft.stat().st_mtime < time.time() - _ABANDONED_S:
                    shutil.rmtree(draft, ignore_errors=True)
            # An id is only a local time, so the newest need not sort last.
            names = sorted(self.ids(), key=lambda name: name == newest)
            self._sizes = {name: self._sizes.get(name) or self._size(name) for name in names}
            total = 0
            for count, (name, size) in enumerate(reversed(self._sizes.items())):
                total += size
                if count and (count >= self._kept or total > KEPT_BYTES):
                    shutil.rmtree(self.folder(name), ignore_errors=True)

    def _size(self, incident_id: str) -> int:
        return sum(path.lstat().st_size for path in self.folder(incident_id).glob("*"))


def is_named(incident_id: str, subject: str) -> bool:
    """Return whether what a user typed, the start or the end of an id, names this incident."""
    return incident_id.startswith(subject) or incident_id.endswith(subject)


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the document last, so that whoever sees a new version finds its other files too."""
    for name in sorted(files, key=lambda name: name == DOCUMENT):
        write_private(folder / name, files[name])


def read_document(folder: Path) -> IncidentDocument:
    """Load the incident in a folder, in today's form. Raises HangwatchError if it is damaged."""
    path = folder / DOCUMENT
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise HangwatchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise HangwatchError(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise HangwatchError(f"{path} is not an incident")
    if document["format"] != FORMAT:
        raise HangwatchError(f"{path} has format {document['format']}", "Upgrade hangwatch.")
    migrate_document(document)
    try:
        incident = checked(document, IncidentDocument)
    except WrongField as error:
        raise HangwatchError(f"{path} is damaged: {error}") from None
    for name in ("opened_at", "closed_at"):
        try:
            if document[name] is not None:
                datetime.fromisoformat(document[name]).astimezone()
        except (ValueError, OverflowError):
            raise HangwatchError(f"{path} is damaged: `{name}` is no time") from None
    return incident


def read_evidence(folder: Path) -> "SavedEvidence":
    # Not at the top: it brings in the whole model, which `hangwatch incidents` does not need.
    from hangwatch_coordinator.incidents.evidence_file import decode

    path = folder / EVIDENCE
    try:
        with gzip.open(path) as file:
            data = file.read(limits.ANSWER_BYTES + 1)
        if len(data) > limits.ANSWER_BYTES:
            raise ValueError(f"it unpacks to more than {limits.ANSWER_BYTES >> 20} MiB")
        return decode(data)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise HangwatchError(f"cannot replay {path}: {reason}") from None
