"""Starts programs with the probe, and asks it questions."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from hangwatch_agent.linux import procfs
from hangwatch_agent.probe.client import ProbeClient, Question
from hangwatch_agent.probe.launch import probe_variables
from support.programs import until

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ENVIRONMENTS = Path(os.environ.get("HANGWATCH_TEST_ENVS") or CACHE / "hangwatch-test-envs")

TORCH_TABLES = """
import json, os, pickle, sys, time, types
class Group:
    __module__, sequence = "torch.distributed", 5
    def _get_sequence_number_for_group(self): return self.sequence
group, status, space = Group(), [5, 3], types.SimpleNamespace
def dump_status(with_entries, only_active):
    assert not with_entries
    keys = "last_enqueued_collective", "last_completed_collective"
    return json.dumps({"pg_status": {"0": dict(zip(keys, map(str, status)))}}).encode()
world = space(pg_names={group: "0"}, pg_group_ranks={group: {0: 0}}, pg_map={group: ("nccl", 0)})
bindings = space(_dump_nccl_trace_json=dump_status, _dump_nccl_trace=lambda: dump())
sys.modules.update({
    "torch": space(), "torch._C": space(_distributed_c10d=bindings),
    "torch.distributed.distributed_c10d": space(_world=world, is_initialized=lambda: True),
})
"""
"""The start of a program that has only the tables that the probe reads of torch.

It is for counts and dumps that a test dictates, damaged ones too. It must define `dump`.
"""


def find_python(version):
    if version == "ours":
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [
        *ENVIRONMENTS.glob(f"conda-python{version}/bin/python{version}"),
        *ENVIRONMENTS.glob(f"*/bin/python{version}"),
        *pyenv.glob(f"versions/*/bin/python{version}"),
        *Path("/usr/bin").glob(f"python{version}"),
    ]
    if not found:
        pytest.skip(f"no Python {version}; `.ci/other-pythons` provides the oldest and newest")
    return found[0]


def heavy(*versions):
    """Return these versions of Python as parameters that the default suite leaves out."""
    marks = (pytest.mark.heavy, pytest.mark.other_python)
    return [pytest.param(version, marks=marks) for version in versions]


def probed(**variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
    return environment | probe_variables(environment)


def outcome(python, source, environment, *prefix):
    command = [*prefix, python, "-W", "default", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout, done.stderr


def link_to(pid, client=None):
    link = (client or ProbeClient()).link(pid, procfs.stat(pid).start_ticks)
    link.connect()
    return link


def answer(link):
    """The probe's next record, or its reason for giving none."""
    before = link.facts.answer
    link.ask(Question.RECORD)
    until(lambda: link.facts.answer is not before)
    return link.facts.answer


def uncaught(link):
    return until(lambda: link.read_exit_file() or link.facts.uncaught)


def resume(child):
    print(file=child.stdin, flush=True)
