"""Incidents on disk."""

import gzip
import json
import shutil
import stat
from itertools import chain

import pytest

from hangwatch_coordinator.incidents.evidence_file import decode, encode
from hangwatch_coordinator.incidents.migration.evidence import migrate_evidence
from hangwatch_coordinator.incidents.store import DOCUMENT, EVIDENCE, Store, read_evidence
from hangwatch_proto.errors import HangwatchError
from support.cluster import verdict
from support.paths import DATA

SAMPLES = sorted((DATA / "incidents").glob("format-*/*"))


def holds(whole, part):
    """Whether `whole` is `part`, apart from further fields at any depth."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def without_defaults(value):
    """A file need not spell out a field that is empty, false or zero."""
    if isinstance(value, dict):
        fields = {name: without_defaults(each) for name, each in value.items()}
        return {name: each for name, each in fields.items() if each and each != "none"}
    return list(map(without_defaults, value)) if isinstance(value, list | tuple) else value


def save(store, number):
    name = f"20260101-0000{number:02}-abcdef"
    document = json.loads((SAMPLES[0] / DOCUMENT).read_text()) | {"id": name}
    store.save(name, {DOCUMENT: json.dumps(document).encode()})
    return name


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_every_released_format_opens_whole_and_replays(cluster, sample):
    shutil.copytree(sample, cluster.state_dir / "incidents" / sample.name)
    stored = json.loads((sample / DOCUMENT).read_text())
    (opened,) = cluster.incidents()
    assert holds(opened, stored)
    report = cluster.run("hangwatch", "incidents", sample.name[-6:], "--full").stdout
    assert " ".join(stored["summary"].split()) in " ".join(report.split())
    replayed = json.loads(cluster.run("hangwatch", "analyze", sample, "--json").stdout)
    (again,) = replayed["incidents"]
    assert verdict(again) == verdict(stored)
    for name in ("culprits", "nodes"):
        assert again[name] == stored[name]
    assert len(again["history"]) == len(stored["history"])
    for name in ("ranks", "frames"):
        assert [group[name] for group in again["groups"]] == [g[name] for g in stored["groups"]]
    steps = [group["steps"] for group in stored["groups"]]
    if stored["kind"] == "memory" and None not in steps:  # In lockstep, but read at other times.
        steps = [max(steps)] * len(steps)
    assert [group["steps"] for group in again["groups"]] == steps


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_stored_evidence_loses_nothing_when_it_is_loaded_and_written_again(sample):
    stored = json.loads(gzip.decompress((sample / EVIDENCE).read_bytes()))
    migrate_evidence(stored)
    written = b"".join(encode(read_evidence(sample)))
    assert without_defaults(json.loads(written)) == without_defaults(stored)
    assert b"".join(encode(decode(written))) == written


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_frame_keeps_its_text_and_gains_the_facts_of_that_text(sample):
    stored = json.loads(gzip.decompress((sample / EVIDENCE).read_bytes()))
    written = json.loads(b"".join(encode(read_evidence(sample))))
    assert (stored["format"], written["format"]) == (1, 2)
    for old, new in zip(*(chain(*each["stacks"]) for each in (stored, written)), strict=True):
        file, line, function, source, hands_to, polls, *_ = old
        facts = new.get("facts", {})
        assert [new["file"], new["line"], new["function"]] == [file, line, function]
        assert new.get("source", []) == source
        assert (len(facts.get("hands_to", ())), facts.get("polls", False)) == (len(hands_to), polls)
        assert {n for n, _ in source[:-1]} <= {block["line"] for block in facts.get("blocks", ())}


def test_evidence_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 3 needs a newer hangwatch"):
        decode(b'{"format": 3}')


def test_an_incident_is_private(tmp_path):
    store = Store(tmp_path)
    folder = store.folder(save(store, 1))
    modes = [
        stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, folder / DOCUMENT)
    ]
    assert modes == [0o700, 0o700, 0o600]


def test_a_write_that_fails_halfway_leaves_nothing(tmp_path):
    store = Store(tmp_path)
    first = save(store, 1)
    with pytest.raises(OSError):
        store.save("20260101-000002-abcdef", {"report.txt": b"whole", "no/such/folder": b""})
    assert [path.name for path in (tmp_path / "incidents").iterdir()] == [first]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"format": 1, "id": "2026', "is damaged"),
        ('{"format": 1}', "`id` is missing"),
        ('{"format": 99}', "has format 99. Upgrade hangwatch."),
        ("[]", "is not an incident"),
    ],
)
def test_one_damaged_folder_does_not_hide_the_rest(tmp_path, content, reason):
    store = Store(tmp_path)
    names = [save(store, number) for number in range(3)]
    (store.folder(names[1]) / DOCUMENT).write_text(content)
    (tmp_path / "incidents" / ".draft-of-a-killed-coordinator").mkdir()
    incidents, (problem,) = store.listing()
    assert [incident["id"] for incident in incidents] == names[::2]
    assert names[1] in problem and reason in problem


def test_truncated_evidence_is_an_error_that_names_the_file(tmp_path):
    (tmp_path / "evidence.json.gz").write_bytes(
        (SAMPLES[0] / "evidence.json.gz").read_bytes()[:200]
    )
    with pytest.raises(HangwatchError, match=r"cannot replay .*evidence\.json\.gz"):
        read_evidence(tmp_path)


def test_the_incident_just_saved_stays_even_if_the_clock_went_back(tmp_path):
    store = Store(tmp_path, kept=1)
    save(store, 9)
    assert [save(store, 1)] == store.ids()


def test_the_oldest_incidents_make_room(tmp_path):
    store = Store(tmp_path, kept=3)
    names = [save(store, number) for number in range(5)]
    assert store.ids() == names[2:]
