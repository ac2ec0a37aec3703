"""The store of runs: its format, its limit, and what it does about damage and a full disk."""

import json
import multiprocessing
import os
import shutil
import stat
import threading

import pytest

from hangwatch_coordinator.runs.saver import RunSaver
from hangwatch_coordinator.runs.store import RECORD, SUMMARY, RunStore
from hangwatch_proto.address import Address
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.notes import Note
from support.built_runs import attempt, fine_tune, restarted, run


def test_a_run_comes_back_as_it_was_saved_and_is_private(tmp_path):
    store, record = RunStore(tmp_path), restarted(1)
    store.save_record(record)
    assert store.record(record["id"]) == record
    (listed,) = store.listing().runs
    assert listed.items() < record.items() and "history" not in listed
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("runs/*/*")}
    assert modes == {0o600}


def test_the_parts_of_all_attempts_and_the_gaps_between_them_add_up():
    record = restarted(1)
    assert (record["attempts"], record["steps"], record["outcome"]) == (3, 600, "finished")
    assert (record["duration_s"], record["steps_per_second"]) == (120, 10)
    assert record["time_s"] == {
        "startup": 20,
        "training": 48,
        "data": 4,
        "peers": 8,
        "evaluation": 0,
        "checkpoint": 5,
        "hung": 20,
        "restarts": 11,
        "other": 4,
    }


def test_an_attempt_whose_rank_lingers_counts_only_until_the_next_starts():
    lingering = attempt({"training": 10.0}, {"hung": 50.0}, steps=10, outcome="hung")
    record = run(1, lingering, attempt({"training": 40.0}, steps=40, start_s=30.0))
    spent = {part: seconds for part, seconds in record["time_s"].items() if seconds}
    assert (record["duration_s"], spent) == (70, {"training": 50, "hung": 20})


def test_a_crash_loop_keeps_its_totals_in_a_small_record():
    seconds = [{"training": 1.0}] * 100
    record = run(1, *(attempt(*seconds, steps=100, start_s=110.0 * n) for n in range(200)))
    assert (record["time_s"]["training"], record["time_s"]["restarts"]) == (20_000, 1990)
    assert len(json.dumps(record)) < 200_000


def _edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[]", "is not a run"),
        (_edited(format=2), "has format 2. Upgrade hangwatch."),
        (_edited(steps="many"), "`steps` is wrong"),
        (_edited(started_at="noon"), "`started_at` is no time"),
        (_edited(time_s={"training": "long"}), "`time_s.training` is wrong"),
        (_edited(time_s={"training": 1}), "missing or impossible"),
        (_edited(duration_s=float("nan")), "missing or impossible"),
        (_edited(peak_host_bytes=10**400), "missing or impossible"),
        (_edited(steps_per_second=1e-320), "missing or impossible"),
        (lambda text: text.replace('"expires_s": ', '"expires_s": NaN, "was": '), "impossible"),
    ],
)
def test_a_damaged_run_is_named_and_hides_no_other(tmp_path, damage, reason):
    store, records = RunStore(tmp_path), [fine_tune(number) for number in range(3)]
    for record in records:
        store.save_record(record)
    for path in store.folder(records[1]["id"]).iterdir():
        path.write_text(damage(path.read_text()))
    runs, (problem,) = store.listing()
    assert [each["id"] for each in runs] == [records[0]["id"], records[2]["id"]]
    assert records[1]["id"] in problem and reason in problem
    with pytest.raises(HangwatchError, match=reason):
        store.record(records[1]["id"])


@pytest.mark.parametrize("fields", [{"jobs": []}, {"history": []}, {"jobs": [], "history": []}])
def test_a_record_that_lacks_an_attempt_is_damaged_and_is_not_continued(tmp_path, fields):
    store, record = RunStore(tmp_path), restarted(1)
    store.save_record(record | fields)
    with pytest.raises(HangwatchError, match="lacks an attempt"):
        store.record(record["id"])
    assert list(store.resumable()) == []


def test_an_id_that_is_a_path_opens_nothing(tmp_path):
    store, record = RunStore(tmp_path), fine_tune(1)
    store.save_record(record)
    shutil.copytree(store.folder(record["id"]), tmp_path / "elsewhere")
    with pytest.raises(HangwatchError, match="there is no run"):
        store.record("../elsewhere")


def test_the_runs_that_were_written_longest_ago_make_room(tmp_path):
    store, records = RunStore(tmp_path, kept=3), [fine_tune(number) for number in range(4)]
    for number, record in enumerate(records[:3]):
        store.save_record(record)
        os.utime(store.folder(record["id"]), (number, number))
    store.save_record(records[0])  # It started first, and still runs.
    store.save_record(records[3])
    assert store.ids() == [records[number]["id"] for number in (0, 2, 3)]


@pytest.mark.parametrize(
    ("has_note", "expires_s", "outcome"),
    [(True, 2e10, "running"), (False, 2e10, "unknown"), (True, 0, "unknown")],
)
def test_a_run_is_running_only_while_its_coordinator_lives_and_saves_it(
    tmp_path, has_note, expires_s, outcome
):
    store, record = RunStore(tmp_path), fine_tune(1, outcome="running")
    record["tracking"]["expires_s"] = expires_s
    store.save_record(record)
    if has_note:
        Note.of_this_process(Address("127.0.0.1", 1)).write(tmp_path)
    assert store.listing().runs[0]["outcome"] == outcome
    assert store.record(record["id"])["history"][-1]["outcome"] == outcome


def _keep_saving(state_dir, first):
    store = RunStore(state_dir, kept=6)
    for turn in range(40):
        store.save_record(fine_tune(first + turn % 3, steps=100 + turn))


def test_a_reader_sees_only_whole_runs_while_several_processes_write(tmp_path):
    fork = multiprocessing.get_context("fork")
    writers = [fork.Process(target=_keep_saving, args=(tmp_path, first)) for first in (0, 10)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert RunStore(tmp_path).listing().damaged == []
    assert [writer.exitcode for writer in writers] == [0, 0]
    names = sorted(path.name for path in tmp_path.glob("runs/*/*"))
    assert names == [RECORD] * 6 + [SUMMARY] * 6


def test_a_run_that_cannot_be_saved_is_told_of_once_and_saved_when_there_is_room(tmp_path, caplog):
    (tmp_path / "runs").write_text("a file is in the way")
    saver, record = RunSaver(RunStore(tmp_path)), fine_tune(1)
    for _ in range(2):
        saver.put(record["id"], record)
        saver.drain(30)
    assert caplog.text.count("cannot save runs in") == 1
    (tmp_path / "runs").unlink()
    assert [each["id"] for each in saver.listing().runs] == [record["id"]]
    saver.drain(30)
    assert saver.store.record(record["id"]) == record
    (tmp_path / "runs").rename(tmp_path / "moved")
    (tmp_path / "runs").write_text("it is in the way again")
    saver.put(record["id"], record)
    saver.drain(30)
    assert caplog.text.count("cannot save runs in") == 2


def test_a_disk_that_hangs_holds_up_nobody_and_gets_only_the_newest_version(tmp_path):
    released, written = threading.Event(), []

    class StuckStore(RunStore):
        def save_record(self, record):
            released.wait()
            written.append(record["steps"])

    saver = RunSaver(StuckStore(tmp_path))
    for steps in range(100, 110):
        saver.put((record := fine_tune(1, steps=steps))["id"], record)
    saver.drain(0.01)
    assert saver.record(record["id"])["steps"] == 109
    released.set()
    saver.drain(30)
    assert len(written) <= 2 and written[-1] == 109
