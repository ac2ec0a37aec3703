"""The release of hangwatch, which an agent or a command must share with its coordinator.

It is part of the name of each gRPC service, so no call can reach another release by mistake.
"""

import re

RELEASE = "0.2.0"
"""Raise it with any change of a .proto file."""

_FIRST_RELEASE = "0.1.0"
"""Its services had "v1" in their names."""
_METHOD = re.compile(r"/hangwatch\.(v1|\d[\w.+]{0,30})\.\w+/\w+")


def service_name(service: str) -> str:
    """Return the name under which this release serves a service of the .proto files."""
    return f"hangwatch.{RELEASE}.{service}"


def release_of_caller(method: str) -> str | None:
    """Return the release that calls a gRPC method by this path, or None if it is not ours."""
    found = _METHOD.fullmatch(method)
    return found and (_FIRST_RELEASE if found[1] == "v1" else found[1])
