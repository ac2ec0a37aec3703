"""Each program in `programs/` does the same without the probe, with it, and with an agent too."""

import os
import subprocess
import threading
from pathlib import Path

import pytest

from hangwatch_agent.probe.client import Question
from support.probes import TORCH_TABLES, answer, link_to, probed
from support.programs import until

FOLDER = Path(__file__).with_name("programs")
PROGRAMS = sorted(program for program in FOLDER.glob("*.py") if program.stem != "job")


def run(python, program, folder, environment, on_ready):
    """Return the program's exit code, its output, and the files that it has written."""
    folder.mkdir()
    environment = environment | {"TORCH_TABLES": TORCH_TABLES, "PYTHONDONTWRITEBYTECODE": "1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([python, program], cwd=folder, env=environment, **pipes) as child:
        try:
            assert child.stdout.readline() == b"ready\n", child.stderr.read()
            on_ready(child)
            output, errors = child.communicate(b"\n", timeout=60)
        finally:
            child.kill()
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    return child.returncode, output.decode(), errors.decode(), files


def follow_and_keep_asking(child):
    link = link_to(child.pid)
    link.follow()
    assert answer(link).record.groups
    until(lambda: link.ask(Question.PROGRESS) or link.facts.counts.changes)

    def keep_asking():
        while link.is_connected:
            link.ask(Question.RECORD)
            link.ask(Question.EXCEPTION)
            link.ask(Question.STACKS)
            link.sample_fast(1)
            threading.Event().wait(0.02)

    threading.Thread(target=keep_asking, daemon=True).start()


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_a_program_does_the_same_with_the_probe(python, program, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    plain = run(python, program, tmp_path / "plain", environment, lambda _: None)
    assert plain[1] or plain[3], f"the program did nothing: {plain[2]}"
    assert run(python, program, tmp_path / "alone", probed(), lambda _: None) == plain
    assert run(python, program, tmp_path / "asked", probed(), follow_and_keep_asking) == plain
