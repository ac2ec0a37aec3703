"""The hanging jobs in jobs/, how each is launched, and what is wrong with it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"
WORLD_SIZE = 3


@dataclass(frozen=True)
class Case:
    name: str
    job: str
    """A file in jobs/, and its arguments."""
    culprit: int
    launcher: str = "torchrun"
    environment: str | None = None
    """A folder that setup.sh builds. None is the interpreter that runs the tests."""
    kind: str = "deadlock"
    cause: str = "divergent_call"

    @property
    def script(self) -> Path:
        return JOBS / self.job.split()[0]

    @property
    def arguments(self) -> list[str]:
        return self.job.split()[1:]

    @property
    def line(self) -> int | None:
        """The line marked `# <- culprit`, or None where the faulty line is on no stack."""
        marks = ("# <- culprit", *(f"# <- culprit: {argument}" for argument in self.arguments))
        lines = self.script.read_text().splitlines()
        return next((n for n, text in enumerate(lines, 1) if text.endswith(marks)), None)


LAUNCHER_CASES = [
    Case("torchrun_static", "any_launcher.py", 1),
    Case("torchrun_c10d", "any_launcher.py", 1, "torchrun_c10d"),
    Case("torchrun_restarted", "any_launcher.py --fail-first-attempt", 1, "torchrun_restarts"),
    Case("distributed_launch", "any_launcher.py", 1, "distributed_launch"),
    Case("mp_spawn", f"any_launcher.py --spawn {WORLD_SIZE}", 1, "python"),
    Case("pytorchjob", "any_launcher.py", 1, "pytorchjob"),
    Case("pytorchjob_torchrun", "any_launcher.py", 1, "pytorchjob_torchrun"),
    Case("mpirun", "any_launcher.py", 1, "mpirun"),
    Case("srun", "any_launcher.py", 1, "srun"),
    Case("srun_torchrun", "any_launcher.py", 1, "srun_torchrun"),
    Case("lightning_spawn", "lightning_log.py ddp_spawn", 0, "python"),
    Case("old_distributed_launch", "any_launcher.py", 1, "distributed_launch", "old"),
]

FRAMEWORK_CASES = [
    Case("guarded_barrier", "any_launcher.py", 1),
    Case("ddp_uneven", "ddp_uneven.py", 1),
    Case("ddp_forward", "ddp_forward.py", 0),
    Case("new_group", "new_group.py", 0, kind="stall"),
    Case("fsdp_state_dict", "fsdp_state_dict.py", 0),
    Case("fsdp2_forward", "fsdp2_forward.py", 0),
    Case("distributed_checkpoint", "distributed_checkpoint.py", 0),
    Case("lightning_log", "lightning_log.py ddp", 0, "python"),
    Case("lightning_epoch_log", "lightning_epoch_log.py", 1, "python"),
    Case("lightning_validation_log", "lightning_validation_log.py", 1, "python"),
    Case("lightning_uneven", "lightning_uneven.py", 1, "python"),
    Case("lightning_checkpoint", "lightning_checkpoint.py", 0, "python"),
    Case("fabric_save", "fabric_guarded.py save", 0, "python"),
    Case("fabric_all_gather", "fabric_guarded.py all_gather", 0, "python"),
    Case("torchmetrics_compute", "torchmetrics_compute.py", 0),
    Case("accelerate_gather", "accelerate_guarded.py gather", 0, "accelerate", "frameworks"),
    Case(
        "accelerate_wait", "accelerate_guarded.py wait_for_everyone", 0, "accelerate", "frameworks"
    ),
    Case("hf_trainer", "hf_trainer.py", 0, "accelerate", "frameworks"),
    Case("deepspeed_checkpoint", "deepspeed_checkpoint.py", 0, "deepspeed", "frameworks"),
    Case("lock_at_fork", "lock_at_fork.py", 1, kind="stall", cause="dataloader"),
    Case("build_lock", "stale_lock.py build", 1, kind="stall", cause="lock"),
    Case("filelock", "stale_lock.py filelock", 1, kind="stall", cause="lock"),
    Case("hidden_exception", "hidden_exception.py", 1),
    Case("old_lightning_log", "lightning_log.py ddp_sharded", 0, "python", "old"),
    Case("old_lightning_epoch_log", "lightning_epoch_log.py", 1, "python", "old"),
    Case("old_fairscale", "fairscale_consolidate.py", 0, environment="old"),
]

CASES = {case.name: case for case in LAUNCHER_CASES + FRAMEWORK_CASES}
