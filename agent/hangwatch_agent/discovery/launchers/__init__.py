"""The launchers and schedulers that hangwatch knows, one module each."""

import re

from hangwatch_agent.discovery.launchers import (
    accelerate,
    deepspeed,
    lightning,
    lsf,
    open_mpi,
    pbs,
    pmi,
    ray,
    servers,
    slurm,
    torchrun,
)
from hangwatch_agent.discovery.launchers.launcher import Launcher

LAUNCHERS = (
    torchrun.LAUNCHER,
    accelerate.LAUNCHER,
    deepspeed.LAUNCHER,
    lightning.LAUNCHER,
    servers.VLLM,
    servers.SGLANG,
    ray.LAUNCHER,
    open_mpi.LAUNCHER,
    pmi.LAUNCHER,
    slurm.LAUNCHER,
    pbs.LAUNCHER,
    lsf.LAUNCHER,
)
"""Innermost first, because the first whose variables a process carries gives it its number.

Under srun and torchrun together, SLURM_PROCID numbers the launchers and RANK the ranks.
"""

_NONE = Launcher()


def launcher_of_title(title: str) -> Launcher:
    """Return the launcher that gives processes this title, or one with no fields set."""
    return next((each for each in LAUNCHERS if each.title and re.match(each.title, title)), _NONE)
