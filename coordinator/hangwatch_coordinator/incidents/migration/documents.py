"""Brings the incident documents that earlier releases stored into today's form."""

from typing import Any


def migrate_document(document: dict[str, Any]) -> None:
    """Add to a stored incident document the fields that earlier releases did not write."""
    for name in ("lost_percent", "origin", "collectives", "untrusted_from_step", "untrusted_since"):
        document.setdefault(name, None)
    for name in ("launch", "repeat_of"):
        document.setdefault(name, None)
    for name in ("fault_of", "retry"):
        document.setdefault(name, "unknown")
    for name in ("waits", "suspect_nodes"):
        document.setdefault(name, [])
    for group in _objects(document.get("groups")):
        group.setdefault("step_age_s", None)
        for thread in (*_objects(group.get("waits_for")), *_objects(group.get("others"))):
            thread.setdefault("stack_age_s", None)
    for history in _objects(document.get("history")):
        if isinstance(seconds := history.get("seconds"), list):
            history.setdefault("steps", [None] * len(seconds))


def _objects(value: object) -> list[dict[str, Any]]:
    """Return the objects in a list. Anything else is damage, which the check afterwards names."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
