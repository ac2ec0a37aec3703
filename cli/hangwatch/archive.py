"""Defines where `hangwatch incidents` reads from, and reads from a state folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hangwatch import output
from hangwatch_coordinator.incidents.index import Index, Selection
from hangwatch_coordinator.incidents.store import Listing, Store, read_document
from hangwatch_coordinator.model.documents import HeaderDocument, IncidentDocument
from hangwatch_proto.errors import HangwatchError


class Archive(Protocol):
    """A source of stored incidents."""

    def headers(self) -> Selection:
        """Return the header of every incident, which is cheap however large they are."""

    def named(self, subject: str) -> Listing:
        """Return the incidents whose id starts or ends with `subject`."""

    def documents(self, headers: list[HeaderDocument]) -> Iterator[IncidentDocument]:
        """Yield the incidents of these headers in order, without those deleted since."""


class FolderArchive:
    """The incidents in a state folder."""

    def __init__(self, state_dir: Path) -> None:
        self._store = Store(state_dir)

    def headers(self) -> Selection:
        self._store.ids()  # A folder that cannot be read is an error, and not an empty list.
        return Index(self._store).read()

    def named(self, subject: str) -> Listing:
        return self._store.listing(subject)

    def documents(self, headers: list[HeaderDocument]) -> Iterator[IncidentDocument]:
        for header in headers:
            try:
                yield read_document(self._store.folder(header["id"]))
            except HangwatchError as error:
                output.warn(str(error))
