"""What `hangwatch analyze` concludes from a job's log."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hangwatch.local_source import LocalSource
from hangwatch_coordinator.offline.analysis import analyze
from support.analyzing import analyzed, incidents_in, verdict, words
from support.saved_dumps import write
from support.saved_logs import HEALTHY, LOGS, VERDICTS, log, prefixed, raised

HANGWATCH = Path(sys.executable).with_name("hangwatch")


def test_those_who_time_out_are_victims_whatever_torchrun_calls_the_root_cause():
    [document] = incidents_in(LOGS / "torchrun_timeout.log")
    assert document["summary"] == (
        "Rank 1 (pid 28741) probably never arrived. Ranks 0,2 timed out in all_reduce at "
        "failing_job.py:35, and are only victims."
    )


def test_a_bare_sigkill_is_not_called_an_oom_kill_until_the_kernel_says_so():
    [bare] = incidents_in(LOGS / "torchrun_oom.log")
    assert "does not show who sent the signal" in words(bare)
    assert "sudo dmesg -T | grep -i 'killed process'" in bare["next"][0]
    [told] = incidents_in(LOGS / "torchrun_oom.log", LOGS / "dmesg.log")
    assert verdict(told) == ("death", "oom_kill", [(1, None)])
    assert "python (pid 4622), which held 1 GiB" in words(told)


def test_the_kill_of_another_process_is_not_taken_for_the_ranks(tmp_path):
    kernel = log("dmesg").replace("4622", "77")
    document = analyzed(tmp_path, {"job": log("torchrun_oom"), "dmesg": kernel})
    assert document["cause"] == "signal"
    assert "That is not this pid" in words(document)


@pytest.mark.parametrize("task", ["task 1: Killed", "task 0: Out Of Memory"])
def test_slurms_oom_lines_name_the_cause_but_not_the_rank(tmp_path, task):
    detected = "slurmstepd: error: Detected 1 oom_kill event in StepId=3.0.\n"
    text = log("slurm_oom").replace("task 1: Killed", task).replace("tasks 0,2", "task 2")
    assert verdict(analyzed(tmp_path, {"job": text + detected})) == (
        "death",
        "oom_kill",
        [(1, None)],
    )


def test_a_time_limit_blames_no_rank(tmp_path):
    text = log("slurm_cancelled").replace(":51 ***", ":51 DUE TO TIME LIMIT ***")
    document = analyzed(tmp_path, {"job": text})
    assert document["summary"].startswith("Slurm ended the job at its time limit. No rank had")
    assert document["culprits"] == []


def test_each_restart_is_an_incident():
    first, second = incidents_in(LOGS / "torchrun_restarts.log")
    assert (first["attempt"], verdict(first)) == (0, ("death", "exit", [(1, 16)]))
    assert (second["attempt"], verdict(second)) == (1, ("death", "exit", [(1, 50)]))


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_jobs_are_kept_apart_in_one_file_and_in_one_folder(tmp_path, launcher):
    names = [f"{launcher}_{fault}" for fault in ("timeout", "exception", "oom", "segfault")]
    expected = [VERDICTS[name] for name in names]
    write(tmp_path, {"all": "".join(map(log, names))})
    assert list(map(verdict, incidents_in(tmp_path / "all"))) == expected
    assert list(map(verdict, incidents_in(*(LOGS / f"{name}.log" for name in names)))) == expected


def test_of_many_restarts_the_first_and_the_last_are_kept(tmp_path):
    found = incidents_in(write(tmp_path, {"job": log("slurm_exception") * 40}))
    assert [document["attempt"] for document in found] == [0, 36, 37, 38, 39]


def test_a_file_for_each_rank_and_a_copy_of_the_whole_are_one_job(tmp_path):
    lines = log("torchrun_exception").splitlines(keepends=True)
    contents = {f"{n}.err": "".join(t for t in lines if f"[rank{n}]" in t) for n in range(3)}
    assert verdict(analyzed(tmp_path, contents)) == VERDICTS["torchrun_exception"]
    assert verdict(analyzed(tmp_path, {"all": "".join(lines)})) == VERDICTS["torchrun_exception"]


def test_interleaved_tracebacks_are_told_apart_by_any_label(tmp_path):
    lines = re.sub(r"\[rank\d\]: ", "", log("slurm_exception")).splitlines(keepends=True)
    columns = [[line for line in lines if line.startswith(f"{n}: ")] for n in range(3)]
    mixed = "".join(line for _, line in sorted(p for c in columns for p in enumerate(c)))
    assert verdict(analyzed(tmp_path, {"job": mixed})) == VERDICTS["slurm_exception"]


def test_a_traceback_without_a_rank_is_given_none(tmp_path):
    text = re.sub(r"(?m)^\d: \[rank\d\]: |^srun.*\n", "", log("slurm_exception"))
    document = analyzed(tmp_path, {"job": text})
    assert verdict(document) == ("death", "exit", [])
    assert "at failing_job.py:16. The input does not give its rank. ValueError" in words(document)


def test_the_log_of_the_victims_alone_says_that_the_failure_is_elsewhere(tmp_path):
    text = "".join(re.findall(r"\[rank0\].*\n", log("torchrun_exception")))
    document = analyzed(tmp_path, {"job": text})
    assert verdict(document) == ("death", "unknown", [])
    assert document["summary"].startswith("The first failure is not in the input. Rank 0 lost")


@pytest.mark.parametrize(
    "error", ["ConnectionResetError: Connection reset by peer", "requests.ReadTimeout: timed out"]
)
def test_a_failed_download_is_the_ranks_own_failure(tmp_path, error):
    text = raised(1, error) + log("slurm_timeout")
    assert verdict(analyzed(tmp_path, {"job": text})) == ("death", "exit", [(1, 7)])


def test_an_error_after_the_timeout_is_not_the_first_failure(tmp_path):
    text = log("slurm_timeout").partition("srun:")[0] + raised(1, "OSError: the folder is gone")
    document = analyzed(tmp_path, {"job": text})
    assert verdict(document) == ("stall", "unknown", [(1, None)])
    assert "Afterwards, rank 1 raised OSError" in words(document)


def test_ranks_that_fail_alike_or_in_no_known_order_are_all_named(tmp_path):
    alike = analyzed(tmp_path, {"a": "".join(raised(n, "KeyError: 'lr'") for n in range(3))})
    assert verdict(alike) == ("death", "exit", [(0, 7), (1, 7), (2, 7)])
    apart = analyzed(tmp_path, {"a": raised(0, "KeyError: 'lr'"), "b": raised(1, "OSError", 9)})
    assert (verdict(apart)[2], apart["confidence"]) == ([(0, 7), (1, 9)], "undecided")


def test_a_killed_worker_is_the_failure(tmp_path):
    error = "RuntimeError: DataLoader worker (pid 4622) is killed by signal: Killed. "
    document = analyzed(tmp_path, {"job": raised(2, error), "dmesg": log("dmesg")})
    assert document["cause"] == "oom_kill"
    assert "DataLoader worker 4622 of rank 2" in document["summary"]


def test_secrets_in_a_traceback_are_masked(tmp_path):
    text = raised(0, "OSError: 401 for https://bob:hunter2x@example.com/m")
    text = text.replace("work()", 'login(api_key="hunter2x")')
    assert "hunter2x" not in json.dumps(analyzed(tmp_path, {"job": text}))


@pytest.mark.parametrize("line", ['sign_in("admin", "correct horse")', "go()  # correct horse"])
def test_a_tracebacks_lines_show_only_harmless_literals(tmp_path, line):
    said = "correct horse" if "sign_in" in line else "it"
    text = raised(0, f"OSError: {said} was refused").replace("work()", line)
    document = json.dumps(analyzed(tmp_path, {"job": text}), ensure_ascii=False)
    assert "horse" not in document and line.partition("(")[0] + "(" in document


def test_faulthandlers_stack_shows_where_the_absent_rank_was(tmp_path):
    stack = (
        "Timeout (0:05:00)!\nThread 0x00007f5ade85db80 (most recent call first):\n"
        '  File "/usr/lib/python3.11/threading.py", line 327 in wait\n'
        '  File "/usr/lib/python3.11/queue.py", line 171 in get\n'
        '  File "/job/failing_job.py", line 22 in load_batch\n'
        '  File "/job/failing_job.py", line 54 in <module>\n'
    )
    text = log("slurm_timeout").replace("[rank", prefixed("1: ")(stack) + "[rank", 1)
    assert verdict(analyzed(tmp_path, {"job": text})) == ("stall", "lock", [(1, 22)])


def test_a_log_without_a_failure_says_what_was_looked_for(tmp_path):
    path = write(tmp_path, {"job": HEALTHY}) / "job"
    found = analyze([path], LocalSource())
    assert (found["incidents"], found["nothing_found"]["lines"]) == ([], 5)
    done = subprocess.run(
        [HANGWATCH, "analyze", "-"], input=HEALTHY, capture_output=True, text=True
    )
    assert done.stdout.startswith("NOTHING FOUND  in 5 lines of 1 file\n\nLooked for:\n  timeouts")
    assert "1 traceback seemed to be caught and logged." in done.stdout


@pytest.mark.parametrize(
    "text",
    [
        'Call stack:\n  File "t.py", line 3, in <module>\n    main()\nTrainLoss: 0.3\n',
        raised(None, "OSError") + "step 1\n" * 2000,
        raised(0, "OSError").replace("<module>", "retry"),
        "[rank0]: NCCL watchdog thread started, TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: 480\n",
    ],
    ids=range(4),
)
def test_what_a_healthy_job_prints_is_no_failure(tmp_path, text):
    assert incidents_in(write(tmp_path, {"job": text})) == []


def test_restarts_hours_apart_keep_each_traceback_with_its_exit(tmp_path):
    ended = (
        "E1225 {}:00:00.1 44 api.py:9] failed (exitcode: 1) local_rank: {} (pid: {}) of binary\n"
    )
    text = "".join(
        raised(n, "OSError", 7 + n) * 2 + ended.format(10 + n, n, 50 + n) for n in (0, 1)
    )
    found = incidents_in(write(tmp_path, {"job": text}))
    assert [verdict(document)[2] for document in found] == [[(0, 7)], [(1, 8)]]


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        (
            "[rank: 1] Child process with PID 9 terminated with code -11. Forcefully terminating",
            [1],
        ),
        ("mpirun noticed that process rank 1 with PID 0 on node n1 exited on signal 11 (S).", [1]),
        ("spawn.ProcessExitedException: process 1 terminated with signal SIGSEGV", [1]),
        ("[ERROR] [launch.py:321] ['python', 'train.py'] exits with return code = -11", []),
    ],
)
def test_other_launchers_report_the_exit_too(tmp_path, line, ranks):
    text = log("slurm_segfault").partition("srun:")[0] + line
    document = analyzed(tmp_path, {"job": text})
    assert verdict(document) == ("death", "signal", [(rank, 18) for rank in ranks])
