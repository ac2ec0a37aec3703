"""Listing incidents by their headers."""

import json
import os
import shutil

import pytest

from hangwatch_coordinator.incidents import index
from hangwatch_coordinator.incidents.index import HEADER, Filter, Index
from hangwatch_coordinator.incidents.store import DOCUMENT, Store, read_document
from support import simulated_incidents
from support.paths import DATA

SAMPLE = read_document(min((DATA / "incidents").glob("format-1/*")))


def incident(number, node="gpu-01", **fields):
    culprit = {
        "rank": 5,
        "node": node,
        "file": "/srv/train.py",
        "line": 47,
        "pid": 7,
        "function": "f",
    }
    named = {
        "id": f"20260101-0000{number:02}-abcdef",
        "opened_at": f"2026-01-01T00:00:{number:02}+00:00",
    }
    shown = {"culprits": [culprit], "origin": None, "kind": "stall", "closed_at": None}
    return SAMPLE | named | shown | fields


def stored(state_dir, *documents):
    store = Store(state_dir)
    for document in documents:
        store.save(document["id"], {DOCUMENT: json.dumps(document).encode()})
    return store


def numbers(headers):
    return [int(header["id"][13:15]) for header in headers]


def test_the_newest_is_first_even_if_the_local_clock_went_back(tmp_path):
    store = stored(tmp_path, incident(1, opened_at="2026-01-01T01:00:00+00:00"), incident(2))
    headers, damaged = Index(store).read(unsaved=[incident(3)])
    assert (numbers(headers), damaged) == ([1, 3, 2], [])
    assert (headers[0]["culprit_ranks"], headers[0]["culprit_place"]) == ("5", "train.py:47")


def test_the_listed_line_is_the_origin_where_there_is_one():
    origin = {"file": "/srv/train.py", "line": 12}
    assert index.header_of(incident(1, origin=origin))["culprit_place"] == "train.py:12"


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (Filter(), [3, 2, 1]),
        (Filter(subject="20260101-000002"), [2]),
        (Filter(job="eval.py"), [3]),
        (Filter(job="0a1"), [3]),
        (Filter(kind="death"), [2]),
        (Filter(node="gpu-01"), [3, 1]),
        (Filter(is_open=False), [2]),
        (Filter(is_open=True, node="gpu-02"), []),
    ],
)
def test_filters(tmp_path, wanted, expected):
    closed = incident(2, "gpu-02", kind="death", closed_at="2026-01-01T00:01:00+00:00")
    store = stored(tmp_path, incident(1), closed, incident(3, job="0a1b2c", job_name="eval.py"))
    assert numbers(Index(store).read().where(wanted).headers) == expected


def test_a_page_goes_on_from_an_incident_even_after_that_is_deleted(tmp_path):
    store = stored(tmp_path, *map(incident, range(4)))
    assert numbers(Index(store).read().older_than(incident(2)["id"])) == [1, 0]
    shutil.rmtree(store.folder(incident(2)["id"]))
    assert numbers(Index(store).read().older_than(incident(2)["id"])) == [1, 0]


def test_what_a_coordinator_saved_is_listed_without_its_document(tmp_path, monkeypatch):
    document = simulated_incidents.deadlock(tmp_path, 2, culprit=1)
    monkeypatch.delattr(index, "read_document")
    (header,) = Index(Store(tmp_path)).read().headers
    assert (header["id"], header["summary"]) == (document["id"], document["summary"])


def test_changes_on_disk_are_seen_and_damage_is_named(tmp_path):
    store = stored(tmp_path, *map(incident, range(4)))
    kept = Index(store)
    kept.read()
    stored(tmp_path, incident(0, summary="Revised."))
    shutil.rmtree(store.folder(incident(1)["id"]))
    broken = store.folder(incident(2)["id"]) / DOCUMENT
    broken.write_text(json.dumps({k: v for k, v in incident(2).items() if k != "next"}))
    (store.folder(incident(3)["id"]) / HEADER).write_text('{"version": [1')
    for headers, damaged in (kept.read(), Index(store).read()):
        assert numbers(headers) == [3, 0]
        assert headers[1]["summary"] == "Revised."
        assert damaged == [f"{broken} is damaged: its field `next` is missing"]


def test_closed_incidents_are_looked_at_in_turn_and_open_ones_always(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_CHECKED", 2)
    closed = [incident(n, closed_at="2026-01-01T00:01:00+00:00") for n in range(1, 12)]
    store = stored(tmp_path, incident(0), *closed)
    os.utime(store.folder(""), (0, 0))
    kept = Index(store)
    kept.read()
    stored(tmp_path, incident(0, summary="Revised."))
    for document in closed:
        (store.folder(document["id"]) / DOCUMENT).write_text("{")
    headers, damaged = kept.read()
    assert (headers[-1]["summary"], len(damaged)) == ("Revised.", 4)
    assert [len(kept.read().damaged) for _ in range(5)][-1] == len(closed)
    stored(tmp_path, incident(12))
    assert numbers(kept.read().headers) == [12, 0]
