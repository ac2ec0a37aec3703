"""How a job has ended, and the state that is shown for that."""

import pytest

from hangwatch_coordinator.model.evidence import HistoryPoint
from support.evidence import BACKWARD, NOW, exited, installed, job, judge, rank, stack

ACTOR = stack(installed("ray/_private/worker.py", "main_loop"))
STOPPING = stack(installed("deepspeed/launcher/launch.py", "sigkill_handler"))


def asked(ago_s, *, steps_for_s=0):
    """Fields for a node that was asked to stop, and whose ranks made calls until their end."""
    at = NOW - ago_s
    history = [HistoryPoint(at + t, 0, True, min(t, steps_for_s), ()) for t in range(ago_s - 3)]
    return {"interrupted": True, "interrupted_at": at, "history": history}


ENDINGS = {
    "exits with 0": (0, BACKWARD, {}, "finished", "finished"),
    "exits with an unknown status": (None, BACKWARD, {}, "finished", "hung"),
    "exits with 3": (3, BACKWARD, {}, "failed", "hung"),
    "dies of SIGTERM": (-15, BACKWARD, asked(4), "cancelled", "hung"),
    "saves and exits with 0": (0, BACKWARD, asked(20), "cancelled", "hung"),
    "ends its step and saves for long": (
        0,
        BACKWARD,
        asked(400, steps_for_s=60),
        "cancelled",
        "hung",
    ),
    "obeys its launcher with 0": (0, BACKWARD, {"launcher_stack": STOPPING}, "cancelled", "hung"),
    "ignores SIGTERM": (0, BACKWARD, asked(300, steps_for_s=290), "finished", "finished"),
    "ends before SIGTERM": (0, BACKWARD, asked(1), "finished", "finished"),
    "is dismissed by Ray": (-9, ACTOR, {}, "finished", "hung"),
    "is dismissed on request": (-9, ACTOR, asked(4), "cancelled", "hung"),
    "is ended by --kill-on": (-9, BACKWARD, {"killed": True}, "hung", "hung"),
}


@pytest.mark.parametrize("has_open_hang", [False, True])
@pytest.mark.parametrize("name", ENDINGS)
def test_the_outcome_and_the_state_of_a_job_that_is_over(name, has_open_hang):
    code, where, node, usually, after_hang = ENDINGS[name]
    evidence = job(exited(code, 3, where), exited(code, 3, where), **node)
    evidence.has_open_hang = has_open_hang
    diagnosis, outcome = judge(evidence), after_hang if has_open_hang else usually
    state = "failed" if outcome in ("failed", "hung") else "finished"
    assert (diagnosis.outcome, diagnosis.state) == (outcome, state)


@pytest.mark.parametrize(
    ("has_open_hang", "silent", "outcome"),
    [(False, False, "unknown"), (True, False, "hung"), (True, True, "unknown")],
)
def test_a_job_that_is_not_over_counts_as_hung_only_while_seen_to(has_open_hang, silent, outcome):
    evidence = job(rank(BACKWARD, silent=silent), rank(BACKWARD, silent=silent))
    evidence.has_open_hang = has_open_hang
    assert judge(evidence).outcome == outcome
