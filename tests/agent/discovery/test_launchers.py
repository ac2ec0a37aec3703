"""One case for each launcher: what it sets, and the rank that follows from that."""

import pytest

from hangwatch_agent.discovery.variables import numbering, scheduler_id

CASES = {
    "torchrun": {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"},
    "open_mpi": {
        "OMPI_COMM_WORLD_RANK": "5",
        "OMPI_COMM_WORLD_SIZE": "8",
        "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    },
    "pmi": {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1"},
    "slurm": {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"},
}
"""The variables of rank 5 of 8, which is the second on its node."""


@pytest.mark.parametrize("launcher", CASES)
def test_a_launchers_variables_number_its_rank(launcher):
    assert numbering(CASES[launcher])[:3] == (5, 8, 1)


def test_a_jobs_id_has_every_schedulers_and_launchers_id():
    names = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SLURM_STEP_ID", "PMIX_NAMESPACE"]
    names += ["OMPI_MCA_ess_base_jobid", "PMI_KVSNAME"]
    assert sorted(scheduler_id({name: name for name in names}).split(".")) == sorted(names)
