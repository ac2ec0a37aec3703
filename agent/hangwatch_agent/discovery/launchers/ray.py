"""Ray. Its raylet starts the workers of all jobs, which set their variables once they run."""

from collections import defaultdict
from collections.abc import Iterator

from hangwatch_agent.discovery.launchers.launcher import Launcher
from hangwatch_agent.discovery.model import ProcessEntry, info

_JOB_ID = "RAY_JOB_ID"


def _split_into_worlds(workers: list[ProcessEntry]) -> Iterator[list[ProcessEntry]]:
    """Split a Ray job's actors into worlds by their class. A world has one store, in rank 0."""
    jobs: dict[tuple[str | None, ...], list[ProcessEntry]] = defaultdict(list)
    for worker in sorted(workers, key=lambda worker: not info(worker).hosts_store):
        environment = info(worker).environment
        jobs[environment.get(_JOB_ID), environment.get("MASTER_PORT")].append(worker)
    for members in jobs.values():
        has_several = sum(info(member).hosts_store for member in members) > 1
        classes: dict[str, list[ProcessEntry]] = defaultdict(list)
        for member in members:
            classes[info(member).title if has_several else ""].append(member)
        yield from classes.values()


# An actor's title is `ray::Class`, with `.method` added during a call.
LAUNCHER = Launcher(
    title=r"ray::[^.\s]*",
    step_id_variables=(_JOB_ID,),
    world_variable="WG_PREFIX",  # verl's worker group.
    split_into_worlds=_split_into_worlds,
)
