"""The environment variables by which launchers number their ranks."""

from collections.abc import Mapping
from typing import NamedTuple

from hangwatch_proto import limits


class Convention(NamedTuple):
    rank: str
    world_size: str
    local_rank: str
    proves_rank: bool
    """Schedulers number any program, so theirs count only once it has loaded torch or MPI."""


# The first that fits wins: under srun and torchrun together, SLURM_PROCID numbers the launchers.
CONVENTIONS = (
    Convention("RANK", "WORLD_SIZE", "LOCAL_RANK", proves_rank=True),
    Convention("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", False),
    Convention("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", proves_rank=False),
    Convention("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", proves_rank=False),
)


class Numbering(NamedTuple):
    rank: int
    world_size: int
    local_rank: int | None
    proves_rank: bool


def number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else None


def numbering(environment: Mapping[str, str]) -> Numbering | None:
    for convention in CONVENTIONS:
        rank, size = (
            number(environment, convention.rank),
            number(environment, convention.world_size),
        )
        if rank is not None and size is not None and rank < size <= limits.WORLD_SIZE:
            local_rank = number(environment, convention.local_rank)
            return Numbering(rank, size, local_rank, convention.proves_rank)
    return None


def scheduler_id(environment: Mapping[str, str]) -> str:
    """What the scheduler calls the job. A step counts only where no master tells jobs apart."""
    names = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"]
    if "MASTER_PORT" not in environment:
        names += ["SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME"]
    return ".".join(environment[name] for name in names if name in environment)


def attempt(environment: Mapping[str, str]) -> int:
    return number(environment, "TORCHELASTIC_RESTART_COUNT") or 0
