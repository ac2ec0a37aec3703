"""Reads a rank's process groups from c10d's own tables, and the one it is creating from frames."""

from __future__ import annotations

import sys

from .backends import Backend, configured_backends
from .support import fields, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

    from .frames import Frame

C10D_FILE = "/torch/distributed/distributed_c10d.py"
_RENDEZVOUS_FILE = "/torch/distributed/rendezvous.py"


class Group:
    """What is known of a process group. It holds no reference to it, which would keep it alive."""

    def __init__(self, module: Any, group: Any) -> None:
        world = module._world
        self.name = str(world.pg_names[group])
        self.description = quietly(getattr, group, "group_desc") or ""
        self.numbers: dict[int, int] = world.pg_group_ranks[group]
        """From each member's global rank to its rank in the group."""
        configured = fields(module).get("_pg_backend_config", {}).get(group)
        devices = configured_backends(configured or world.pg_map[group][0])
        self.backends = [Backend(module, group, name, device) for name, device in devices.items()]

    def members(self) -> list[int]:
        """Return the global ranks, in the order of their ranks in the group."""
        return sorted(self.numbers, key=self.numbers.__getitem__)


class GroupTable:
    """A rank's process groups. Once it has destroyed them all, the last ones that it had."""

    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}

    def refresh(self) -> list[tuple[Any, Group]]:
        """Return each living group as torch's object and as ours."""
        module, living = c10d(), []
        if module is None:
            return []
        world = module._world
        hooks = fields(world).get("_pg_flight_recorder_hooks", ())
        for group, name in list(world.pg_names.items()):
            known = self.groups.get(name)
            if known is None or known.numbers is not world.pg_group_ranks.get(group):
                known = quietly(Group, module, group)  # It may be half made, or half destroyed.
            if known:
                for backend in known.backends:  # The hook comes a moment after the group.
                    backend.has_hook |= group in hooks
                living.append((group, known))
        self.groups = {known.name: known for _, known in living} or self.groups
        return living


def c10d() -> Any:
    """Return torch's module, if the job has imported it and has a default group."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        return module if module and module.is_initialized() else None
    except Exception:  # It is half imported.
        return None


def identity() -> list[int] | None:
    """Return the rank and the world size, if there is a default group."""
    module = c10d()
    return module and [module.get_rank(), module.get_world_size()]


def creation_count() -> int:
    """Return how many groups this rank has begun to create, also those that it is no member of."""
    return int(c10d()._world.group_count)


def runs(ranks: Iterable[int]) -> list[list[int]]:
    """Return ranks as runs of three numbers: the first, how many, and the stride."""
    found: list[list[int]] = []
    for rank in ranks:
        if found and found[-1][1] == 1 and rank != found[-1][0]:
            found[-1][1:] = 2, rank - found[-1][0]
        elif found and rank == found[-1][0] + found[-1][1] * found[-1][2]:
            found[-1][1] += 1
        else:
            found.append([rank, 1, 1])
    return found


def joining(frames: list[Frame]) -> dict[str, Any] | None:
    """Return the group that this thread is creating, as its own arguments describe it."""
    for depth, frame in enumerate(frames):
        read = _CREATORS.get(frame.f_code.co_name)
        if read and frame.f_code.co_filename.endswith(C10D_FILE):
            values = frame.f_locals
            if "group_name" in values:
                return {
                    "name": str(values["group_name"]),
                    "description": values.get("group_desc") or "",
                    "backend": next(iter(configured_backends(values.get("backend") or "")), ""),
                    **read(values, frames[:depth]),
                }
    return None


def _default_group(values: dict[str, Any], inner: list[Frame]) -> dict[str, Any]:
    """Describe the default group. With `env://`, only the rendezvous knows its numbers so far."""
    rendezvous = [f.f_locals for f in inner if f.f_code.co_filename.endswith(_RENDEZVOUS_FILE)]
    described: dict[str, Any] = {"description": "default_pg", "members": []}
    for known in [values, *rendezvous]:
        rank, size = known.get("rank"), known.get("world_size")
        if type(rank) is int and type(size) is int and rank >= 0 and size > 0:
            described.update(members=[[0, size, 1]], own_rank=rank)
            break
    for known in rendezvous:
        host, port = known.get("hostname"), known.get("port")
        if type(host) is str and type(port) is int and 0 < port < 1 << 16:
            described.update(store_host=host, store_port=port)
    return described


def _new_group(values: dict[str, Any], inner: list[Frame]) -> dict[str, Any]:
    """Describe a new group. One that is split from the default group needs every rank's call."""
    helpers = (frame for frame in inner if frame.f_code.co_name == "_new_process_group_helper")
    splits = any(frame.f_locals.get("split_from") is not None for frame in helpers)
    return {"members": runs(map(int, values["ranks"])), "needs_all_ranks": splits}


def _split_group(values: dict[str, Any], _: list[Frame]) -> dict[str, Any]:
    to_global = values["parent_group_to_global_ranks"]
    return {"members": runs(int(to_global[rank]) for rank in values["my_group"])}


_CREATORS = {
    "init_process_group": _default_group,
    "new_group": _new_group,
    "_new_group_with_tag": _new_group,
    "split_group": _split_group,
}
