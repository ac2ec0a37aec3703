"""What the agents of a failed job are told as its incident is revised."""

from types import SimpleNamespace

import pytest

from hangwatch_coordinator.incidents.store import read_document
from hangwatch_coordinator.tracking.verdicts import VerdictSender
from support.evidence import exited
from support.paths import DATA

DEATH = read_document(min((DATA / "incidents").glob("format-1/*"))) | {
    "kind": "death",
    "resolution": None,
}


class Stream(list):
    is_open, send, __hash__ = True, list.append, object.__hash__


@pytest.mark.parametrize(
    ("retries", "told"),
    [
        (["unknown", "no"], [False, True]),
        (["no", "unknown"], [True, True]),
        (["no", "elsewhere"], [True, False]),
        (["no", "yes"], [True, False]),
    ],
)
def test_a_no_is_taken_back_once_evidence_shows_that_a_retry_helps(retries, told):
    node = SimpleNamespace(key="part", stream=Stream(), has_ended=True, ranks=[exited(1, 1)])
    sender = VerdictSender(SimpleNamespace(nodes=[node]))
    for retry in retries:
        sender.note_incident(DEATH | {"retry": retry})
        sender.send_if_failed()
    assert [command.verdict.is_hopeless for command in node.stream] == told
