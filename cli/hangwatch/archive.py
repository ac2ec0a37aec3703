"""Stored incidents, from a state folder or from a coordinator."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hangwatch import output
from hangwatch_coordinator.incidents.index import Index, Selection
from hangwatch_coordinator.incidents.store import Listing, Store, read_document
from hangwatch_coordinator.model.documents import HeaderDocument, IncidentDocument
from hangwatch_proto.errors import HangwatchError


class Archive(Protocol):
    """Where incidents are read from."""

    def headers(self) -> Selection:
        """Of all incidents. This is cheap, while their documents may be megabytes each."""

    def named(self, subject: str) -> Listing:
        """The incidents whose id starts or ends with it."""

    def documents(self, headers: list[HeaderDocument]) -> Iterator[IncidentDocument]:
        """In their order, without those that have since been deleted."""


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
