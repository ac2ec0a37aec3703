"""`hangwatch analyze` on dumps as people save them, and on saved incidents.

data/dumps holds py-spy's own output for launchers/jobs/lock_at_fork.py, with neutral paths. The
other dumps are written here, from the stacks in data/stacks.
"""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.export.incident import incident_document, timestamp
from hangwatch_coordinator.incidents.evidence_file import SavedEvidence
from hangwatch_coordinator.incidents.publisher import incident_files
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.offline.py_spy import reader
from hangwatch_proto.errors import HangwatchError
from launchers.cases import CASES
from support.analyzing import analyzed, incidents_in, verdict
from support.paths import DATA
from support.real_stacks import ADVICE, NOW, ranks_of
from support.saved_dumps import FORMS, SECRET, as_text, stacks_of, write

DUMPS = DATA / "dumps"

TRAIN = [("<module>", "train.py", 90)]
ALL_REDUCE = [("all_reduce", "torch/distributed/distributed_c10d.py", 3252), *TRAIN]
PLAIN = [("step", "train.py", 12), *TRAIN]


def by_rank(stacks, states=None):
    states = states or ["idle"] * len(stacks)
    return {f"rank{n}.txt": as_text(500 + n, stack, states[n]) for n, stack in enumerate(stacks)}


