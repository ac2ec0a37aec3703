"""Reads the environment variables that launchers give their ranks."""

from collections.abc import Mapping
from typing import NamedTuple

from hangwatch_agent.discovery.launchers import LAUNCHERS
from hangwatch_agent.discovery.model import (
    number,
)
from hangwatch_proto import limits


class Numbering(NamedTuple):
    """The numbers that a launcher gave a process."""

    rank: int
    world_size: int
    local_rank: int | None
    proves_rank: bool


def numbering(environment: Mapping[str, str]) -> Numbering | None:
    for names in (launcher.variables for launcher in LAUNCHERS if launcher.variables):
        rank, size = number(environment, names.rank), number(environment, names.world_size)
        if rank is not None and size is not None and rank < size <= limits.WORLD_SIZE:
            return Numbering(rank, size, number(environment, names.local_rank), names.proves_rank)
    return None


def scheduler_id(environment: Mapping[str, str]) -> str:
    """Return what the scheduler calls the job. Its step counts only where no master is set."""
    names = [launcher.job_id_variable for launcher in LAUNCHERS]
    if "MASTER_PORT" not in environment:
        names += [name for launcher in LAUNCHERS for name in launcher.step_id_variables]
    return ".".join(environment[name] for name in names if name and name in environment)


def attempt(environment: Mapping[str, str]) -> int:
    return max(number(environment, launcher.attempt_variable) or 0 for launcher in LAUNCHERS)


def is_first_node(environment: Mapping[str, str]) -> bool:
    names = ["RANK", *(launcher.node_rank_variable for launcher in LAUNCHERS)]
    return any(number(environment, name) == 0 for name in names)
