"""Reads from a thread's frames which call it is in, for calls that Flight Recorder does not show.

gloo's send and recv leave no entry, or one that says nothing of their end. And NCCL may record a
call only once the communicator for it has been made, for which the call waits.
"""

from __future__ import annotations

import sys

from .groups import C10D_FILE, c10d
from .support import fields, is_a, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .frames import Frame

_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}
_STARTING_PEER_ARGUMENTS = {"isend": "dst", "irecv": "src"}
_BATCH = "batch_isend_irecv"
_GROUP_ARGUMENTS = ("group", "process_group", "pg", "group_name")
_FRAMES_TO_THE_GROUP = 4
"""A functional collective goes through torch's dispatcher, whose frames name no group."""
_SCHEDULES_FILE = "/torch/distributed/pipelining/schedules.py"
_SCHEDULE_WAIT = "_wait_batch_p2p"


def present_call(frames: list[Frame]) -> dict[str, Any] | None:
    """Describe the call that this thread waits in or, with `is_starting`, is still making."""
    awaited = _awaited_transfer(frames)
    if awaited:
        return {**awaited, "is_starting": False}
    starting = _starting_call(frames)
    return starting and {**starting, "is_starting": True}


def _starting_call(frames: list[Frame]) -> dict[str, Any] | None:
    code = frames[0].f_code
    if code.co_filename.endswith(C10D_FILE) and code.co_name in _STARTING_PEER_ARGUMENTS:
        argument = _STARTING_PEER_ARGUMENTS[code.co_name]
        call = _call_with_peer(code.co_name[1:], argument, frames[0].f_locals)
        is_batched = frames[1].f_code.co_name == _BATCH
        return {**call, "operation": _BATCH, "peer": None} if is_batched else call
    for frame in frames[:_FRAMES_TO_THE_GROUP]:
        code = frame.f_code
        if "/torch/" not in code.co_filename:
            break
        names = [name for name in _GROUP_ARGUMENTS if name in code.co_varnames]
        if names and "/torch/distributed/" in code.co_filename:
            values = frame.f_locals
            groups = (_group_from(values[name]) for name in names if name in values)
            group = next((each for each in groups if each is not None), None)
            return None if group is None else _call(code.co_name, group, None, values.get("tensor"))
    return None


def _group_from(argument: Any) -> Any:
    """Return the process group that an argument stands for, or None if it is something else."""
    world = c10d()._world
    if argument is None:
        return world.default_pg
    for group, name in list(world.pg_names.items()):
        if argument is group or (type(argument) is str and argument == name):
            return group
    return None


def _awaited_transfer(frames: list[Frame]) -> dict[str, Any] | None:
    code = frames[0].f_code
    if code.co_filename.endswith(C10D_FILE) and code.co_name in _PEER_ARGUMENTS:
        return _call_with_peer(code.co_name, _PEER_ARGUMENTS[code.co_name], frames[0].f_locals)
    if code.co_filename.endswith(_SCHEDULES_FILE) and code.co_name == _SCHEDULE_WAIT:
        values, caller = frames[0].f_locals, frames[1].f_locals
        named = [caller.get(name) for name in _arguments_of_wait(frames[1])]
        return _batched_call(values["w"], values["work"], caller, named)
    if "wait" in code.co_names and (
        "P2POp" in code.co_names
        or _BATCH in code.co_names
        or code.co_filename.endswith(_SCHEDULES_FILE)
    ):
        return _call_in_loop(frames[0])
    return None


def _call_with_peer(operation: str, argument: str, values: dict[str, Any]) -> dict[str, Any]:
    world = c10d()._world
    group = world.default_pg if values["group"] is None else values["group"]
    peer, in_group = values.get(argument), values.get(f"group_{argument}")
    if peer is None and in_group is not None:
        peer = next(rank for rank, n in world.pg_group_ranks[group].items() if n == in_group)
    return _call(operation, group, peer, values["tensor"])


def _call_in_loop(frame: Frame) -> dict[str, Any] | None:
    """Return the transfer that a loop such as `for work in works: work.wait()` waits for."""
    before = _instructions_so_far(frame)
    loads = [one for one in before if one.opname.startswith("LOAD_")]
    if loads[-1].argval != "wait":
        return None
    values = frame.f_locals
    work = values[_names(loads[-2])[-1]]
    batches = [v for v in values.values() if type(v) is list and any(w is work for w in v)]
    return _batched_call(work, batches[0] if batches else [work], values, [])


def _batched_call(
    work: Any, batch: list[Any], values: dict[str, Any], named: list[Any]
) -> dict[str, Any] | None:
    """Return the transfer of a Work, whose peer only the P2POps among `values` can tell.

    Those `named` in the call that waits are the ones that made the batch, in its order.
    """
    operation = _operation_of(work)
    ops = _ops_in(named)
    if len(ops) == len(batch):
        ops = [op for op, other in zip(ops, batch) if other is work]
    else:
        ops = _ops_in(list(values.values()))
        for by_peer in (value for value in values.values() if type(value) is dict):
            peers = [peer for peer, other in by_peer.items() if other is batch or other is work]
            if peers and type(peers[0]) is int:
                ops = [op for op in ops if op["peer"] == peers[0]]
        if len(ops) == len(batch) and sum(bool(_ops_in([v])) for v in values.values()) == 1:
            ops = [op for op, other in zip(ops, batch) if other is work]
    ops = [op for op in ops if op["op"].__name__ == f"i{operation}"]
    if not ops or any(op["group"] is not ops[0]["group"] for op in ops):
        return None
    peer = ops[0]["peer"] if all(op["peer"] == ops[0]["peer"] for op in ops) else None
    group = c10d()._world.default_pg if ops[0]["group"] is None else ops[0]["group"]
    return _call(operation, group, peer, ops[0]["tensor"])


def _operation_of(work: Any) -> str:
    if not is_a(work, "Work"):
        return ""
    types = sys.modules["torch._C"]._distributed_c10d.OpType
    return {int(types.SEND): "send", int(types.RECV): "recv"}.get(work._get_op_type(), "")


def _ops_in(values: list[Any]) -> list[dict[str, Any]]:
    lists = [value for value in values if type(value) is list and value]
    return [fields(op) for ops in lists if is_a(ops[0], "P2POp") for op in ops]


def _instructions_so_far(frame: Frame) -> list[Any]:
    instructions = sys.modules["dis"].get_instructions(frame.f_code)
    return [one for one in instructions if one.offset <= frame.f_lasti]


def _arguments_of_wait(frame: Frame) -> list[str]:
    names: list[str] = []
    for instruction in _instructions_so_far(frame):
        if instruction.argval == _SCHEDULE_WAIT:
            names = []
        elif instruction.opname.startswith("LOAD_FAST"):
            names += _names(instruction)
    return names


def _names(instruction: Any) -> list[str]:
    """Return the variables that an instruction loads. From Python 3.13 there may be two."""
    return list(instruction.argval) if type(instruction.argval) is tuple else [instruction.argval]


def _call(operation: str, group: Any, peer: int | None, tensor: Any) -> dict[str, Any]:
    # A subclass of Tensor could run the job's code for any question.
    is_plain = type(tensor) is sys.modules["torch"].Tensor
    return {
        "operation": operation,
        "group": str(c10d()._world.pg_names[group]),
        "peer": quietly(int, peer),
        "device": tensor.device.type if is_plain else "",
        "elements": tensor.numel() if is_plain else 0,
        "dtype": str(tensor.dtype) if is_plain else "",
    }
