"""A record on its way from a heartbeat to an incident, and into its evidence file and back."""

import json

import pytest

from hangwatch_coordinator.incidents.store import read_evidence
from hangwatch_coordinator.offline.replay import replay_folder
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb
from support.heartbeats import FAULT, DrivenCoordinator
from support.probed_agent import START, ProbedAgent


def incident_of(agent, tmp_path):
    coordinator = DrivenCoordinator(tmp_path, START)
    for now in (START, START + 1):
        coordinator.hear(agent, now)
    coordinator.engine.tick(START + 1)
    (incident,) = coordinator.incidents()
    return incident, coordinator.store.folder(incident["id"])


def test_a_record_is_sent_once_and_gives_the_origin_in_every_output_and_in_a_replay(tmp_path):
    incident, folder = incident_of(ProbedAgent(), tmp_path)
    origin = incident["origin"]
    assert (origin["ranks"], origin["file"], origin["line"]) == ([1], *FAULT)
    assert [call["operation"] for call in incident["collectives"]["rows"][-1]["calls"]] == [
        "barrier",
        "all_reduce",
    ]
    assert "Origin  training_step  model.py:47" in (folder / "report.txt").read_text()
    assert 'id="origin"' in (folder / "report.html").read_text()
    assert json.dumps(replay_folder(folder)["origin"]) == json.dumps(origin)


def test_ranks_that_did_the_same_share_one_history_also_on_disk(tmp_path):
    _, folder = incident_of(ProbedAgent(), tmp_path)
    first, second, third = (rank.record.history for rank in read_evidence(folder).job.ranks)
    assert first is third and first is not second


@pytest.mark.parametrize(
    ("damage", "note"),
    [
        (lambda record: record.calls.append(7), "refer to things"),
        (lambda record: setattr(record, "same_calls_as", 99), "refer to things"),
        (lambda record: record.unfinished.append(99), "refer to things"),
        (lambda record: setattr(record.kinds[0], "group", 5), "refer to things"),
        (lambda record: record.calls.extend([0] * limits.CALLS_PER_RECORD), "more than 4096 calls"),
        (lambda record: record.groups[0].members.append(1), "make no sense"),
        (lambda record: record.groups.append(pb.Group(members=[0, 1 << 31, 1])), "make no sense"),
        (lambda record: record.groups.append(pb.Group(members=[2, 2, 9])), "that the job lacks"),
    ],
)
def test_a_damaged_record_is_dropped_with_a_note_and_stacks_decide(tmp_path, damage, note):
    incident, _ = incident_of(ProbedAgent(damage), tmp_path)
    assert (incident["kind"], incident["culprits"][0]["rank"], incident["origin"]) == (
        "deadlock",
        1,
        None,
    )
    assert note in incident["observed"][-1]
