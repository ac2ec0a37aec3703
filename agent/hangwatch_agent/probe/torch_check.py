"""Tries whether the probe can count and record the calls of the torch beside hangwatch."""

import json
import os
import subprocess
import sys
import threading
import time
from typing import NamedTuple

from hangwatch_agent.linux import procfs
from hangwatch_agent.probe import torch_trial
from hangwatch_agent.probe.client import ProbeClient, Question
from hangwatch_agent.probe.launch import probe_variables

_IMPORT_S, _ANSWER_S = 120.0, 10.0


class TorchSupport(NamedTuple):
    """What the probe can read of one installation of torch."""

    release: str
    problems: dict[str, str]
    """For each of its backends, why the calls cannot be read. Empty text if they can."""


class TrialFailed(Exception):
    """The trial did not get as far as making calls. The message says why."""


def try_torch() -> TorchSupport:
    environment = os.environ | probe_variables(os.environ) | {"GLOO_SOCKET_IFNAME": "lo"}
    command, pipe = [sys.executable, "-m", torch_trial.__name__], subprocess.PIPE
    with subprocess.Popen(
        command,
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.STDOUT,
        env=environment,
        errors="replace",
    ) as child:
        deadline = threading.Timer(_IMPORT_S, child.kill)
        deadline.start()
        try:
            return _support_of(child)
        finally:
            deadline.cancel()
            child.kill()


def _support_of(child: subprocess.Popen[str]) -> TorchSupport:
    line = "it ended without a word"
    for line in child.stdout or ():
        if line.startswith('{"release"'):
            answer = json.loads(line)
            nccl = {"NCCL": answer["nccl_problem"]} if answer["has_nccl"] else {}
            return TorchSupport(answer["release"], {**nccl, "gloo": _gloo_problem(child.pid)})
    raise TrialFailed(line.strip())


def _gloo_problem(pid: int) -> str:
    """Ask the probe until it shows the trial's calls, or says why it cannot."""
    link = ProbeClient().link(pid, procfs.stat(pid).start_ticks)
    link.connect()
    link.follow()
    link.ask(Question.RECORD)
    facts, give_up_at = link.facts, time.monotonic() + _ANSWER_S
    while link.is_connected and time.monotonic() < give_up_at:
        answer = facts.answer
        if reason := facts.calls_error or (answer and answer.error):
            return reason
        if (
            answer
            and answer.counts
            and answer.record
            and len(answer.record.calls) == torch_trial.CALLS
        ):
            return ""
        time.sleep(0.05)
    return "the probe did not show the calls of a trial"
