"""Each gauntlet scenario, replayed from what real agents sent, and held to its `expect` block.

To record them again: `benchmarks/gauntlet/run --record tests/replay/recordings`. A GPU
scenario is recorded once with each torch of `NCCL_VERSIONS`, into `recordings/nccl/`.
Those in `recordings/other_outcomes/` are of runs in which a race in the job went the rarer way.

A recording from `hangwatch selftest --record` carries its own expectation, and is a test once it
lies anywhere in this folder.
"""

import re
import sys
from dataclasses import replace
from pathlib import Path

import click
import pytest

pytest.importorskip("tomllib", reason="the gauntlet needs Python 3.11")

from scenario import MIN_WARNING, SCENARIOS, Scenario, check_incident, recording_path

from hangwatch.hosting import CoordinatorOptions, hosting_options
from hangwatch.recordings.format import load
from hangwatch.watching import exception_patterns
from hangwatch_agent.base.known_phrases import keep_known_phrases
from hangwatch_coordinator.offline.replay import replay_folder
from hangwatch_proto import watch_pb2 as pb
from support.cluster import verdict
from support.paths import ROOT, TESTS
from support.replay import replay

HERE = Path(__file__).parent
RECORDINGS = sorted(HERE.rglob("*.xz"))
NCCL_VERSIONS = ("2.14.1", (TESTS / "nccl/newest-torch").read_text().strip())
"""The last torch whose "nccl" is ProcessGroupNCCL, and the newest, where it is a rewrite."""
ANSWERS = {
    "deadlock_lightning_conditional_log": ("code", "no"),
    "deadlock_patience_runs_out": ("code", "unknown"),
    "deadlock_rank0_only_reduce": ("code", "no"),
    "deadlock_swallowed_bad_record": ("code", "unknown"),
    "death_oom_leak_per_step": ("setup", "unknown"),
    "death_oom_loading_second_model": ("setup", "no"),
    "death_sigkill_is_not_oom": ("unknown", "unknown"),
    "desync_forward_bypasses_ddp": ("code", "no"),
    "field_dcp_disk_full": ("setup", "no"),
    "field_hangup_despite_nohup": ("scheduler", "yes"),
    "gpu_fell_off_the_bus": ("machine", "elsewhere"),
    "nccl_extra_barrier": ("code", "no"),
    "nccl_nan_skips_backward": ("code", "unknown"),
    "nccl_rank_raises": ("code", "unknown"),
    "nccl_wrong_size": ("code", "unknown"),
    "retry_code_bug": ("code", "no"),
    "slow_garbage_collector": ("code", "unknown"),
    "slow_gpu_overheats": ("machine", "elsewhere"),
    "stall_dataloader_worker_lock": ("code", "unknown"),
    "stall_log_server_silent": ("network", "unknown"),
    "stall_then_recovers": ("unknown", "unknown"),
    "stall_waits_for_input": ("code", "no"),
}
"""`fault_of` and `retry` of some scenarios, in whose headers they would move the recorded lines."""
SUSPECTED = ("healthy_dummy_call_for_a_dropped_batch", "healthy_local_sgd_averages_late")
"""Healthy scenarios that look like a desync until their records are read."""


def policy_of(flags):
    command = click.command()(hosting_options(lambda **values: CoordinatorOptions.take(values)))
    return command.main(list(flags), standalone_mode=False).policy()


def without_source(data):
    """A heartbeat as an agent sends it under `--no-source`."""
    heartbeat = pb.Heartbeat.FromString(data)
    for frame in (frame for stack in heartbeat.stacks for frame in stack.frames):
        del frame.source[:], frame.exit_source[:]
    for rank in (rank for part in heartbeat.parts for rank in part.ranks):
        for failure in (rank.failure, rank.failure.cause):
            if failure.text:
                failure.text = keep_known_phrases(failure.text, exception_patterns())
    return heartbeat.SerializeToString()