def hangwatch(*arguments, **options):
    command = [Path(sys.executable).with_name("hangwatch"), "analyze", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("name", sorted(set(ADVICE) - {"lock_at_fork"}))
def test_stacks_alone_find_the_culprit_of_each_real_hang(tmp_path, name):
    case, document = CASES[name], analyzed(tmp_path, by_rank(stacks_of(name)))
    [culprit] = document["culprits"]
    assert (culprit["rank"], document["cause"]) == (case.culprit, case.cause)
    assert culprit["line"] == (case.line or 44)
    assert document["confidence"] == "likely"
    assert "One snapshot cannot prove a hang." in document["summary"]


@pytest.mark.parametrize("form", FORMS)
def test_each_saved_form_gives_the_clean_answer(tmp_path, form):
    document = analyzed(tmp_path, FORMS[form](stacks_of("fabric_save")))
    assert verdict(document) == ("deadlock", "divergent_call", [(0, 19)])
    assert document["culprits"][0]["pid"] == 500
    groups = [(group["ranks"], len(group["frames"])) for group in document["groups"]]
    assert groups == [([0], 7), ([1, 2], 8)]
    assert "`fabric.save`" in document["likely"][0]
    assert SECRET not in json.dumps(document)


@pytest.mark.parametrize(
    ("path", "pid", "line"),
    [("subprocesses.txt", 6556, 19), ("native", 6556, 19), ("json", 6521, 27)],
)
def test_real_output_is_followed_as_far_as_it_goes(path, pid, line):
    [document] = incidents_in(DUMPS / path)
    assert verdict(document) == ("stall", "dataloader", [(1, line)])
    assert document["culprits"][0]["pid"] == pid
    assert [group["ranks"] for group in document["groups"]] == [[1], [0, 2]]
    assert "fork" in document["likely"][0]
    assert "not-for-the-report" not in json.dumps(document)


@pytest.mark.parametrize(
    ("names", "options", "source", "rank", "node"),
    [
        (["rank_10.log", "rank_09.log", "rank_08.log"], "", "file names and labels", 10, None),
        (["a.txt", "b.txt", "c.txt"], "--rank={}", "command lines", 2, None),
        (["a.txt", "b.txt", "c.txt"], "--local_rank={}", "`--local-rank` options", 2, None),
        (["dump.1", "dump.0", "dump.2"], "", "file names", 1, None),
        (["gpu10-500.txt", "gpu9-501.txt", "gpu9-502.txt"], "", "order", 2, "gpu10"),
        (["500.txt", "501.txt", "502.txt"], "", "order", 0, None),
    ],
)
def test_ranks_are_numbered_from_what_is_known(tmp_path, names, options, source, rank, node):
    contents = {
        name: as_text(500 + n, stack, options=options.format(2 - n))
        for n, (name, stack) in enumerate(zip(names, stacks_of("fabric_save"), strict=True))
    }
    document = analyzed(tmp_path, contents)
    assert document["ranks_numbered_by"] == source
    assert [(c["rank"], c["node"], c["pid"]) for c in document["culprits"]] == [(rank, node, 500)]
    assert ("numbered by order" in document["summary"]) == (source == "order")


def test_containers_with_the_same_pid_are_different_ranks(tmp_path):
    contents = {
        f"{pod}.txt": as_text(1, s) for pod, s in zip("abc", stacks_of("ddp_uneven"), strict=True)
    }
    assert verdict(analyzed(tmp_path, contents)) == ("deadlock", "divergent_call", [(1, 14)])


def test_ranks_that_were_not_dumped_are_named(tmp_path):
    document = analyzed(tmp_path, {f"rank{n}.txt": as_text(500 + n, ALL_REDUCE) for n in (0, 3)})
    assert verdict(document) == ("stall", "communication", [])
    assert "There is no dump of ranks 1-2, where the fault may be." in document["observed"]


def test_a_plain_line_on_a_spinning_gpu_is_a_wait_for_peers(tmp_path):
    stage = [ALL_REDUCE[0], ("train_batch", "deepspeed/runtime/pipe/engine.py", 330), *TRAIN]
    document = analyzed(tmp_path, by_rank([stage] * 2 + [PLAIN] * 6, ["active"] * 8))
    assert verdict(document) == ("stall", "communication", [])
    assert {group["activity"] for group in document["groups"]} == {"waiting"}


def test_a_blocked_rank_outranks_any_odd_waiter(tmp_path):
    queued = [("wait", "threading.py", 327), ("get", "queue.py", 171), ("load", "train.py", 5)]
    stacks = [ALL_REDUCE, PLAIN, queued + TRAIN, queued + TRAIN]
    document = analyzed(tmp_path, by_rank(stacks, ["active", "active", "idle", "idle"]))
    assert verdict(document) == ("stall", "lock", [(2, 5), (3, 5)])


@pytest.mark.parametrize(("state", "cause"), [("active+gil", "busy"), ("idle", "unknown")])
def test_the_rank_outside_a_sleeping_collective_is_blamed(tmp_path, state, cause):
    contents = by_rank([ALL_REDUCE, PLAIN, ALL_REDUCE], ["idle", state, "idle"])
    assert verdict(analyzed(tmp_path, contents)) == ("stall", cause, [(1, 12)])


def test_native_frames_show_that_a_plain_line_waits_for_peers(tmp_path):
    handle = [("c10d::Work::wait", "libtorch_cpu.so", 0), *PLAIN]
    document = analyzed(tmp_path, by_rank([handle, handle, ALL_REDUCE]))
    assert verdict(document) == ("deadlock", "divergent_call", [(2, 90)])


@pytest.mark.parametrize("lines", [(3, 4, 5), (3, 3, 4), (3, 3, 3)])
def test_a_job_at_work_is_not_called_hung(tmp_path, lines):
    stacks = [[("forward", "model.py", line), *TRAIN] for line in lines]
    document = analyzed(tmp_path, by_rank(stacks, ["active"] * 3))
    assert (document["culprits"], document["confidence"]) == ([], "undecided")
    assert document["summary"].startswith("Nothing here shows a hang")
    assert {group["activity"] for group in document["groups"]} == {"unknown"}


def test_plain_lines_count_once_a_second_dump_finds_the_ranks_still_there(tmp_path):
    stacks = [[("forward", "model.py", line), *TRAIN] for line in (3, 3, 4)]
    contents = {name: text * 2 for name, text in by_rank(stacks, ["active"] * 3).items()}
    assert verdict(analyzed(tmp_path, contents)) == ("deadlock", "divergent_call", [(2, 4)])


def test_a_second_dump_shows_whether_the_ranks_move(tmp_path):
    def rounds(*steps):
        stacks = list(enumerate(stacks_of("ddp_uneven")))
        return {"all": "".join(as_text(500 + n, s, step=step) for step in steps for n, s in stacks)}

    still = analyzed(tmp_path, rounds(7, 7))
    assert verdict(still) == ("deadlock", "divergent_call", [(1, 14)])
    assert "Repeated dumps show ranks 0-2 on the same line." in still["observed"]
    assert analyzed(tmp_path, rounds(7, 950))["summary"].startswith("Nothing here shows a hang")


def test_a_stack_that_lost_its_last_lines_is_not_blamed(tmp_path):
    stacks = stacks_of("fabric_save")
    document = analyzed(tmp_path, by_rank([*stacks[:2], stacks[2][:4]]))
    assert [group["ranks"] for group in document["groups"]] == [[0], [1, 2]]
    assert any("rank 2 is cut off" in line for line in document["observed"])


@pytest.mark.parametrize("last", ["    (train.py:90)\n", "    &lt;module&gt; (train.py:90)\n", ""])
def test_a_paste_that_lost_its_module_keeps_its_cause(tmp_path, last):
    queued = [("wait", "threading.py", 327), ("get", "queue.py", 171), ("load", "train.py", 5)]
    contents = by_rank([ALL_REDUCE, queued + TRAIN, ALL_REDUCE])
    contents["rank1.txt"] = contents["rank1.txt"].replace("    <module> (train.py:90)\n", last)
    document = analyzed(tmp_path, contents)
    assert verdict(document) == ("stall", "lock", [(1, 5)])
    assert any("does not reach `<module>`" in line for line in document["observed"]) == (not last)


def test_a_dump_that_shows_no_hang_is_not_headed_as_one():
    text = hangwatch("-", input=as_text(5, PLAIN, "active")).stdout
    assert text.startswith("NOTHING FOUND  train.py\n\nNothing here shows a hang")
    assert "step  train.py:12" in text


def test_dumps_are_found_deep_in_a_log(tmp_path):
    noise = "step 1, loss 0.25\n" * 20_000
    text = noise + noise.join(by_rank(stacks_of("ddp_uneven")).values()) + noise
    assert verdict(analyzed(tmp_path, {"all": text})) == ("deadlock", "divergent_call", [(1, 14)])


def test_a_parent_that_only_started_the_ranks_is_left_out(tmp_path):
    started = [
        ("run", "multiprocessing/process.py", 108),
        ("_bootstrap", "multiprocessing/process.py", 314),
    ]
    parent = [("join", "multiprocessing/process.py", 149), *TRAIN]
    stacks = [parent, *(stack + started for stack in stacks_of("ddp_uneven"))]
    document = analyzed(tmp_path, {"all": "".join(by_rank(stacks).values())})
    assert verdict(document) == ("deadlock", "divergent_call", [(1, 14)])


def test_ranks_that_rank_0_started_are_ranks(tmp_path):
    first, *rest = by_rank(stacks_of("lightning_uneven")).values()
    children = [text.replace("\n\n", "\nParent Process 500: python\n\n", 1) for text in rest]
    document = analyzed(tmp_path, {"all": "".join([first, *children])})
    assert [group["ranks"] for group in document["groups"]] == [[1], [0, 2]]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("-11. ", "signal"), ("-9. OOM kill: certain. oom_kill rose as it died", "oom_kill")],
)
def test_the_agents_dump_of_a_failed_job_names_the_crash(tmp_path, ending, cause):
    text = "".join(
        f"Process {500 + n}: train.py --rank {n}\nExit code: {how}\n"
        f'Thread {500 + n} (idle): "MainThread"\n    step (/home/user/train.py:{n + 10})\n\n'
        for n, how in enumerate(["1. ", "-15. ", ending])
    )
    assert verdict(analyzed(tmp_path, {"local.txt": text})) == ("death", cause, [(2, 12)])


