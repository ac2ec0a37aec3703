"""One fault is one incident, from its opening to its close."""

import pytest

from hangwatch_coordinator.incidents.life_cycle import JobIncidents
from hangwatch_coordinator.incidents.state import Owner
from hangwatch_coordinator.model.evidence import Failure, LoopCounter, Node
from hangwatch_coordinator.model.network import NetworkView
from hangwatch_coordinator.render.html import incident_page
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.text import incident_lines
from support.cluster import verdict
from support.evidence import BACKWARD, BARRIER, GUARDED, NOW, PLAIN, SLEEP, exited, job, judge, rank


class Story:
    """Evidence is always built at NOW, so the past is moved back instead."""

    def __init__(self):
        self.events = []
        self._incidents = JobIncidents(
            lambda *event: self.events.append(event[:2]), Owner("host", 1)
        )

    def then(self, *ranks, after_s=10, **part):
        self.follow(job(*ranks, **part), after_s)

    def follow(self, evidence, after_s=10):
        for incident in self._incidents.open.values():
            incident.opened_at -= after_s
            incident.written_at -= after_s
            incident.seen_at -= after_s
            if incident.moved_at:
                incident.moved_at -= after_s
        self._incidents.follow(judge(evidence))

    @property
    def changes(self):
        assert len({document["id"] for _, document in self.events}) <= 1
        return [
            (change, document["kind"], document["resolution"]) for change, document in self.events
        ]


@pytest.fixture
def story():
    return Story()


def working():
    return rank(PLAIN, 0, main={"busy": True})


def test_new_evidence_revises_the_kind_and_movement_closes_it(story):
    story.then(rank(BACKWARD, 40), rank(SLEEP, 40))
    story.then(rank(BACKWARD, 50), rank(SLEEP, 50))
    story.then(rank(BACKWARD, 60), rank(GUARDED, 5))
    story.then(working(), working())
    story.then(working(), working())
    assert story.changes == [
        ("opened", "stall", None),
        ("revised", "deadlock", None),
        ("closed", "deadlock", "recovered"),
    ]


def test_it_stays_open_while_a_waiter_still_waits(story):
    story.then(rank(BACKWARD, 40), rank(SLEEP, 40))
    story.then(rank(BACKWARD, 50), working())
    assert story.changes == [("opened", "stall", None)]


def test_a_cut_node_stays_named_when_its_port_comes_back_and_the_job_does_not(story):
    for down_ports in [("mlx5_0:1",), ()]:
        evidence = job(rank(BACKWARD, 60), rank(BACKWARD, 60, node="gpu-02"))
        evidence.nodes.append(Node("gpu-02", (1,), NOW, network=NetworkView(down_ports=down_ports)))
        story.follow(evidence)
    assert [document["suspect_nodes"] for _, document in story.events] == [["gpu-02"]]


def test_losing_sight_of_a_deadlock_changes_nothing(story):
    story.then(rank(BACKWARD), rank(GUARDED))
    lost = rank(GUARDED, 100, silent=True)
    lost.observed_at -= 50
    story.then(rank(BACKWARD, 100), lost, after_s=90)
    story.then(rank(BACKWARD, 0), rank(GUARDED, 0))  # As a new agent first reports them.
    assert story.changes == [("opened", "deadlock", None)]


def test_a_hang_that_its_timeout_aborts_stays_the_cause(story):
    story.then(rank(BACKWARD), rank(GUARDED))
    story.then(exited(-6, 2), exited(-15, 1), after_s=600)
    assert story.changes[-1] == ("closed", "deadlock", "ended")
    assert "The job was then aborted. Rank 0" in story.events[-1][1]["observed"][-1]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("RuntimeError: Timed out waiting 20000ms for recv", ("stall", "sleep", [1])),
        ("RuntimeError: CUDA error: an illegal memory access", ("death", "exit", [0])),
    ],
)
def test_a_timeout_shorter_than_ours_does_not_blame_the_waiter(story, error, expected):
    story.then(rank(BACKWARD, 19), rank(SLEEP, 19))
    story.then(exited(1, 2, failure=Failure(error, NOW - 2)), exited(-15, 1))
    assert story.changes[-1][0] == "closed"
    assert verdict(story.events[-1][1]) == expected


def test_ranks_that_unwind_from_their_timeout_have_not_recovered(story):
    story.then(rank(BACKWARD), rank(GUARDED))
    story.then(working(), working())
    story.then(exited(1, 2), exited(1, 1), after_s=2)
    assert story.changes[-1] == ("closed", "deadlock", "ended")


def test_a_waiter_that_unwinds_from_its_timeout_is_not_blamed(story):
    story.then(rank(BACKWARD, 19), rank(SLEEP, 19, collective_at=NOW - 19))
    story.then(working(), rank(SLEEP, 20, collective_at=NOW - 19), after_s=1)
    story.then(exited(1, 2), exited(-15, 1), after_s=1)
    assert verdict(story.events[-1][1]) == ("stall", "sleep", [1])


def test_a_clean_end_soon_after_a_hang_is_a_recovery(story):
    story.then(rank(BACKWARD, 40), rank(SLEEP, 40))
    story.then(working(), working())
    story.then(exited(0, 2), exited(0, 1), after_s=2)
    assert story.changes[-1] == ("closed", "stall", "recovered")


def test_a_suspension_neither_closes_a_hang_nor_changes_it(story):
    story.then(rank(BACKWARD), rank(GUARDED))
    for _ in range(3):
        story.then(
            *(rank(where, 50, main={"state": "T"}) for where in (BACKWARD, BARRIER, GUARDED))
        )
    assert story.changes == [("opened", "deadlock", None)]


def long_evaluation(waited_s):
    batch = LoopCounter("evaluate", "batch_idx", 812, NOW - 2, True, True)
    evaluating = rank(PLAIN, 0, main={"busy": True}, process={"counters": (batch,)})
    return evaluating, rank(BARRIER, waited_s), rank(BARRIER, waited_s)


def test_a_near_timeout_is_one_warning_that_closes_when_the_job_goes_on():
    story = Story()
    story.then(*long_evaluation(1500))
    assert not story.events
    story.then(*long_evaluation(1700))
    story.then(*long_evaluation(1710))
    story.then(*(rank(PLAIN, 0) for _ in range(3)), after_s=1)
    ((change, warning),) = story.events
    assert (change, verdict(warning), warning["limit_in_s"]) == (
        "opened",
        ("timeout", "busy", [0]),
        100,
    )
    assert "ranks 1-2" in plain(incident_lines(warning)).partition("look here")[2]
    assert 'badge warning">timeout' in incident_page(warning)
    story.then(*long_evaluation(4))  # Its next wait is another matter.
    assert [(c, d["resolution"]) for c, d in story.events[1:]] == [("closed", "recovered")]


def test_a_deadlock_that_was_reported_before_its_gpus_were_read_gains_their_readings(story):
    def hung(**fields):
        return [rank(where, 60, **fields) for where in (BARRIER, BARRIER, GUARDED)]

    story.then(*hung())
    story.then(*hung(on="spinning"))
    story.then(*hung(on="spinning"))
    assert [(change, bool(told["groups"][0]["gpu"])) for change, told in story.events] == [
        ("opened", False),
        ("refreshed", True),
    ]
