"""What a job's summary says, from diagnoses over time."""

import pytest

from hangwatch_coordinator.explain.run_summary import (
    closing_lines,
    hang_sentence,
    summary_sentences,
)
from hangwatch_coordinator.model.records import CallCounts
from hangwatch_coordinator.model.runs import RUN_PARTS
from hangwatch_coordinator.tracking.run_totals import LongestPause
from support.evidence import BACKWARD, GIB, NOW, job, judge, rank


def longest_pause(seconds, standstills):
    """Of two ranks that call all the time, but for these spans, and are heard each second."""
    pauses = LongestPause()
    for second in range(seconds):
        called = next((begin for begin, end in standstills if begin <= second < end), second)
        counts = CallCounts(NOW + second, NOW + called, 0.0, 0)
        ranks = [rank(BACKWARD, 0, call_counts=counts) for _ in range(2)]
        pauses.follow(judge(job(*ranks)))
    return pauses.seconds


def test_the_longest_pause_is_right_to_a_second():
    assert longest_pause(40, [(3.2, 6.1), (10.5, 18.7), (30, 32)]) == pytest.approx(8.2, abs=1)


def test_a_steady_job_has_no_pause_and_its_shutdown_is_none():
    assert longest_pause(20, [(12, 99)]) == 0


def test_a_job_that_was_never_seen_to_train_has_no_figure():
    assert longest_pause(20, [(0, 99)]) is None


def incident(kind, cause, resolution, place="train.py:47"):
    fields = {"kind": kind, "cause": cause, "resolution": resolution, "place": place}
    answer = {"fault_of": "code", "retry": "no", "suspect_nodes": []}
    return {"id": f"id-{kind}", "ranks": [1], "save_error": None, **answer, **fields}


SUMMARY = {
    "duration_s": 612.0,
    "steps": 5120,
    "lost_percent": 12.2,
    "lost_to": [1],
    "longest_pause_s": 8.2,
    "peak_memory": {"scope": "host", "used_bytes": 3 * GIB, "limit_bytes": 16 * GIB},
    "incidents": [],
}


def line(part, number, seconds):
    return {"part": part, "file": "/job/train.py", "line": number, "seconds": seconds}


def ended(*incidents, lost_to=(), parts=None, **fields):
    """The summary of a job that has ended, with its run."""
    parts = parts or {"startup": 9, "training": 19, "data": 3, "evaluation": 7, "checkpoint": 8}
    run = {
        "id": "r1",
        "name": "train.py",
        "duration_s": sum(parts.values()),
        "steps": 190,
        "steps_per_second": 8.64,
        "attempts": 1,
        "outcome": "finished",
        "time_s": dict.fromkeys(RUN_PARTS, 0) | parts,
        "peak_host_bytes": 3 * GIB,
        "peak_gpu_bytes": 61 * GIB,
        "lines": [line("training", 30, 15), line("checkpoint", 47, 7), line("peers", 33, 9)],
    }
    return SUMMARY | {"incidents": list(incidents), "lost_to": list(lost_to), "run": run | fields}


def test_the_closing_lines_give_the_split_the_best_change_and_the_job_s_own_memory():
    assert closing_lines([ended()]) == [
        "train.py ran for 46 s and about 190 steps (8.64 a second, not counting start-up and "
        "pauses).",
        "Time: training 41%, start-up 20%, checkpoints 17%, evaluation 15%, waiting for data 7%.",
        "Checkpoints took 8 s, mostly at train.py:47. To gain the most time, save less often, or "
        "in the background.",
        "At its peak the job held 3 GiB of RAM on one node and 61 GiB on one GPU. No incidents.",
    ]


def test_a_run_that_waits_for_a_rank_names_it():
    assert closing_lines([ended(parts={"training": 60, "peers": 30}, lost_to=[1])])[2] == (
        "Waiting for peers took 30 s, 9 s of it at train.py:33. To gain the most time, speed up "
        "rank 1, for which the others wait."
    )


def test_no_change_is_named_if_none_would_save_much():
    lines = closing_lines([ended(parts={"training": 990, "startup": 9, "data": 20})])
    assert not [each for each in lines if "took" in each]


def advice(summary, failed_exit_code=None):
    lines = closing_lines([summary], failed_exit_code)
    return next((each.split()[0] for each in lines if "To gain the most time" in each), None)


@pytest.mark.parametrize(
    ("parts", "if_finished", "if_cut_short"),
    [
        ({"startup": 20, "training": 1}, "Start-up", None),
        ({"startup": 5, "training": 1, "peers": 30}, "Waiting", None),
        ({"startup": 400, "training": 100, "checkpoint": 40}, "Start-up", "Checkpoints"),
    ],
)
def test_a_run_that_was_cut_short_gets_advice_only_on_its_training(
    parts, if_finished, if_cut_short
):
    assert advice(ended(incident("stall", "io", "recovered"), parts=parts)) == if_finished
    cut_short = [ended(parts=parts, outcome=each) for each in ("failed", "hung", "cancelled")]
    assert {advice(each) for each in cut_short} == {if_cut_short}
    assert advice(ended(parts=parts), failed_exit_code=1) == if_cut_short


def test_the_start_ups_of_restarts_are_left_to_their_incidents():
    assert advice(ended(parts={"startup": 60, "training": 100}, attempts=3)) is None


def test_the_attempts_of_a_run_are_told_as_one_with_its_outcome():
    last = ended(attempts=4, outcome="failed", duration_s=58, steps_per_second=0.25)
    first, second, *_ = closing_lines([ended(), ended(), ended(), last])
    assert first == (
        "train.py ran for 58 s and about 190 steps (4 s each, not counting start-up and pauses), "
        "in 4 attempts, and failed."
    )
    assert second.startswith("Time:")


def test_each_run_of_one_command_has_its_own_first_line():
    lines = closing_lines([ended(name="prepare.py", id="r0"), ended()])
    assert [each.split()[0] for each in lines[:3]] == ["prepare.py", "train.py", "Time:"]


def test_what_was_not_measured_is_left_out():
    unknown = dict.fromkeys(["steps", "steps_per_second", "peak_host_bytes", "peak_gpu_bytes"])
    lines = closing_lines([ended(parts={"other": 5}, **unknown)])
    assert lines == ["train.py ran for 5 s.", "No incidents."]


def test_a_job_s_page_says_whose_memory_it_shows():
    assert summary_sentences(SUMMARY) == [
        "The job ran for 10 minutes and about 5,120 steps, and lost 12% of its time waiting for "
        "rank 1.",
        "Longest pause 8 s. The node's memory use, by all programs, peaked at 3 GiB of 16 GiB. "
        "No incidents.",
    ]


def test_the_last_line_is_the_hang_and_not_a_later_warning():
    incidents = [
        incident("deadlock", "divergent_call", "killed"),
        incident("memory", "growth", "ended", None),
    ]
    assert closing_lines([ended(*incidents)])[-1] == (
        "Deadlock of rank 1 at train.py:47, ended by --kill-on. Cause: ranks made different calls "
        "[divergent_call]. The fault is in the job's code. A retry will not help until something "
        "is changed. Report: hangwatch incidents id-deadlock"
    )


def test_a_stall_that_recovered_is_not_given_as_the_reason_for_a_death():
    incidents = [incident("stall", "io", "recovered"), incident("death", "exit", "ended")]
    assert hang_sentence(incidents) is None
    assert closing_lines([ended(*incidents)])[-1].startswith("Death of rank 1")
