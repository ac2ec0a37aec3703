"""What the agents of a failed job are told as its incident is revised."""

from types import SimpleNamespace

import pytest

from hangwatch_coordinator.incidents.store import read_document
from hangwatch_coordinator.tracking.verdicts import VerdictSender
from support.evidence import BARRIER, exited, job, rank
from support.paths import DATA

DEATH = read_document(min((DATA / "incidents").glob("format-1/*"))) | {
    "kind": "death",
    "resolution": None,
}


class Stream(list):
    is_open, send, __hash__ = True, list.append, object.__hash__


def live_node(only, **fields):
    (node,), has_ended = job(only, **fields).nodes, only.exit is not None
    return SimpleNamespace(key="a", stream=Stream(), has_ended=has_ended, ranks=[only], node=node)


@pytest.mark.parametrize(
    ("code", "fields", "verdicts"),
    [(0, {}, 0), (1, {}, 1), (0, {"interrupted": True}, 1), (0, {"killed": True}, 1)],
)
def test_a_node_that_ends_badly_gets_the_verdict_while_others_hang_on(code, fields, verdicts):
    nodes = [live_node(exited(code, 1), **fields), live_node(rank(BARRIER))]
    sender = VerdictSender(SimpleNamespace(nodes=nodes))
    sender.note_incident(DEATH | {"kind": "deadlock"})
    sender.send_if_failed()
    assert [len(each.stream) for each in nodes] == [verdicts, verdicts]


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
    node = live_node(exited(1, 1))
    sender = VerdictSender(SimpleNamespace(nodes=[node]))
    for retry in retries:
        sender.note_incident(DEATH | {"retry": retry})
        sender.send_if_failed()
    assert [command.verdict.is_hopeless for command in node.stream] == told
