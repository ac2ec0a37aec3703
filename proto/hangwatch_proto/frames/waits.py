"""The table of what a thread waits for, by its frames or by the calls on its innermost line.

tests/data/stacks holds stacks of the real libraries.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from hangwatch_proto.frames.locations import LocatedFrame, library_frames, signature_of


class Wait(str, Enum):
    """What one thread waits for. Where its frames show several, the first of these counts."""

    EXITING = "exiting"
    STDIN = "stdin"
    BARRIER = "barrier"
    """Of `multiprocessing`, whose other parties may be ranks or children."""
    SETUP = "setup"
    """Of a process group or a communicator."""
    FILE_LOCK = "file_lock"
    BACKWARD = "backward"
    COLLECTIVE = "collective"
    DATALOADER = "dataloader"
    CHILD = "child"
    JOIN = "join"
    FUTURE = "future"
    QUEUE = "queue"
    LOCK = "lock"
    DEVICE = "device"
    IO = "io"
    SLEEP = "sleep"
    FUTEX = "futex"
    STOPPED = "stopped"
    NONE = "none"

    __str__ = str.__str__


class WaitingCall(NamedTuple):
    """A wait, and the name of the function in which a thread spends it."""

    wait: Wait
    name: str


RAY_TRAIN_BARRIER = (
    r"^ray/train/v2/_internal/execution/"
    r"(?:collective_impl\.py:\w+|context\.py:_sync_checkpoint_dir_name_across_ranks)$"
)
VLLM_COMMUNICATOR = (
    r"^vllm/distributed/device_communicators/\w+\.py:"
    r"(?:all_reduce|all_gather|reduce_scatter|gather|send|recv)\w*$"
)
_C10D = r"^torch/distributed/distributed_c10d\.py:"

_BY_ANY_FRAME = {
    Wait.EXITING: (
        _C10D + r"(?:destroy_process_group|_abort_process_group|_shutdown_backend)$",
        r"^threading\.py:_shutdown$",
        r"^multiprocessing/util\.py:_exit_function$",
    ),
    Wait.STDIN: (r"^(?:pdb|bdb|cmd|code|getpass)\.py:", r"^(?:ipdb|debugpy|pudb)/"),
    Wait.BARRIER: (r"(?<=^multiprocessing/synchronize\.py:wait_for\n)threading\.py:_wait$",),
    Wait.SETUP: (
        _C10D + r"(?:init_process_group|new_group|_new_process_group_helper|split_group"
        r"|_store_based_barrier)$",
        r"^torch/distributed/(?:rendezvous|device_mesh|elastic/utils/store)\.py:",
        r"^torch/distributed/utils\.py:_verify_param_shape_across_processes$",
    ),
    Wait.FILE_LOCK: (
        r"^torch/utils/file_baton\.py:wait$",
        r"^(?:filelock|fasteners|portalocker)[/.]",
    ),
    Wait.COLLECTIVE: (
        _C10D + r"_?(?:all_?reduce|all_?gather|reduce|broadcast|barrier|monitored_barrier|gather"
        r"|scatter|all_?to_?all|i?send|i?recv|batch_isend_irecv|coalescing_manager)\w*$",
        r"^torch/distributed/_functional_collectives\.py:wait_tensor$",
        r"^deepspeed/runtime/zero/\w+\.py:wait$",
        RAY_TRAIN_BARRIER,
        VLLM_COMMUNICATOR,
    ),
    Wait.DATALOADER: (
        r"^torch/utils/data/dataloader\.py:(?:_try_get_data|_get_data|_shutdown_workers)$",
    ),
    Wait.CHILD: (
        r"^torch/multiprocessing/spawn\.py:join$",
        r"^subprocess\.py:",
        r"^multiprocessing/managers\.py:",
        r"^multiprocessing/popen_(?:spawn_posix\.py:|forkserver\.py:|fork\.py:(?:wait|poll)$)",
        r"^multiprocessing/pool\.py:(?:get|wait|next|join|terminate)$",
        r"^multiprocessing/process\.py:join$",
        r"^multiprocess/pool\.py:",
        r"^joblib/parallel\.py:_retrieve$",
    ),
    Wait.JOIN: (r"^threading\.py:(?:join|_wait_for_tstate_lock)$",),
    Wait.FUTURE: (r"^concurrent/futures/_base\.py:(?:result|wait|as_completed|exception)$",),
    Wait.QUEUE: (
        r"^(?:multiprocessing/)?queues?\.py:(?:get|put|join)$",
        r"^threading\.py:wait(?:_for)?$",
    ),
    Wait.LOCK: (
        r"^(?:threading|multiprocessing/synchronize|logging/__init__)\.py:"
        r"(?:acquire|__enter__|wait)$",
    ),
}
"""Frames that mean a wait anywhere inside the user's innermost line, as `path:function`."""

