"""`hangwatch selftest`: its verdicts, its exit code, and what it leaves behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from hangwatch.commands import selftest
from hangwatch.recordings.expectation import Expectation, Report
from hangwatch.recordings.format import Recording, load
from hangwatch.selftest.platform import Platform
from hangwatch.selftest.trial import Outcome
from support.cluster import wait_for
from support.replay import replay

SELFTEST = [sys.executable, "-m", "hangwatch", "selftest"]
DEADLOCK = Expectation(3, "deadlock", ("divergent_call",), 1, ("train.py:7",), within_s=5)
FAKE_TORCH = {
    "__init__.py": "import types\n__version__ = '0'\n"
    "cuda = types.SimpleNamespace(is_available=bool)",
    "distributed/__init__.py": "is_available = lambda: True",
    "distributed/run.py": "import os, signal\nsignal.alarm(100)\n"
    "if os.fork() == 0:\n    os.setsid()\n    signal.alarm(100)\n    open('ready', 'w').close()\n"
    "signal.pause()",
}


def report(at=12.0, **changes):
    culprits = [{"rank": 1, "file": None}]
    incident = {"id": "a", "kind": "deadlock", "cause": "divergent_call", "culprits": culprits}
    origin = {"file": "/scratch/train.py", "line": 7}
    return Report(at, "opened", incident | {"origin": origin} | changes)


def environment_with_torch(folder, files):
    for name, text in files.items():
        path = folder / "site/torch" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (folder / "tmp").mkdir()
    return os.environ | {"PYTHONPATH": str(folder / "site"), "TMPDIR": str(folder / "tmp")}


def processes_using(folder):
    everyone = psutil.process_iter(["environ"])
    return [p for p in everyone if str(folder) in (p.info["environ"] or {}).get("TMPDIR", "")]


def test_the_right_report_is_described_with_its_delay():
    came = "deadlock (divergent_call), rank 1, train.py:7, after 2.0 s"
    assert DEADLOCK.judge([report()], 10.0, 3) == (True, came)


@pytest.mark.parametrize(
    "reports",
    [
        [],
        [report(at=9.0)],
        [report(at=15.1)],
        [report(kind="stall")],
        [report(cause="mismatched_call")],
        [report(culprits=[{"rank": 1}, {"rank": 2}])],
        [report(origin={"file": "train.py", "line": 8})],
        [report(origin=None)],
        [report(), report(id="b")],
        [report(), report(culprits=[])],
        [report(culprits=[]), report()],
    ],
)
def test_any_other_report_is_wrong(reports):
    assert not DEADLOCK.judge(reports, 10.0, 3).is_right


def test_a_healthy_job_must_be_seen_whole_and_raise_nothing():
    assert Expectation(3).judge([], None, 3).is_right
    assert not Expectation(3).judge([], None, 2).is_right
    assert not Expectation(3).judge([report()], None, 3).is_right


@pytest.mark.parametrize(
    ("gpus", "backend", "ranks"), [(0, "gloo", 3), (1, "nccl", 3), (2, "nccl", 2), (8, "nccl", 4)]
)
def test_gpus_decide_the_backend_and_the_ranks(gpus, backend, ranks):
    platform = Platform("2.13", gpus)
    assert (platform.backend, platform.ranks) == (backend, ranks)


def test_a_wrong_verdict_exits_with_1_and_is_recorded_too(monkeypatch, tmp_path):
    def report_nothing(case, expectation, platform, folder):
        return Outcome(Recording([], expectation.kind and 5.0, 0.0, 9.0, expectation), [], 3)

    monkeypatch.setattr(selftest, "REQUESTS_TO_STOP", ())
    monkeypatch.setattr(selftest, "find_platform", lambda: Platform("2.13"))
    monkeypatch.setattr(selftest, "run_case", report_nothing)
    result = CliRunner().invoke(selftest.command, ["--record", str(tmp_path)])
    assert result.exit_code == 1
    assert "right  healthy" in result.output
    assert "WRONG  killed rank\n       expected  death (signal), rank 1" in result.output
    assert "1 of 4 right on gloo." in result.output
    assert load(tmp_path / "selftest_gloo_stuck_loader.xz").expectation.causes == ("dataloader",)


def test_without_torch_it_says_so(tmp_path):
    missing = {"__init__.py": "raise ModuleNotFoundError(\"No module named 'torch'\")"}
    environment = environment_with_torch(tmp_path, missing)
    done = subprocess.run(SELFTEST, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("hangwatch: selftest needs torch")
    assert "No module named 'torch'" in done.stderr


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.heavy)]
)
def test_an_interrupt_leaves_no_process_and_no_file(number, tmp_path):
    environment = environment_with_torch(tmp_path, FAKE_TORCH)
    with subprocess.Popen(SELFTEST, env=environment) as process:
        try:
            wait_for(lambda: list(tmp_path.glob("tmp/*/ready")))
        finally:
            process.send_signal(number)
    assert process.returncode == 1
    assert not processes_using(tmp_path)
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_it_passes_here_and_its_recordings_replay(tmp_path):
    environment = environment_with_torch(tmp_path, {})
    command = [*SELFTEST, "--record", str(tmp_path / "recordings")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not processes_using(tmp_path)
    assert not list((tmp_path / "tmp").iterdir())
    paths = list((tmp_path / "recordings").iterdir())
    assert len(paths) == 4
    for path in paths:
        recording = load(path)
        sent = b"".join(event.data for event in recording.events)
        assert str(tmp_path).encode() not in sent
        reports, ranks = replay(recording, recording.expectation.policy(), tmp_path / path.stem)
        assert recording.expectation.judge(reports, recording.fault_at, ranks).is_right
