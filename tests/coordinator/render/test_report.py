"""Reports as people read them. `pytest --refresh` rewrites the golden files."""

import pytest

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.export.incident import incident_document
from hangwatch_coordinator.export.status import job_document
from hangwatch_coordinator.incidents.index import header_of
from hangwatch_coordinator.model.evidence import Failure
from hangwatch_coordinator.model.timing import Pace
from hangwatch_coordinator.render.lines import plain
from hangwatch_coordinator.render.list_text import listing_lines
from hangwatch_coordinator.render.status_text import status_lines
from hangwatch_coordinator.render.text import incident_lines
from support.evidence import (
    BACKWARD,
    GIB,
    GUARDED,
    LOADER,
    MIB,
    NOW,
    PLAIN,
    child,
    collective,
    exited,
    job,
    judge,
    memory_history,
    own,
    rank,
    stack,
    worker_stack,
)
from support.paths import DATA

GOLDEN = DATA / "reports"


def deadlock(world_size=8):
    ranks = [rank(BACKWARD, 7, step=1840, on="spinning") for _ in range(world_size)]
    ranks[5] = rank(GUARDED, 7, step=1840, on="idle")
    for number, each in enumerate(ranks):
        each.node = f"gpu-{number // 4 + 1:02}"
    return job(*ranks)


def stuck_worker():
    worker = child(worker_stack(own(14, "with cache_lock:", function="__getitem__")), 35)
    return job(rank(BACKWARD, 35, step=12), rank(LOADER, 35, step=11, children=(worker,)))


def oom_kill():
    history = memory_history(
        lambda t: [(GIB + 36 * MIB * t, 0), (GIB, 200 * MIB)], 100, limit_bytes=6 * GIB, end=NOW - 2
    )
    killed = exited(
        -9, 2, PLAIN, oom="certain", oom_proof="oom_kill in memory.events rose as it died"
    )
    return job(killed, exited(-15, 1), **history)


def document(evidence):
    diagnosis = judge(evidence)
    opened_at = "2026-01-01T00:00:00.000+00:00"
    return incident_document(diagnosis, diagnosis.fault, incident_id="id", opened_at=opened_at)


def status(evidence):
    return plain(status_lines([job_document(judge(evidence), [], Pace(), NOW)]))


@pytest.mark.parametrize("build", [deadlock, stuck_worker, oom_kill])
def test_golden_reports(build, request):
    text = plain(incident_lines(document(build()))) + "\n" + status(build())
    path = GOLDEN / f"{build.__name__}.txt"
    if request.config.getoption("--refresh"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.parametrize("places", [1, 500])
def test_thousands_of_ranks_fit_one_screen(places):
    evidence = deadlock(4096)
    stacks = [collective("recv", 100 + line) for line in range(places)]
    for each in evidence.ranks[8::3]:
        each.process.threads[0].stack = stacks[each.rank % places]
    incident = document(evidence)
    assert sorted(r for group in incident["groups"] for r in group["ranks"]) == list(range(4096))
    assert len(incident_lines(incident)) <= 50
    rows = status(evidence).splitlines()
    assert len(rows) <= 25 and max(map(len, rows)) <= 80


def test_full_unfolds_library_frames():
    incident = document(deadlock())
    assert "_engine_run_backward" not in plain(incident_lines(incident))
    assert "_engine_run_backward" in plain(incident_lines(incident, full=True))


def test_ranks_that_no_agent_reports_have_a_group():
    incident = document(job(rank(BACKWARD, 40), world_size=3))
    assert [group["ranks"] for group in incident["groups"]] == [[0], [1, 2]]
    assert "no stack: no agent reports them" in plain(incident_lines(incident))


def test_a_jobs_text_cannot_steer_the_terminal():
    nasty = "\x1b]0;title\x07\r\n\u202e\x9b2J"
    where = stack(make_frame(f"/{nasty}.py", 3, nasty, [(3, nasty)]))
    evidence = job(exited(1, 2, where, Failure(nasty, NOW - 2, where)), exited(-15, 1))
    evidence.name = evidence.ranks[0].node = nasty
    incident = document(evidence)
    for text in (
        plain(incident_lines(incident, full=True)),
        plain(listing_lines([header_of(incident)], 1)),
        status(evidence),
    ):
        assert text.replace("\n", "").isprintable()
        assert "\\x1b]0;title\\x07\\r\\n" in text
