"""The inference servers vLLM and SGLang, whose workers tell their place in their titles."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from hangwatch_agent.discovery.launchers.launcher import Launcher
from hangwatch_agent.discovery.model import ProcessEntry, RankRole, RankSource, info
from hangwatch_proto import limits

_VLLM_WORKER, _VLLM_ENGINE = "VLLM::Worker", "VLLM::EngineCore"
_SGLANG_WORKER = "sglang::scheduler"
_VLLM_AXES, _SGLANG_AXES = ("DP", "PP", "PCP", "TP"), ("PP", "TP")
"""Those that number a world, the fastest last. The others in a title subdivide these."""


def _find_vllm_ranks(candidates: list[ProcessEntry]) -> Iterator[RankRole]:
    """Yield vLLM's ranks. Each engine starts its workers, or is itself the only one."""
    servers: dict[ProcessEntry, list[ProcessEntry]] = defaultdict(list)
    for worker in _titled(candidates, _VLLM_WORKER):
        engine = worker.parent or worker
        # A worker's title has DP only if the workers of several engines are one world.
        spans_engines = "_DP" in info(worker).title and _has_title(engine, _VLLM_ENGINE)
        servers[engine.parent or engine if spans_engines else engine].append(worker)
    for server, workers in servers.items():
        yield from _number(server, workers, _VLLM_AXES)
    for engine in _titled(candidates, _VLLM_ENGINE):
        has_workers = any(_has_title(child, _VLLM_WORKER) for child in engine.children.values())
        if info(engine).has_backend and not has_workers:
            yield RankRole(engine, 0, 1, 0, RankSource.TITLE, engine, engine, serves=True)


def _find_sglang_ranks(candidates: list[ProcessEntry]) -> Iterator[RankRole]:
    """Yield SGLang's ranks. Each replica is a world, unless DP attention numbers them together."""
    servers: dict[ProcessEntry, list[ProcessEntry]] = defaultdict(list)
    for worker in _titled(candidates, _SGLANG_WORKER):
        servers[worker.parent or worker].append(worker)
    for server, workers in servers.items():
        workers.sort(key=lambda worker: _position(worker, ("DP", *_SGLANG_AXES)))
        yield from _number(server, workers, _SGLANG_AXES)


def _has_title(entry: ProcessEntry, prefix: str) -> bool:
    return info(entry).title.startswith(prefix)


def _titled(candidates: list[ProcessEntry], prefix: str) -> list[ProcessEntry]:
    """Return the processes with this title, the oldest first and without their forks."""
    found = [
        entry
        for entry in candidates
        if _has_title(entry, prefix) and not (entry.parent and _has_title(entry.parent, prefix))
    ]
    return sorted(found, key=lambda entry: (entry.stat.start_ticks, entry.pid))


def _position(worker: ProcessEntry, axes: tuple[str, ...]) -> tuple[int, ...]:
    """Return a worker's place on the axes that its title names. It leaves out those of size 1."""
    parts = dict(re.findall(r"_([A-Z]+(?:_[A-Z]+)?)(\d{1,6})", info(worker).title))
    return tuple(int(parts.get(axis, 0)) for axis in axes)


def _number(
    server: ProcessEntry, workers: list[ProcessEntry], axes: tuple[str, ...]
) -> Iterator[RankRole]:
    # vLLM's titles get their numbers only once the groups exist.
    if len(workers) > 1 and any(info(worker).title == _VLLM_WORKER for worker in workers):
        yield from _roles(server, {(n,): each for n, each in enumerate(workers)}, RankSource.ORDER)
        return
    worlds: list[dict[tuple[int, ...], ProcessEntry]] = [{}]
    for worker in workers:
        if (position := _position(worker, axes)) in worlds[-1]:
            worlds.append({})
        worlds[-1][position] = worker
    for world in worlds:
        head = server if world is worlds[0] else next(iter(world.values()))
        yield from _roles(head, world, RankSource.TITLE)


def _roles(
    head: ProcessEntry, world: dict[tuple[int, ...], ProcessEntry], source: RankSource
) -> Iterator[RankRole]:
    sizes = [max(values) + 1 for values in zip(*world, strict=True)]
    if (world_size := math.prod(sizes)) > limits.WORLD_SIZE:
        return
    engines: set[ProcessEntry | None] = set()
    for position, worker in sorted(world.items()):
        rank = sum(value * math.prod(sizes[axis + 1 :]) for axis, value in enumerate(position))
        parent = worker.parent
        engine = parent if parent and _has_title(parent, _VLLM_ENGINE) else None
        engine = None if engine in engines else engine
        engines.add(engine)
        yield RankRole(
            worker, rank, world_size, None, source, head, worker, serves=True, engine=engine
        )


VLLM = Launcher(title=r"VLLM::\w+", job_name="vllm", find_ranks=_find_vllm_ranks)
SGLANG = Launcher(title=r"sglang::\w+", job_name="sglang", find_ranks=_find_sglang_ranks)