def test_other_files_in_a_folder_are_skipped_and_named(tmp_path):
    gone = "Error: Failed to get process executable name. Check that the process is running.\n"
    document = analyzed(tmp_path, by_rank(stacks_of("ddp_uneven")) | {"rank3.txt": gone})
    assert verdict(document) == ("deadlock", "divergent_call", [(1, 14)])
    assert re.fullmatch(r"Skipped .*rank3.txt: .* the process was gone\.", document["observed"][-1])


REAL_JSON = (DUMPS / "json" / "rank0.json").read_text()
BAD_INPUT = {
    "it is empty": " \n",
    "binary data": bytes(range(256)) * 8,
    "py-spy record": "main (a.py:3);step (a.py:9) 12\n",
    "permission was denied": "Permission Denied: Try running again with elevated permissions\n",
    "cut off or damaged at line 40": "\n".join(REAL_JSON.split("\n")[:40]),
    "`line` in its JSON is not a whole number": REAL_JSON.replace(": 3252", f': "{SECRET}"'),
    "`pid` in its JSON is not a whole number": REAL_JSON.replace(": 6520", ": null", 1),
    "threads have no frames": 'Thread 5 (idle): "MainThread"\n',
    "gzip data is cut off": gzip.compress(REAL_JSON.encode())[:60],
    "only launchers": (DUMPS / "subprocesses.txt").read_text().split("-" * 80)[0],
    "it is not hangwatch evidence": '{"format":1,"job":{"id":3}}',
}


