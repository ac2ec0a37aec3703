"""Stored incidents, from a state folder or from a coordinator."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hangwatch import client, output
from hangwatch_coordinator.incidents.index import Index, Selection
from hangwatch_coordinator.incidents.store import Listing, Store, read_document
from hangwatch_coordinator.model.documents import HeaderDocument, IncidentDocument
from hangwatch_coordinator.rpc.answers import HeadersAnswer, IncidentsAnswer
from hangwatch_proto.channel import Endpoint
from hangwatch_proto.errors import HangwatchError

_MOST_CALLS = 100
"""For more incidents than this, a coordinator is asked for all at once."""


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


class CoordinatorArchive:
    """The incidents that a coordinator keeps."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def headers(self) -> Selection:
        answer: HeadersAnswer = client.ask(self._endpoint, "Incidents", rendered=True)
        return Selection(answer["headers"], answer["damaged"])

    def named(self, subject: str) -> Listing:
        answer: IncidentsAnswer = client.ask(self._endpoint, "Incidents", subject)
        return Listing(answer["incidents"], answer["damaged"])

    def documents(self, headers: list[HeaderDocument]) -> Iterator[IncidentDocument]:
        subjects = [header["id"] for header in headers] if len(headers) <= _MOST_CALLS else [""]
        by_id = {each["id"]: each for subject in subjects for each in self.named(subject).incidents}
        return (by_id[header["id"]] for header in headers if header["id"] in by_id)
