"""Serves `/incidents`, and each incident's report."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlencode

import jinja2

from hangwatch_coordinator.incidents.index import Filter, Index, Selection
from hangwatch_coordinator.incidents.store import DOCUMENT, Store, read_document
from hangwatch_coordinator.model.documents import HeaderDocument, IncidentDocument
from hangwatch_coordinator.model.terms import Kind
from hangwatch_coordinator.render.html import LiveState, incident_page
from hangwatch_coordinator.web.request import Refusal, Request, Response
from hangwatch_proto.errors import HangwatchError

_PAGE = 50
_STATES = {"": None, "open": True, "closed": False}
_MOST_SUSPECTS = 8
_SINGLED_OUT = 2
"""An incident with culprits on more nodes than this says nothing about a machine."""


class Page(NamedTuple):
    """One page of a list of incidents."""

    headers: list[HeaderDocument]
    damaged: list[str]
    total: int
    first: int
    """The position of its first incident, from 1."""
    newest_query: str
    older_query: str
    """Empty on the last page."""

    @classmethod
    def of(cls, selection: Selection, request: Request) -> "Page":
        left = selection.older_than(request.query.get("before", ""))
        kept = {name: value for name, value in request.query.items() if name != "before"}
        older = urlencode(kept | {"before": left[_PAGE - 1]["id"]}) if len(left) > _PAGE else ""
        total = len(selection.headers)
        first = total - len(left) + 1
        return cls(left[:_PAGE], selection.damaged, total, first, urlencode(kept), older)


class Suspect(NamedTuple):
    """A node that has had the culprit of several incidents."""

    node: str
    incidents: int
    jobs: int
    causes: list[tuple[str, int]]
    latest: HeaderDocument


def list_page(request: Request, index: Index) -> Response:
    asked = {name: request.query.get(name, "") for name in ("job", "kind", "node", "state")}
    kinds: list[str] = list(Kind)
    for name, choices in (("kind", kinds), ("state", ["open", "closed"])):
        if asked[name] not in ("", *choices):
            problem = f"`{name}` must be one of {', '.join(choices)}, and not {asked[name]!r}."
            raise Refusal(problem, HTTPStatus.BAD_REQUEST)
    wanted = Filter("", asked["job"], asked["kind"], asked["node"], _STATES[asked["state"]])
    selection = index.read(request.overview.engine.unsaved).where(wanted)
    return request.page(
        "incidents.html",
        page=Page.of(selection, request),
        asked=asked,
        kinds=kinds,
        suspects=_suspects(selection.headers),
        open_count=sum(header["closed_at"] is None for header in selection.headers),
    )


def _suspects(headers: Sequence[HeaderDocument]) -> list[Suspect]:
    """Return the nodes that were blamed more than once.

    Those that troubled the most jobs come first, since one job's bug blames its node many times.
    """
    by_node: dict[str, list[HeaderDocument]] = defaultdict(list)
    for header in headers:
        for node in header["culprit_nodes"] if len(header["culprit_nodes"]) <= _SINGLED_OUT else ():
            by_node[node].append(header)
    suspects = [
        Suspect(
            node,
            len(found),
            len({header["job"] for header in found}),
            Counter(header["cause"] for header in found).most_common(3),
            found[0],
        )
        for node, found in by_node.items()
        if len(found) > 1
    ]
    return sorted(suspects, key=lambda each: (-each.jobs, -each.incidents))[:_MOST_SUSPECTS]


def report(request: Request, store: Store, name: str) -> Response:
    """Serve an incident as a page, as JSON (`ID.json`) or as a file to keep (`ID.html`)."""
    incident_id, _, form = name.partition(".")
    document = _find(request, store, incident_id) if form in ("", "json", "html") else None
    if document is None:
        raise Refusal("There is no such incident, or it was deleted.")
    if form == "json":
        return Response(HTTPStatus.OK, json.dumps(document).encode(), "application/json")
    served = None if form else request.served(refreshes=document["closed_at"] is None)
    live = None if form else _live_state(request, document)
    try:
        response = Response.html(incident_page(document, served, live))
    except (LookupError, ValueError, ArithmeticError, jinja2.UndefinedError) as error:
        path = store.folder(incident_id) / DOCUMENT
        raise HangwatchError(f"{path} is damaged: its fields do not agree ({error!r})") from None
    download = ("Content-Disposition", f'attachment; filename="hangwatch-{incident_id}.html"')
    return response._replace(headers=(download,)) if form else response


def _find(request: Request, store: Store, incident_id: str) -> IncidentDocument | None:
    """Return an incident, or None. A requested id becomes a path only if the store lists it."""
    for document in request.overview.engine.unsaved:
        if document["id"] == incident_id:
            return document
    return read_document(store.folder(incident_id)) if incident_id in store.ids() else None


def _live_state(request: Request, document: IncidentDocument) -> LiveState | None:
    job = request.overview.find(document["job"])
    if job and any(each["id"] == document["id"] for each in job.open_incidents):
        return LiveState(job.paused_s)
    return None
