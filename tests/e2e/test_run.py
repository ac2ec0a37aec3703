"""`hangwatch run` is invisible to its job, whatever happens to hangwatch."""

import json
import os
import pty
import signal
import sys

import psutil
import pytest

from support.cluster import marked, verdict, wait_for

pytestmark = pytest.mark.mostly_waits

RUN = ("hangwatch", "run", "--")


def watcher_of(process):
    """It is forked, so it has its parent's command line."""
    parent = psutil.Process(process.pid)
    return next(child for child in parent.children() if child.cmdline() == parent.cmdline())


@pytest.mark.parametrize(("script", "code"), [("exit 7", 7), ("kill -SEGV $$", -signal.SIGSEGV)])
def test_streams_and_exit_code_pass_through(cluster, script, code):
    done = cluster.run(*RUN, "sh", "-c", f"cat; echo oops >&2; {script}", input="from stdin")
    assert (done.returncode, done.stdout) == (code, "from stdin")
    assert done.stderr.startswith("oops\n")


def test_the_job_gets_the_users_environment_and_signal_settings(cluster):
    look = ["sh", "-c", "env | sort; grep -E '^Sig(Blk|Ign)' /proc/self/status"]
    assert cluster.run("hangwatch", "run", "--no-probe", *look).stdout == cluster.run(*look).stdout


SIGNAL_SETTINGS = ("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status")


@pytest.mark.parametrize("ignored", ["PIPE", "XFSZ HUP INT TERM"])
def test_signals_that_the_shell_ignores_stay_ignored(cluster, ignored):
    shell = ("sh", "-c", f"trap '' {ignored}; \"$@\"; exit", "sh")
    alone = cluster.run(*shell, *SIGNAL_SETTINGS).stdout
    assert alone != cluster.run(*SIGNAL_SETTINGS).stdout
    assert cluster.run(*shell, *RUN, *SIGNAL_SETTINGS).stdout == alone


def test_an_ignored_sigchld_and_blocked_signals_reach_the_job(cluster):
    def prepare():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGPIPE])

    watched = cluster.run(*RUN, *SIGNAL_SETTINGS, preexec_fn=prepare)
    assert watched.stdout == cluster.run(*SIGNAL_SETTINGS, preexec_fn=prepare).stdout
    assert watched.returncode == 0


@pytest.mark.parametrize(("contents", "code"), [(b"exit $1\n", 7), (b"\x7fELF\0\0\0", 126)])
def test_a_file_that_the_kernel_cannot_run_is_left_to_the_shell(cluster, contents, code):
    (cluster.folder / "job").write_bytes(contents)
    (cluster.folder / "job").chmod(0o755)
    assert cluster.run(*RUN, "./job", 7).returncode == code


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGRTMIN + 1])
def test_signals_are_passed_on(cluster, number):
    script = (
        f"trap 'echo caught' {number:d}; trap 'exit 5' TERM; echo ready; while :; do sleep "
        "0.1; done"
    )
    job = cluster.start(*RUN, "sh", "-c", script)
    wait_for(lambda: "ready" in job.log)
    job.send_signal(number)
    wait_for(lambda: "caught" in job.log)
    job.terminate()
    assert job.wait(30) == 5


def test_a_closed_stdin_stays_closed_and_breaks_nothing(cluster):
    done = cluster.run("sh", "-c", 'exec "$@" <&-', "-", *RUN, "test", "!", "-e", "/dev/stdin")
    assert done.returncode == 0
    assert "unwatched" not in done.stderr


def test_ctrl_c_reaches_the_job_once(cluster):
    script = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('ready', flush=True);"
        "signal.sigwait([2]); raise SystemExit(10 + bool(signal.sigtimedwait([2], 0.5)))"
    )
    keyboard, terminal = pty.openpty()
    take_terminal = ["sh", "-c", 'exec "$@" <"$0"', os.ttyname(terminal)]
    job = cluster.start(*take_terminal, *RUN, sys.executable, "-c", script)
    wait_for(lambda: "ready" in job.log)
    os.write(keyboard, b"\x03")
    assert job.wait(30) == 10
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.heavy)]
)
def test_the_job_outlives_the_watcher(cluster, how):
    job = cluster.lockstep(under=RUN)
    cluster.training()
    watcher_of(job.process).send_signal(how)
    job.order(0, "finish")
    assert job.process.wait(60) == 0
    assert "Traceback" not in job.process.log


