"""Puts the forecast of a memory warning into the past tense once the warning is closed."""

import re

from hangwatch_coordinator.model.documents import IncidentHeading
from hangwatch_coordinator.model.terms import Kind

_PAST_TENSE = (
    (r" grows? (?=[\d.]+ \w+ a (step|second);)", " grew "),
    (
        r" will be reached in (about [^,]*?)(, near step .*)?\.$",
        r" was \1 away at the last forecast.",
    ),
    (r" is in use, (.*) ago\.$", r" was in use, \1 before."),
)


def in_its_tense(incident: IncidentHeading, text: str) -> str:
    """Return a sentence of an incident, in the past tense if that is a closed memory warning."""
    is_past = incident["kind"] == Kind.MEMORY and incident["closed_at"]
    return in_hindsight(text) if is_past else text


def in_hindsight(text: str) -> str:
    """Put a sentence of a forecast into the past. Only its words are stored, and not its facts."""
    for present, past in _PAST_TENSE:
        text = re.sub(present, past, text)
    return text
