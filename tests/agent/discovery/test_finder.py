"""Which processes are ranks, among small real ones."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.discovery import inspection
from hangwatch_agent.discovery.finder import RankFinder
from hangwatch_agent.discovery.inspection import inspect
from hangwatch_agent.linux import procfs
from hangwatch_agent.tracking.collectors import Collectors, Settings
from hangwatch_agent.tracking.node import Node
from support.probes import link_to, probed

# Every program says that it is ready, runs the commands in its arguments, and stays.
PROGRAM = """
import os, signal, subprocess, sys
for command in sys.argv[1:]:
    if command == "fork":
        if os.fork() == 0:
            break
    elif command == "fork-into-group":
        if os.fork() == 0:
            open("/proc/self/comm", "w").write("pt_gloo_runloop")
            break
    elif command == "group":  # The name that torch gives to a process group's thread.
        open("/proc/self/comm", "w").write("pt_gloo_runloop")
    else:
        subprocess.Popen(command, shell=True)
os.write(1, f"{os.path.basename(sys.argv[0])} {os.getpid()}\\n".encode())
signal.pause()
"""
NAMESPACE = "unshare --user --map-root-user --pid --fork --mount-proc"


class Shell:
    """Runs commands in which `py NAME` starts PROGRAM under that name."""

    def __init__(self, folder):
        folder.joinpath("program").write_text(PROGRAM)
        folder.joinpath("py").write_text(
            f'#!/bin/sh\n[ -e "$1" ] || ln -sf {folder}/program "$1"\n'
            f'exec {sys.executable} -S "$@"\n'
        )
        folder.joinpath("py").chmod(0o755)
        self.process = subprocess.Popen(
            ["sh"],
            cwd=folder,
            env={"PATH": f"{folder}:{os.defpath}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def start(self, command, programs=1):
        """The pid of each program, by name."""
        print(f"{command} &", file=self.process.stdin, flush=True)
        said = [self.process.stdout.readline().split() for _ in range(programs)]
        return {name: int(pid) for name, pid in said}

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        print(f"wait {pid}; echo", file=self.process.stdin, flush=True)
        self.process.stdout.readline()


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    with shell.process:
        yield shell
        os.killpg(shell.process.pid, signal.SIGKILL)


class Search:
    def __init__(self, shell):
        self.finder = RankFinder(ReaderPool(), shell.process.pid, lambda pid: None)
        self._now = time.monotonic()

    def seats(self):
        self._now += 20  # Long enough for every process to be due another look.
        self.finder.refresh(self._now)
        return {pid: (role.rank, role.world_size) for pid, role in self.finder.roles.items()}


def seat(rank, size, port=29500, attempt=0):
    return (
        f"RANK={rank} WORLD_SIZE={size} MASTER_ADDR=127.0.0.1 MASTER_PORT={port} "
        f"TORCHELASTIC_RESTART_COUNT={attempt}"
    )


def require_namespaces():
    if subprocess.run(f"{NAMESPACE} true", shell=True, capture_output=True).returncode:
        pytest.skip("this user may not make a PID namespace")


def test_shells_launchers_and_children_are_not_ranks(shell):
    rank = f"{seat(1, 2)} sh -c \\\"py train.py 'py upload.py'; :\\\""
    pids = shell.start(f'{seat(0, 1)} py torchrun "{rank}"', 3)
    assert Search(shell).seats() == {pids["train.py"]: (1, 2)}


def test_a_forked_worker_is_no_rank(shell):
    shell.start(f"{seat(0, 1)} py train.py fork", 2)
    [rank] = psutil.Process(shell.process.pid).children()
    assert Search(shell).seats() == {rank.pid: (0, 1)}


def test_the_forks_of_a_notebooks_kernel_are_ranks_once_they_make_a_group(shell, tmp_path):
    (tmp_path / "ipykernel_launcher.py").write_text(PROGRAM)
    forks = "fork-into-group fork-into-group fork"
    shell.start(f"{sys.executable} -S -m ipykernel_launcher {forks}", 4)
    [kernel] = psutil.Process(shell.process.pid).children()
    first, second = sorted(child.pid for child in kernel.children() if "gloo" in child.name())
    assert Search(shell).seats() == {first: (0, 2), second: (1, 2)}


@pytest.mark.parametrize(
    ("program", "is_helper"),
    [
        ("compile_worker/__main__.py", True),
        ("bin/wandb", True),
        ("bin/jupyter-lab", True),
        ("bin/pip3", True),
        ("ray/_private/workers/default_worker.py", True),
        ("wandb_sweep.py", False),
        ("jupyter_export.py", False),
        ("pipeline.py", False),
    ],
)
def test_well_known_tools_are_no_ranks_and_scripts_named_after_them_are(
    shell, tmp_path, program, is_helper
):
    (tmp_path / program).parent.mkdir(parents=True, exist_ok=True)
    path = tmp_path / program if is_helper else program
    [pid] = shell.start(f"{seat(0, 1)} py {path}").values()
    assert inspect(pid, procfs.stat(pid), None).is_helper == is_helper
    assert list(Search(shell).seats()) == ([] if is_helper else [pid])


def test_a_child_that_outlives_its_rank_does_not_take_its_place(shell):
    pids, search = shell.start(f"{seat(0, 1)} py train.py 'py upload.py'", 2), Search(shell)
    assert search.seats() == {pids["train.py"]: (0, 1)}
    shell.kill(pids["train.py"])
    assert search.seats() == {}


def test_a_wrapper_that_outlives_its_rank_does_not_take_its_place(shell):
    pids = shell.start(f"{seat(0, 1)} py wrapper.py 'py train.py group; :'", 2)
    search = Search(shell)
    assert search.seats() == {pids["train.py"]: (0, 1)}
    rank = psutil.Process(pids["train.py"])
    rank.kill()
    rank.wait(10)
    assert search.seats() == {}


def jobs(node):
    node.take_news()
    node.observe(time.monotonic())
    found = [{n: rank.pid for n, rank in job.ranks.items()} for job in node.jobs]
    return sorted(found, key=lambda job: job[0])


def test_jobs_on_one_node_stay_apart_and_so_do_restarts(shell):
    def job(**options):
        return {n: shell.start(f"{seat(n, 2, **options)} py t.py")["t.py"] for n in range(2)}

    collectors = Collectors(Settings("node", shell.process.pid), lambda: None)
    with contextlib.closing(collectors.gpus):
        node, first, other = Node(collectors), job(port=1), job(port=2)
        assert jobs(node) == sorted([first, other], key=lambda job: job[0])
        for pid in first.values():
            shell.kill(pid)
        again = job(port=1)
        assert jobs(node) == sorted([first, other, again], key=lambda job: job[0])


def test_ranks_in_another_pid_namespace_have_the_pids_that_the_agent_sees(shell):
    require_namespaces()
    assert shell.start(f"{seat(0, 1)} {NAMESPACE} py train.py") == {"train.py": 1}
    [_, rank] = psutil.Process(shell.process.pid).children(recursive=True)
    assert Search(shell).seats() == {rank.pid: (0, 1)}


REUSE = """
import os, subprocess, sys, time
from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.discovery import inspection
from hangwatch_agent.discovery.finder import RankFinder