def test_the_job_and_its_watcher_outlive_the_supervisor(cluster):
    job = cluster.lockstep(under=RUN)
    cluster.training()
    job.process.kill()
    job.order(2, "exit 3")
    assert verdict(cluster.incident()) == ("death", "exit", [2])


def test_the_line_in_a_stuck_forked_child_is_named(cluster):
    job = cluster.lockstep(2, under=["hangwatch", "run", "--stall-after=6", "--"])
    job.order(1, "worker stuck")
    incident = cluster.incident()
    assert verdict(incident) == ("stall", "child", [1])
    assert [incident["culprits"][0]["line"]] == marked("lockstep.py", "worker")


def test_a_cancelled_job_is_no_incident(cluster):
    job = cluster.lockstep(under=RUN)
    cluster.training()
    job.process.terminate()
    assert job.process.wait(30) == 1
    assert cluster.incidents() == []


def test_an_unusable_state_folder_does_not_stop_the_report(cluster):
    (cluster.folder / "file").touch()
    job = cluster.lockstep(under=["hangwatch", "run", "--state-dir", "file/state", "--"])
    job.order(1, "diverge")
    wait_for(lambda: "DEADLOCK" in job.process.log)
    assert "cannot save incidents" in job.process.log
    assert "Saved:" not in job.process.log


@pytest.mark.heavy
def test_one_line_serves_every_node_and_a_lone_node_prints_it(cluster):
    def start(rank, *options):
        env = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        rank_code = [sys.executable, "-c", "import time; time.sleep(100)"]
        return cluster.start("hangwatch", "run", *options, "--", *rank_code, env=env)

    def status():
        return cluster.run("hangwatch", "status", "--json", "--coordinator", cluster.address).stdout

    alone = start(0)
    together = [start(rank, "--coordinator", cluster.address, "--serve") for rank in (0, 1)]
    wait_for(
        lambda: [len(job["ranks"]) for job in json.loads(status() or "{}").get("jobs", [])] == [2]
    )
    wait_for(lambda: "--serve" in alone.log)
    assert f"hangwatch run --coordinator {os.uname().nodename}:7471 --serve --" in alone.log
    wait_for(lambda: "watching this node's 1 of 2 ranks" in together[0].log)
    assert [len(job.log.splitlines()) for job in together] == [1, 0]
    assert sorted(len(job["ranks"]) for job in cluster.jobs()) == [1, 2]


def test_native_stacks_and_kills_need_the_agents_own_permission(cluster):
    coordinator = cluster.coordinator("--kill-on=deadlock", "--kill-after=0")
    guarded, exposed = cluster.lockstep(2), cluster.lockstep(2)
    cluster.agent(guarded.process.pid, "--node=guarded", "--no-source")
    cluster.agent(exposed.process.pid, "--node=exposed", "--allow-native", "--allow-kill")
    cluster.training(jobs=2)
    dumps = json.loads(cluster.run("hangwatch", "dump", "--native", "--json").stdout)["jobs"]
    refused, native = sorted(dumps, key=lambda dump: not dump["notes"])
    assert "No native stacks from guarded" in refused["notes"][0]
    assert all(".so" not in f["file"] and "source" not in f for f in refused["groups"][0]["frames"])
    assert any(".so" in frame["file"] for frame in native["groups"][0]["frames"])

    guarded.order(1, "diverge")
    wait_for(lambda: "lack --allow-kill" in coordinator.log)
    exposed.order(1, "diverge")
    assert exposed.process.wait(45) == 1
    assert guarded.process.poll() is None


@pytest.mark.heavy
def test_the_demo_catches_its_deadlock_and_cleans_up(cluster):
    done = cluster.run("hangwatch", "demo", "--no-torch", env={"TMPDIR": str(cluster.folder)})
    assert done.returncode == 0, done.stderr
    assert "DEADLOCK  train.py (3 ranks)" in done.stdout
    assert "Only rank 1 is inside `if loss > 100`" in done.stdout
    assert list(cluster.folder.iterdir()) == []
    commands = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
    assert not any(str(cluster.folder) in command for command in commands)


@pytest.mark.parametrize("name", [" ", "n" * 101])
def test_a_name_that_is_empty_or_too_long_is_refused_before_the_job_starts(cluster, name):
    done = cluster.run("hangwatch", "run", "--name", name, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (2, "")
    assert "a name has from 1 to 100 characters" in done.stderr
