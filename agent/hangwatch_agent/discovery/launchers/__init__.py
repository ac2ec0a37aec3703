"""The table of launchers and schedulers. One that needs code of its own has a module."""

import re

from hangwatch_agent.discovery.launchers import lightning, ray, servers
from hangwatch_agent.discovery.launchers.launcher import Launcher, RankVariables

LAUNCHERS = (
    # torchrun. Most other launchers, and Kubeflow's operator, set its variables too.
    Launcher(
        programs=("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        process_names=("pt_elastic",),
        variables=RankVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", proves_rank=True),
        node_rank_variable="GROUP_RANK",
        attempt_variable="TORCHELASTIC_RESTART_COUNT",
    ),
    # `accelerate launch` runs torchrun inside its own process.
    Launcher(programs=("accelerate", "accelerate-launch", "accelerate.commands.launch")),
    Launcher(
        programs=("deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner"),
        node_rank_variable="CROSS_RANK",
    ),
    lightning.LAUNCHER,
    servers.VLLM,
    servers.SGLANG,
    ray.LAUNCHER,
    # Open MPI's mpirun.
    Launcher(
        variables=RankVariables(
            "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
        ),
        step_id_variables=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    # MPICH, Intel MPI, and whatever else speaks PMI.
    Launcher(
        variables=RankVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
        step_id_variables=("PMI_KVSNAME",),
    ),
    # Slurm's srun.
    Launcher(
        variables=RankVariables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
        node_rank_variable="SLURM_NODEID",
        job_id_variable="SLURM_JOB_ID",
        step_id_variables=("SLURM_STEP_ID",),
    ),
    # PBS and LSF leave the numbering of ranks to a launcher inside the job.
    Launcher(job_id_variable="PBS_JOBID"),
    Launcher(job_id_variable="LSB_JOBID"),
)
"""Innermost first, because the first whose variables a process carries gives it its number.

Under srun and torchrun together, SLURM_PROCID numbers the launchers and RANK the ranks.
"""

_NONE = Launcher()


def launcher_of_title(title: str) -> Launcher:
    """Return the launcher that gives processes this title, or one with no fields set."""
    return next((each for each in LAUNCHERS if each.title and re.match(each.title, title)), _NONE)
