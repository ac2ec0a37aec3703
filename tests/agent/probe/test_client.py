"""How agents find a probe, and who may talk to it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from hangwatch_agent.linux import procfs
from hangwatch_agent.probe import descriptors
from hangwatch_agent.probe.client import Question
from hangwatch_agent.probe.launch import SITE, probe_variables
from support.paths import TESTS
from support.probes import answer, link_to, probed, resume
from support.programs import NOBODY, needs_root, until

WAITS = "print('ready'); input()"


def test_agents_come_and_go_and_are_answered_together(python, start):
    child = start(WAITS, python=python, env=probed())
    first, second = link_to(child.pid), link_to(child.pid)
    assert answer(first).record.groups == answer(second).record.groups == []
    first.hang_up()
    until(lambda: not first.is_connected)
    assert answer(second).record and answer(link_to(child.pid)).record


def test_a_process_without_a_probe_has_no_link(start):
    assert not link_to(start(WAITS).pid).is_connected


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param("m = sys.modules; m['torch._C'] = m[C10D] = os", id="torch without the API"),
        pytest.param("import socket; socket.setdefaulttimeout(0.001)", id="default timeout"),
        pytest.param("os.fork() and os.wait() or sys.exit()", id="a fork has exited"),
        pytest.param("sys.argv[1:] or os.execv(EXE, [EXE, '-u', __file__, '2'])", id="exec"),
    ],
)
def test_the_probe_keeps_answering_with_what_it_has(python, start, setup):
    source = f"""
        import os, sys; EXE, C10D = sys.executable, "torch.distributed.distributed_c10d"
        {setup}
        print("ready"); input()
    """
    child = start(source, python=python, env=probed(), stderr=subprocess.PIPE)
    link = link_to(child.pid)
    link.follow()
    for _ in range(3):
        assert not answer(link).record.has_calls
    assert (link.facts.identity, link.facts.counts) == (None, None)
    assert child.communicate("\n") == ("", "")


def test_only_globals_that_are_named_like_a_step_leave_the_process(python, start):
    source = "step, i, pin, max_step, it, epoch = 7, -1, 1234, 9, 'x', True; " + WAITS
    link = link_to(start(source, python=python, env=probed()).pid)
    link.ask(Question.PROGRESS)
    assert {step.name: step.value for step in until(lambda: link.facts.steps)} == {
        "step": 7,
        "i": -1,
    }


def answers_agent(pid, *prefix):
    """Return whether the probe answers an agent that is started through the command `prefix`."""
    source = f"""if True:
        import runpy, select
        link = runpy.run_path({descriptors.__file__!r})["connect"]({pid})
        print(bool(link and select.select([link], [], [], 20)[0] and link.recv(100)))
    """
    return subprocess.check_output([*prefix, sys.executable, "-c", source]) == b"True\n"


@needs_root
def test_another_user_cannot_reach_the_probe(start):
    child = start(WAITS, env=probed())
    assert answers_agent(child.pid)
    assert not answers_agent(child.pid, *as_nobody_with("CAP_DAC_READ_SEARCH"))


@needs_root
def test_the_probe_answers_the_agent_as_its_systemd_unit_runs_it(start):
    unit = (TESTS.parent / "deploy/systemd/hangwatch-agent.service").read_text()
    capabilities = re.search(r"^AmbientCapabilities=(.*)", unit, re.MULTILINE)[1].split()
    assert answers_agent(start(WAITS, env=probed()).pid, *as_nobody_with(*capabilities))


def as_nobody_with(*capabilities):
    granted = ",".join(["-all", *(name.lower().replace("cap_", "+") for name in capabilities)])
    return [
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs"),
        *(f"--{kind}={granted}" for kind in ("inh-caps", "ambient-caps", "bounding-set")),
    ]


@needs_root
def test_a_probe_in_a_user_namespace_answers_a_root_agent(start):
    if subprocess.run(["unshare", "-U", "true"]).returncode:
        pytest.skip("namespaces cannot be made here")
    source = """
        import ctypes, os, sys
        sys.path.append(sys.argv[1])
        import hangwatch_probe  # While it may still read it.
        libc, new_user_namespace, set_dumpable = ctypes.CDLL(None), 0x10000000, 4
        os.setgid(1000); os.setuid(1000); libc.prctl(set_dumpable, 1, 0, 0, 0)
        assert libc.unshare(new_user_namespace) == 0
        # As under enroot, only the job's own user has an id in there.
        for name, text in ("setgroups", "deny"), ("uid_map", "0 1000 1"), ("gid_map", "0 1000 1"):
            with open(f"/proc/self/{name}", "w") as file: file.write(text)
        hangwatch_probe.install()
        print("ready"); input()
    """
    assert answer(link_to(start(source, SITE).pid)).record


def test_a_descriptor_that_only_looks_like_the_probes_is_not_used(start, tmp_path):
    source = """
        import os, socket, sys
        os.chdir(sys.argv[1])
        os.dup2(os.open("hangwatch-probe-exit", os.O_CREAT), 200)
        listener = socket.socket(socket.AF_UNIX); listener.bind("hangwatch-probe-socket")
        listener.listen(); os.dup2(os.open("hangwatch-probe-socket", os.O_PATH), 201)
        print("ready"); input()
    """
    pid = start(source, tmp_path).pid
    assert (descriptors.connect(pid), descriptors.open_exit_file(pid)) == (None, None)


@needs_root
def test_a_probe_is_reached_in_a_container(start):
    source = f"""
        import os, sys
        inner = "mount -t tmpfs tmpfs /dev/shm && exec {sys.executable} -uc \\"{WAITS}\\""
        os.execvp("unshare", ["unshare", "-npmf", "--mount-proc", "sh", "-c", inner])
    """
    if not shutil.which("unshare") or subprocess.run(["unshare", "-npmf", "true"]).returncode:
        pytest.skip("namespaces cannot be made here")
    outer = start(source, env=probed())
    (pid,) = subprocess.check_output(["pgrep", "-P", str(outer.pid)]).split()
    assert answer(link_to(int(pid))).record


def test_a_probe_that_floods_is_dropped_with_a_reason(start):
    source = """
        import os, time
        print("ready"); input()
        link = max(map(int, filter(lambda n: os.path.exists(f"/proc/self/fd/{n}") and
            os.readlink(f"/proc/self/fd/{n}").startswith("socket:"), os.listdir("/proc/self/fd"))))
        os.set_blocking(link, True); os.write(link, bytes(8 << 20)); time.sleep(60)
    """
    child = start(source, env=probed(), stderr=subprocess.DEVNULL)
    link = link_to(child.pid)
    until(link.has_answered.is_set)
    resume(child)
    until(lambda: not link.is_connected)
    assert link.facts.answer.error == "the record is over the limit of 4 MiB"


def test_the_users_own_settings_are_kept():
    assert probe_variables({"PYTHONPATH": "a::b", "TORCH_FR_BUFFER_SIZE": "0"}) == {
        "PYTHONPATH": f"{SITE}:a::b"
    }


def test_evaluating_env_twice_changes_nothing():
    program = os.path.join(os.path.dirname(sys.executable), "hangwatch")
    show = 'eval "$("$0" env)"; printenv PYTHONPATH'
    command = ["sh", "-c", f"{show}; {show}", program]
    output = subprocess.check_output(command, env={"PYTHONPATH": "it's $HOME"}, text=True)
    assert output == f"{SITE}:it's $HOME\n" * 2


UNDER_YAMA = """
    import ctypes, os, sys, types
    admitted, exists = [], os.path.exists
    os.path.exists = lambda path: path == "/proc/sys/kernel/yama" or exists(path)
    def prctl(_, pid, *rest): admitted.append(pid)
    ctypes.CDLL = lambda _: types.SimpleNamespace(prctl=prctl)
    sys.path.append(sys.argv[1])
    import hangwatch_probe; hangwatch_probe.install()
    print("ready"); input(); print(admitted)
"""


@pytest.mark.parametrize("watcher", ["none", "living", "ended"])
def test_yama_is_told_to_admit_a_living_watcher_and_never_whoever_connects(start, watcher):
    process = start(WAITS)
    name = f"{process.pid}:{procfs.stat(process.pid).start_ticks}"
    if watcher == "ended":
        process.communicate("\n")
    variables = {} if watcher == "none" else {"HANGWATCH_PROBE": name}
    child = start(UNDER_YAMA, SITE, env=os.environ | variables)
    answer(link_to(child.pid))
    assert child.communicate("\n")[0] == f"{[process.pid] if watcher == 'living' else []}\n"
