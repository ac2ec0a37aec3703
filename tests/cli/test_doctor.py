"""`hangwatch doctor` on this machine, with one thing broken at a time. GPUs are simulated."""

import json
import os
import socket
import subprocess
import sys

import pytest

from hangwatch_agent.linux import permissions
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.service.coordinator import Coordinator
from hangwatch_coordinator.service.settings import Settings
from hangwatch_coordinator.tracking.policy import Policy
from hangwatch_proto.address import Address
from support import simulated_nvml
from support.simulated_nvml import LOST, SimulatedNvml


@pytest.fixture
def doctor(tmp_path):
    def run(*arguments, **variables):
        ours = {k: v for k, v in os.environ.items() if not k.startswith("HANGWATCH_")}
        environment = ours | {"HANGWATCH_STATE_DIR": str(tmp_path / "state")} | variables
        command = [sys.executable, "-m", "hangwatch", "doctor", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.stderr == ""
        if "--json" not in arguments:
            return done.returncode, " ".join(done.stdout.split())
        document = json.loads(done.stdout)
        assert document["ok"] == (done.returncode == 0)
        return done.returncode, {check["name"]: check for check in document["checks"]}

    return run


@pytest.fixture
def coordinator(tmp_path):
    policy = Policy(Thresholds())
    coordinator = Coordinator(Settings(Address("127.0.0.1", 0), tmp_path / "state", policy))
    yield coordinator
    coordinator.stop()


def test_a_working_node_passes_and_is_left_clean(doctor, tmp_path):
    code, checks = doctor("--json")
    assert code == 0
    assert list(checks) == [
        "stacks_under_run", "stacks", "probe", "torch", "gpus", "memory_limits", "oom_counters",
        "kernel_log",
        "exit_statuses", "state_folder", "coordinator",
    ]  # fmt: skip
    assert {
        checks[name]["outcome"] for name in ("stacks_under_run", "probe", "torch", "state_folder")
    } == {"ok"}
    assert checks["coordinator"]["outcome"] == "skipped"
    assert all(check["fix"] for check in checks.values() if check["outcome"] == "limited")
    assert not list((tmp_path / "state").iterdir())


def test_a_torch_whose_calls_are_not_recorded_is_named_with_the_reason(doctor):
    code, checks = doctor("--json", TORCH_FR_BUFFER_SIZE="0")
    assert (code, checks["torch"]["outcome"]) == (0, "limited")
    assert checks["torch"]["detail"].startswith("TORCH_FR_BUFFER_SIZE=0 turns Flight Recorder off")


def test_a_py_spy_that_invents_stacks_fails(doctor, tmp_path):
    program = tmp_path / "py-spy"
    program.write_text("#!/bin/sh\necho []\n")
    program.chmod(0o755)
    code, text = doctor(HANGWATCH_PY_SPY=str(program))
    assert code == 1
    assert "failed stacks py-spy gave a wrong stack" in text
    assert "Fix: Run `pip install --upgrade py-spy`" in text


def test_an_unwritable_state_folder_fails_with_the_fix_for_the_setting(doctor, tmp_path):
    (tmp_path / "state").touch()
    code, text = doctor(KUBERNETES_SERVICE_HOST="set")
    assert code == 1
    assert "failed state folder cannot write to" in text
    assert "Fix: Mount a writable volume" in text


@pytest.mark.parametrize(
    ("gpu", "fault", "outcome", "detail"),
    [
        (1, {}, "ok", "NVML reads 2 of 2"),
        (1, LOST, "limited", "GPU 1 is lost"),
        (1, {"error": 999}, "limited", "GPU 1 is lost"),
        (1, {"processes": (41, 1 << 30, 42, 1 << 30)}, "limited", "GPU 1 is shared"),
        (1, {"utilization": None}, "limited", "GPU 1 gives no utilization (as under MIG)"),
        (None, {"error": 9}, "limited", "NVML: Driver Not Loaded"),
    ],
)
def test_gpus_are_never_essential(doctor, tmp_path, gpu, fault, outcome, detail):
    nvml = SimulatedNvml(simulated_nvml.build(tmp_path), tmp_path / "readings", count=2)
    nvml.set(gpu, **fault)
    code, checks = doctor("--json", **nvml.environment)
    assert (code, checks["gpus"]["outcome"]) == (0, outcome)
    assert checks["gpus"]["detail"].startswith(detail)


def test_a_coordinator_is_found_through_the_state_folder(doctor, coordinator):
    code, text = doctor()
    assert code == 0
    assert f"ok coordinator {coordinator.address} answers" in text


def test_a_refused_token_fails(doctor, coordinator):
    code, checks = doctor("--json", f"--coordinator={coordinator.address}", HANGWATCH_TOKEN="no")
    assert code == 1
    assert checks["coordinator"]["detail"].endswith("refused the token")
    assert checks["coordinator"]["fix"].startswith("Set HANGWATCH_TOKEN")


def test_an_unreachable_coordinator_fails(doctor):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        code, text = doctor("--coordinator", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert code == 1
    assert "failed coordinator cannot reach a coordinator at 127.0.0.1" in text


@pytest.mark.parametrize(
    ("setting", "scope", "advice"),
    [
        ("host", 1, "launch the job with `hangwatch run"),
        ("docker", 0, "--cap-add SYS_PTRACE"),
        ("kubernetes", 2, "securityContext.capabilities"),
        ("slurm", 2, "ask an administrator"),
        ("host", 3, "only a reboot"),
    ],
)
def test_the_remedy_for_ptrace_fits_the_machine(monkeypatch, setting, scope, advice):
    monkeypatch.setattr(permissions, "setting", lambda: setting)
    monkeypatch.setattr(permissions, "yama_scope", lambda: scope)
    assert advice in permissions.ptrace_remedy()
    assert ("hangwatch run" in permissions.ptrace_remedy()) == (scope == 1)