finder = RankFinder(ReaderPool(), None, lambda pid: None)
for rank in "01":
    with open("/proc/sys/kernel/ns_last_pid", "w") as last:
        last.write("499")
    command = [sys.executable, "-S", sys.argv[1], "group"]
    env = {"RANK": rank, "WORLD_SIZE": "2"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        finder.refresh(time.monotonic())
        print({pid: role.rank for pid, role in finder.roles.items()})
        child.kill()
    time.sleep(0.02)  # Start times are told apart in ticks of 10 ms.
"""


def test_a_pid_that_is_reused_between_two_looks_is_a_new_rank(tmp_path):
    require_namespaces()
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [*NAMESPACE.split(), sys.executable, "-c", REUSE, tmp_path / "train.py"]
    assert subprocess.check_output(command, text=True).splitlines() == ["{500: 0}", "{500: 1}"]


def test_replicas_are_told_apart_in_whatever_order_their_workers_get_their_titles(shell):
    search, pids = Search(shell), {}
    for batch in (["DP0_TP0", "DP1_TP1"], ["DP1_TP0", "DP0_TP1"]):
        for name in batch:
            command = f"exec -a sglang::scheduler_{name} {os.path.realpath(sys.executable)} program"
            pids[name] = shell.start(f"bash -c '{command}'")["program"]
        for _ in range(3):
            search.seats()
    heads = {name: search.finder.roles[pid].launcher for name, pid in pids.items()}
    assert heads["DP0_TP0"] is heads["DP0_TP1"] is not heads["DP1_TP0"] is heads["DP1_TP1"]


def test_the_rank_on_a_stack_is_read_by_the_probe_where_py_spy_cannot(start, monkeypatch):
    monkeypatch.setenv("HANGWATCH_PY_SPY", "false")
    monkeypatch.setattr(inspection, "_PROBE_ANSWER_S", 20)
    child = start("(lambda rank, world_size: print('ready') or input())(5, 8)", env=probed())
    hints = inspection.read_hints(child.pid, link_to(child.pid))
    assert (hints.rank, hints.world_size) == (5, 8)
