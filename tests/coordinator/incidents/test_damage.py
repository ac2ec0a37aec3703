"""Stored incidents whose fields are missing or have the wrong type."""

import functools
import json
import operator

import pytest

from hangwatch_coordinator.incidents.index import HEADER, Index
from hangwatch_coordinator.incidents.store import DOCUMENT, Store, read_document
from hangwatch_proto.errors import HangwatchError
from support.paths import DATA

SAMPLE = min((DATA / "incidents").glob(f"format-1-with-records/*/{DOCUMENT}"))
MISSING = object()


def stored_with(state_dir, path, value):
    document = json.loads(SAMPLE.read_text())
    parent = functools.reduce(operator.getitem, path[:-1], document)
    if value is MISSING:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    store = Store(state_dir)
    store.save(SAMPLE.parent.name, {DOCUMENT: json.dumps(document).encode()})
    return store.folder(SAMPLE.parent.name)


@pytest.mark.parametrize(
    ("path", "value", "problem"),
    [
        (["world_size"], "4", "`world_size` is wrong"),
        (["world_size"], True, "`world_size` is wrong"),
        (["paused_s"], "long", "`paused_s` is wrong"),
        (["summary"], None, "`summary` is wrong"),
        (["observed"], "a sentence", "`observed` is wrong"),
        (["origin"], [], "`origin` is wrong"),
        (["origin", "line"], MISSING, "`origin.line` is missing"),
        (["origin", "source"], [[1]], "`origin.source[0]` is wrong"),
        (["groups", 1, "ranks", 0], 1.5, "`groups[1].ranks[0]` is wrong"),
        (["groups", 0, "frames", 0, "file"], 3, "`groups[0].frames[0].file` is wrong"),
        (["history"], 7, "`history` is wrong"),
        (["history", 0], 7, "`history[0]` is wrong"),
        (["history", 0, "seconds"], MISSING, "`history[0].seconds` is missing"),
        (["tracking", "pid"], MISSING, "`tracking.pid` is missing"),
        (["opened_at"], "yesterday", "`opened_at` is no time"),
    ],
)
def test_the_damaged_field_is_named_on_opening_and_in_a_list(tmp_path, path, value, problem):
    folder = stored_with(tmp_path, path, value)
    with pytest.raises(HangwatchError) as error:
        read_document(folder)
    assert str(error.value).startswith(f"{folder / DOCUMENT} is damaged")
    assert str(error.value).endswith(problem)
    assert Index(Store(tmp_path)).read() == ([], [str(error.value)])


@pytest.mark.parametrize(
    ("name", "value"), [("paused_s", 3), ("cause", "of_a_later_release"), ("new_field", [1])]
)
def test_what_a_later_release_may_write_is_kept(tmp_path, name, value):
    assert read_document(stored_with(tmp_path, [name], value))[name] == value


def test_a_damaged_header_is_made_again(tmp_path):
    folder = stored_with(tmp_path, ["summary"], "Whole.")
    whole = Index(Store(tmp_path)).read()
    cached = json.loads((folder / HEADER).read_text())
    cached["header"]["opened_s"] = "noon"
    (folder / HEADER).write_text(json.dumps(cached))
    assert Index(Store(tmp_path)).read() == whole