@pytest.mark.parametrize("cause", BAD_INPUT)
def test_anything_else_gets_an_error_that_names_the_file_and_the_cause(tmp_path, cause):
    write(tmp_path, {"saved.txt": BAD_INPUT[cause]})
    with pytest.raises(HangwatchError, match=f"saved.txt: .*{re.escape(cause)}") as error:
        incidents_in(tmp_path / "saved.txt")
    assert SECRET not in str(error.value)


def test_a_folder_without_dumps_is_an_error(tmp_path):
    with pytest.raises(HangwatchError, match=r"holds no log, dump.*notes.md: it is empty"):
        analyzed(tmp_path, {"notes.md": ""})


def test_input_is_bounded_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MOST_CHARS", 1 << 20)
    with pytest.raises(HangwatchError, match=r"big.gz: .* over the limit of 1 MiB"):
        analyzed(tmp_path, {"big.gz": gzip.compress(as_text(5, PLAIN).encode() * 9000)})


@pytest.fixture
def incident(tmp_path):
    job = Job("job", "train.py", 3, sorted(ranks_of("lock_at_fork"), key=lambda rank: rank.rank))
    diagnosis = diagnose(job, Thresholds(), NOW)
    document = incident_document(
        diagnosis, diagnosis.fault, incident_id="one", opened_at=timestamp()
    )
    write(tmp_path, incident_files(document, SavedEvidence(job, Thresholds(), NOW)))
    return document


@pytest.mark.parametrize("name", ["", "incident.json", "evidence.json.gz"])
def test_an_incident_is_diagnosed_again_from_its_evidence(tmp_path, incident, name):
    write(tmp_path, {"incident.json": json.dumps(incident | {"summary": "Old.", "culprits": []})})
    assert incidents_in(tmp_path / name) == [incident]


def test_evidence_replays_under_any_name(tmp_path, incident):
    [document] = incidents_in((tmp_path / "evidence.json.gz").rename(tmp_path / "attachment"))
    assert document["summary"] == incident["summary"]


def test_an_incident_without_its_evidence_is_shown_as_saved(tmp_path, incident):
    (tmp_path / "evidence.json.gz").unlink()
    [document] = incidents_in(tmp_path / "incident.json")
    assert document["summary"] == incident["summary"]
    assert document["observed"][-1].startswith("This is the report as it was saved")
    with pytest.raises(HangwatchError, match=r"incident.json is damaged"):
        analyzed(tmp_path, {"incident.json": json.dumps(incident | {"groups": [3]})})


def test_the_command_prints_a_report_or_json():
    text = hangwatch(DUMPS / "native").stdout
    assert text.startswith("STALL  lock_at_fork.py (3 ranks)")
    assert "Rank 1 (pid 6521) is waiting for the DataLoader" in text
    assert "no progress for" not in text
    piped = hangwatch("-", "--json", input=(DUMPS / "subprocesses.txt").read_text())
    [document] = json.loads(piped.stdout)["incidents"]
    assert (piped.returncode, verdict(document)) == (0, ("stall", "dataloader", [(1, 19)]))


def test_the_command_fails_in_one_line(tmp_path):
    done = hangwatch(tmp_path / "absent.txt")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r".*cannot read .*absent.txt: No such file or directory\.?\n", done.stderr)