_BY_INNERMOST_FRAME = {
    Wait.BACKWARD: (
        r"^torch/autograd/(?:graph|__init__)\.py:(?:_engine_run_backward|backward|grad)$",
    ),
    Wait.COLLECTIVE: (
        r"^torch/nn/parallel/distributed\.py:"
        r"(?:_distributed_broadcast_coalesced|_pre_forward|_match_\w+|_check_\w+)$",
        r"^torch/distributed/utils\.py:_sync_params_and_buffers$",
        r"^torch/distributed/_functional_collectives\.py:",
        r"^torch/distributed/pipelining/.*:_wait_batch_p2p$",
        r"^deepspeed/comm/",
        r"^sglang/srt/.*:(?:broadcast|point_to_point)_pyobj$",
        r"^horovod/torch/mpi_ops\.py:",
        r"^fairscale/.*:_consume_work_handles$",
    ),
    Wait.DEVICE: (
        r"^torch/cuda/(?:__init__|streams)\.py:synchronize$",
        r"^torch/_tensor\.py:__format__$",
    ),
    Wait.IO: (r"^(?:socket|ssl|selectors|multiprocessing/connection)\.py:",),
}
"""Frames that mean a wait only where they are innermost. Further out, they pass a call on."""

_BY_CALL = {
    Wait.STDIN: r"input|breakpoint|sys\.stdin(?:\..*)?",
    Wait.SLEEP: r"(?:.*\.)?sleep",
    Wait.SETUP: r".*store\w*\.(?:get|wait)",
    Wait.CHILD: r"os\.(?:system|wait\w*)",
    Wait.FILE_LOCK: r"(?:.*\.)?(?:flock|lockf)",
    Wait.LOCK: r".*\.(?:acquire|__enter__)",
    # The functions of torch.distributed are Python's, so a thread inside one has their frames.
    Wait.COLLECTIVE: r"(?!(?:dist|torch\.distributed)\.\w+$).*\."
    r"(?:wait|(?i:all_?reduce|all_?gatherv?|barrier|bcast|all_?to_?allv?))",
    Wait.DEVICE: r".*\.(?:item|cpu|cuda|to|tolist|synchronize)",
}
"""Calls into native code, by their dotted names. These leave no frame, so the line has to tell.

Where a line has several, the first row counts.
"""

_SHOWN_NAMES = {Wait.BACKWARD: "backward", Wait.BARRIER: "Barrier.wait"}
"""Waits whose frames are named for an internal function that the user never calls."""


def wait_in_frames(frames: Iterable[LocatedFrame]) -> WaitingCall | None:
    """Return the wait that a stack's frames show, innermost first. If none, its line decides."""
    return _wait_in_signature(signature_of(library_frames(frames)))


def wait_in_calls(calls: Collection[str]) -> WaitingCall | None:
    """Return the wait that an innermost line shows, given the dotted names of what it calls."""
    for wait, pattern in _BY_CALL.items():
        for call in calls:
            if re.fullmatch(pattern, call):
                return WaitingCall(wait, call.rpartition(".")[2])
    return None


@lru_cache(maxsize=1024)
def _wait_in_signature(signature: str) -> WaitingCall | None:
    innermost = signature.partition("\n")[0]
    for table, text in ((_BY_ANY_FRAME, signature), (_BY_INNERMOST_FRAME, innermost)):
        for wait, patterns in table.items():
            if function := _outermost_match(patterns, text):
                return WaitingCall(wait, _SHOWN_NAMES.get(wait, function))
    return None


def _outermost_match(patterns: Sequence[str], signature: str) -> str:
    """Return the function of the last line of the signature that a pattern matches, if any does."""
    starts = [match.start() for match in re.finditer("|".join(patterns), signature, re.M)]
    return signature[starts[-1] :].partition("\n")[0].rpartition(":")[2] if starts else ""
