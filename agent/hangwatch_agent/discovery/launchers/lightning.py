"""Lightning's `ddp` strategy, and Fabric's command."""

from collections import defaultdict
from collections.abc import Iterator

from hangwatch_agent.discovery.launchers.launcher import Launcher
from hangwatch_agent.discovery.model import (
    ProcessEntry,
    RankRole,
    RankSource,
    info,
    is_candidate,
    number,
)
from hangwatch_proto import limits


def _is_lightning_child(entry: ProcessEntry) -> bool:
    """Return whether Lightning's first rank, whose own variables come too late, has started it."""
    environment = info(entry).environment
    return bool(
        entry.parent is not None
        and is_candidate(entry.parent)
        and not entry.stat.is_fork
        and number(environment, "LOCAL_RANK")
        and number(environment, "WORLD_SIZE")
        and "NODE_RANK" in environment
        and not number(info(entry.parent).environment, "LOCAL_RANK")
        and not any(
            number(info(sibling).environment, "LOCAL_RANK") == 0
            and info(sibling).program == info(entry).program
            for sibling in entry.parent.children.values()
            if not info(sibling).is_multiprocessing_child
        )
    )


def _find_ranks(candidates: list[ProcessEntry]) -> Iterator[RankRole]:
    families: dict[ProcessEntry, dict[int, ProcessEntry]] = defaultdict(dict)
    for entry in candidates:
        if entry.parent and _is_lightning_child(entry):
            families[entry.parent][number(info(entry).environment, "LOCAL_RANK") or 0] = entry
    for parent, children in families.items():
        environment_from = children[min(children)]
        environment = info(environment_from).environment
        first = (number(environment, "NODE_RANK") or 0) * (max(children) + 1)
        world_size = number(environment, "WORLD_SIZE") or 0
        for local, entry in {0: parent, **children}.items():
            if first + local < world_size <= limits.WORLD_SIZE:
                yield RankRole(
                    entry,
                    first + local,
                    world_size,
                    local,
                    RankSource.VARIABLES,
                    parent,
                    environment_from,
                    launcher_is_a_rank=True,
                )


LAUNCHER = Launcher(programs=("fabric",), node_rank_variable="NODE_RANK", find_ranks=_find_ranks)
