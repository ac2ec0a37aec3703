"""Holds the types of a request for a page, of its response, and of its refusal."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from hangwatch_coordinator.render.html_page import Served, render
from hangwatch_coordinator.web.overview import Overview


class Response(NamedTuple):
    """The answer to one request."""

    status: HTTPStatus
    body: bytes
    content_type: str = "text/html; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()

    @classmethod
    def text(cls, status: HTTPStatus, text: str) -> "Response":
        return cls(status, f"{text}\n".encode(errors="replace"), "text/plain; charset=utf-8")

    @classmethod
    def html(cls, text: str) -> "Response":
        return cls(HTTPStatus.OK, text.encode(errors="replace"))


class Refusal(Exception):
    """A request that has no page, with the reason in words for the reader."""

    def __init__(self, text: str, status: HTTPStatus = HTTPStatus.NOT_FOUND) -> None:
        super().__init__(text)
        self.status = status


class Request(NamedTuple):
    """One request that has passed the check of its token."""

    path: str
    query: Mapping[str, str]
    overview: Overview

    def served(self, *, refreshes: bool) -> Served:
        """Return the facts that a served page needs. Links are relative, to work behind a proxy."""
        root = "../" * (self.path.count("/") - 1) or "./"
        return Served(root, self.overview.engine.taken, refreshes)

    def page(self, template: str, *, refreshes: bool = True, **values: object) -> Response:
        """Fill in a template as the response. A page that `refreshes` keeps itself up to date."""
        served, now = self.served(refreshes=refreshes), self.overview.engine.now
        return Response.html(render(template, served=served, now=now, **values))
