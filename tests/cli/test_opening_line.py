"""When `hangwatch run` says how many ranks it watches."""

from types import SimpleNamespace as Fake

import pytest

from hangwatch import run_lines
from hangwatch_agent.probe.facts import ProbeFacts, Step


def job_of(size, *, is_guess=False, steps=()):
    facts = ProbeFacts()
    facts.steps = steps
    rank = Fake(
        role=Fake(is_guess=is_guess),
        process=Fake(main=Fake(stack=["main"]), denied=False),
        probe=Fake(link=Fake(is_connected=True, facts=facts)),
        gpus=Fake(describe=list, error=""),
    )
    return Fake(
        name="train.py",
        key=Fake(world_size=size),
        ranks=dict.fromkeys(range(size), rank),
        living=[rank] * size,
        kill_guard=Fake(has_killed=False),
    )


@pytest.fixture
def said(monkeypatch, capsys):
    """A function that shows a job at some moments, and returns the lines that were printed."""
    lines = run_lines.RunLines(lambda _: None, quiet=False, expects_probe=True)

    def show(job, *moments):
        for moment in moments:
            monkeypatch.setattr(run_lines, "time", Fake(monotonic=lambda at=moment: at))
            lines.follow([job])
        return capsys.readouterr().err.splitlines()

    return show


def test_a_lone_process_that_goes_on_to_start_ranks_is_not_announced(said):
    assert said(job_of(1, is_guess=True), 0, 15) == []
    assert said(job_of(2), 16, 17, 30) == ["hangwatch: watching 2 ranks of train.py."]


def test_a_lone_process_that_takes_steps_is_announced_soon(said):
    job = job_of(1, is_guess=True, steps=(Step("train", "step", 9, 1.0, 1.0),))
    assert said(job, 0, 5) == ["hangwatch: watching 1 rank of train.py."]


def test_a_wrong_guess_is_put_right_once(said):
    assert said(job_of(1, is_guess=True), 0, 25) == ["hangwatch: watching 1 rank of train.py."]
    assert said(job_of(2), 90, 91, 99) == ["hangwatch: watching 2 ranks of train.py."]
    assert said(job_of(2), 200, 210) == []