def gpus_read(recorded):
    parts = (
        part for event in recorded.events for part in pb.Heartbeat.FromString(event.data).parts
    )
    return {
        gpu.uuid for part in parts for rank in part.ranks for gpu in rank.gpus if gpu.power_watts
    }


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: str(path.relative_to(HERE))[:-3])
def test_a_recording_gets_its_verdict_in_time_and_no_other(path, tmp_path, caplog):
    recorded = load(path)
    if expectation := recorded.expectation:
        published, most_ranks = replay(recorded, expectation.policy(), tmp_path)
        judgement = expectation.judge(published, recorded.fault_at, most_ranks)
        assert judgement.is_right, f"expected {expectation.describe()}; came {judgement.came}"
    else:
        check_scenario(Scenario.read(SCENARIOS / f"{path.stem}.py"), recorded, tmp_path)
    assert not caplog.records


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: str(path.relative_to(HERE))[:-3])
def test_a_recording_gets_the_same_verdicts_at_the_same_times_without_source(path, tmp_path):
    recorded = load(path)
    if recorded.expectation:
        policy = recorded.expectation.policy()
    else:
        policy = policy_of(Scenario.read(SCENARIOS / f"{path.stem}.py").flags)

    compared = ("confidence", "next", "fault_of", "retry")

    def verdicts(recording, folder):
        return [
            (at, change, verdict(document), [document[name] for name in compared])
            for at, change, document in replay(recording, policy, tmp_path / folder)[0]
        ]

    stripped = [event._replace(data=without_source(event.data)) for event in recorded.events]
    assert verdicts(replace(recorded, events=stripped), "without") == verdicts(recorded, "with")


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: str(path.relative_to(HERE))[:-3])
def test_only_a_job_that_looks_like_a_desync_is_asked_for_records_while_it_runs(path, tmp_path):
    recorded, commands = load(path), []
    expected = recorded.expectation or Scenario.read(SCENARIOS / f"{path.stem}.py")
    replay(recorded, policy_of(()), tmp_path, commands.append)
    asked = [n for c in commands for each in c.records if each.while_running for n in each.ranks]
    assert len(asked) in ((2, 3) if expected.kind == "desync" or path.stem in SUSPECTED else (0,))


@pytest.mark.parametrize(
    ("name", "lines"),
    [("nccl/torch-2.14/nccl_wrong_size", [("23", "26")]), ("deadlock_two_ranks_under_run", [])],
)
def test_a_report_says_why_a_stack_is_past_the_call_that_its_rank_waits_for(name, lines, tmp_path):
    (first, *_), _ = replay(load(HERE / f"recordings/{name}.xz"), policy_of(()), tmp_path)
    observed = " ".join(first.document["observed"])
    assert (
        re.findall(r"queued the call at \S+:(\d+), and then ran on to \S+:(\d+)", observed) == lines
    )


@pytest.mark.parametrize("version", NCCL_VERSIONS)
def test_every_scenario_has_a_recording(version):
    scenarios = map(Scenario.read, sorted(SCENARIOS.glob("*.py")))
    wanted = [recording_path(scenario, version) for scenario in scenarios]
    assert not [str(path) for path in wanted if not (HERE / "recordings" / path).exists()]


def test_no_recording_names_this_checkout_or_this_python():
    folders = {str(ROOT), sys.prefix, sys.base_prefix}
    # A short path, such as /usr or /venv, is the same on many machines.
    own = [re.escape(folder) for folder in folders if folder.count("/") > 2]
    pattern = re.compile("|".join(own or ["(?!)"]).encode())
    for path in RECORDINGS:
        assert not any(pattern.search(event.data) for event in load(path).events), path


def check_scenario(scenario, recorded, tmp_path):
    published, most_ranks = replay(recorded, policy_of(scenario.flags), tmp_path)
    assert most_ranks == scenario.ranks
    if scenario.gpu:
        assert len(gpus_read(recorded)) == scenario.ranks
    opened = [event for event in published if event.change == "opened"]
    if scenario.kind == "none":
        assert not opened
        return
    *warnings, report = opened
    assert report.document["kind"] == scenario.kind
    assert [each.document["kind"] for each in warnings] in (
        [],
        ["memory"] * bool(scenario.memory_mb),
    )
    if scenario.warns:
        assert report.at - warnings[0].at >= MIN_WARNING
    assert recorded.fault_at < report.at
    assert report.at <= max(recorded.fault_at, recorded.attached_at) + scenario.deadline
    versions = [each.document for each in published if each.document["id"] == report.document["id"]]
    for document in versions:
        check_incident(scenario, document)
        answer = document["fault_of"], document["retry"]
        assert answer == ANSWERS.get(scenario.path.stem, answer)
        assert not (document["suspect_nodes"] and answer[0] in ("code", "setup"))
        assert document["suspect_nodes"] or answer[1] != "elsewhere"
    if scenario.recovers:
        assert versions[-1]["resolution"] == "recovered"
    again = replay_folder(tmp_path / "incidents" / report.document["id"])
    assert verdict(again) == verdict(versions[-1])
