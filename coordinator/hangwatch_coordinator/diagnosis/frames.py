"""What we know about libraries: which frames mean waiting, loading or teardown.

Patterns match `path:function` lines, with the path as it is within its library.
"""

import re
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from hangwatch_coordinator.stacks import Stack, signature_of

Wait = Literal[
    "collective", "backward", "setup", "device",  # On peers, or on the GPU.
    "barrier",  # On other processes, which may be peers or children.
    "dataloader", "child", "join", "future", "queue", "lock", "file_lock", "sleep", "io", "stdin",
    "exiting", "stopped", "futex", "none",
]  # fmt: skip

_C10D = r"torch/distributed/distributed_c10d\.py:"
_COLLECTIVES = (
    r"_?(?:all_?reduce|all_?gather|reduce|broadcast|barrier|monitored_barrier|gather|scatter"
    r"|all_?to_?all|i?send|i?recv|batch_isend_irecv|coalescing_manager)\w*"
)

# The first row that matches any library frame inside the user's innermost frame wins.
_LIBRARY_WAITS: list[tuple[Wait, str]] = [
    ("exiting", _C10D + r"(?:destroy_process_group|_abort_process_group|_shutdown_backend)$"),
    ("exiting", r"^threading\.py:_shutdown$|^multiprocessing/util\.py:_exit_function$"),
    ("stdin", r"^(?:pdb|bdb|cmd|code|getpass)\.py:|^(?:ipdb|debugpy|pudb)/"),
    ("setup", _C10D + r"(?:init_process_group|new_group|_new_process_group_helper|split_group)$"),
    ("setup", _C10D + r"_store_based_barrier$|^torch/distributed/(?:rendezvous|device_mesh)\.py:"),
    ("setup", r"^torch/distributed/utils\.py:_verify_param_shape_across_processes$"),
    ("setup", r"^torch/distributed/elastic/utils/store\.py:"),
    ("file_lock", r"^torch/utils/file_baton\.py:wait$|^(?:filelock|fasteners|portalocker)[/.]"),
    ("collective", _C10D + _COLLECTIVES + "$"),
    ("collective", r"^torch/distributed/_functional_collectives\.py:wait_tensor$"),
    (
        "dataloader",
        r"^torch/utils/data/dataloader\.py:(?:_try_get_data|_get_data|_shutdown_workers)$",
    ),
    ("child", r"^subprocess\.py:|^multiprocessing/(?:popen_\w+|managers)\.py:"),
    ("child", r"^multiprocessing/pool\.py:(?:get|wait|next|join|terminate)$"),
    ("child", r"^multiprocessing/process\.py:join$|^torch/multiprocessing/spawn\.py:join$"),
    ("child", r"^multiprocess/pool\.py:|^joblib/parallel\.py:_retrieve$"),
    ("join", r"^threading\.py:(?:join|_wait_for_tstate_lock)$"),
    ("future", r"^concurrent/futures/_base\.py:(?:result|wait|as_completed|exception)$"),
    ("queue", r"^(?:multiprocessing/)?queues?\.py:(?:get|put|join)$|^threading\.py:wait(?:_for)?$"),
    (
        "lock",
        r"^(?:threading|multiprocessing/synchronize|logging/__init__)\.py:(?:acquire|__enter__|wait)$",
    ),
]

# These count only as the innermost frame: further out, they may just be passing a call on.
_INNERMOST_WAITS: list[tuple[Wait, str]] = [
    ("backward", r"^torch/autograd/(?:graph|__init__)\.py:(?:_engine_run_backward|backward|grad)$"),
    (
        "collective",
        r"^torch/nn/parallel/distributed\.py:(?:_distributed_broadcast_coalesced|_pre_forward|_match_\w+|_check_\w+)$",
    ),
    ("collective", r"^torch/distributed/utils\.py:_sync_params_and_buffers$"),
    ("collective", r"^torch/distributed/_functional_collectives\.py:|^horovod/torch/mpi_ops\.py:"),
    ("collective", r"^fairscale/.*:_consume_work_handles$|^deepspeed/comm/"),
    ("device", r"^torch/cuda/(?:__init__|streams)\.py:synchronize$"),
    ("io", r"^(?:socket|ssl|selectors)\.py:|^multiprocessing/connection\.py:"),
]

# Calls into native code leave no frame, so the innermost line itself has to tell.
_LINE_WAITS: list[tuple[Wait, str]] = [
    ("stdin", r"(?<![\w.])(?:input|breakpoint)\(|sys\.stdin\b"),
    ("sleep", r"\bsleep\("),
    ("setup", r"store\w*\.(?:get|wait)\("),
    ("child", r"\bos\.(?:system|wait\w*)\("),
    ("file_lock", r"\b(?:flock|lockf)\("),
    ("lock", r"\.acquire\(|^with [\w.\[\]]+(?:, *[\w.\[\]]+)*:"),
    ("collective", r"\.wait\(|\.(?i:all_?reduce|all_?gatherv?|barrier|bcast|all_?to_?allv?)\("),
    ("device", r"\.(?:item|cpu|tolist|synchronize)\("),
]

_ROUTINE = re.compile(
    r"^torch/autograd/.*:(?:_engine_run_backward|backward)$|^deepspeed/runtime/engine\.py:(?:backward|step)$"
    r"|:_broadcast_sigterm_tensor$",
    re.M,
)
_OCCASIONAL = re.compile(
    r"^torchmetrics/|/logger_connector/|^torch/distributed/checkpoint/"
    r"|^\w+/.*:(?:\w*save_checkpoint|save_state|save_model|\w*state_dict|gather_for_metrics)$",
    re.M,
)
_DATA_WORKER = re.compile(r"^torch/utils/data/_utils/worker\.py:_worker_loop$", re.M)
_PIN_MEMORY = re.compile(r"^torch/utils/data/_utils/pin_memory\.py:", re.M)
_POOL_THREAD = re.compile(
    r"^concurrent/futures/thread\.py:_worker$|^multiprocessing/pool\.py:worker$", re.M
)
_PROCESS_BARRIER = re.compile(
    r"^multiprocessing/synchronize\.py:wait_for\nthreading\.py:_wait$", re.M
)
_CANCELLED_LAUNCHER = re.compile(r"^deepspeed/launcher/launch\.py:sigkill_handler$", re.M)
_CALLED = re.compile(r"(\w+)\([^()]*\)[^(]*$")
_RECEIVER = re.compile(r"(\w+)\.(?:get|put|wait|wait_for|join|acquire)\(|^with [\w.]*?(\w+):")


class Reading(NamedTuple):
    """What a stack says by itself."""

    wait: Wait
    from_line: bool
    """Read from a source line, which is weaker than a known frame."""
    call: str
    """What to call the thing it is in, such as `all_reduce`."""
    is_routine: bool
    """A place where the ranks of a healthy job wait on every step."""
    is_occasional: bool
    """Logging, metrics or checkpoints: where collectives are called by mistake."""
    is_data_worker: bool
    is_pin_memory: bool
    is_pool_thread: bool
    receiver: str
    """The name of the queue or lock that the user's line waits on."""


_readings: WeakKeyDictionary[Stack, Reading] = WeakKeyDictionary()


def read(stack: Stack) -> Reading:
    reading = _readings.get(stack)
    if reading is None:
        reading = _readings[stack] = _read(stack)
    return reading


def shows_cancel(launcher: Stack) -> bool:
    """Whether a launcher is stopping its ranks because it was itself told to stop."""
    return bool(_CANCELLED_LAUNCHER.search(launcher.signature)) or any(
        re.match(r"except (?:SignalException|KeyboardInterrupt)", header)
        for frame in launcher.frames
        for header in frame.headers
    )


def _read(stack: Stack) -> Reading:
    wait, from_line, call = _wait_of(stack)
    inner = signature_of(stack.library_frames)
    receiver = _RECEIVER.search(stack.user_frame.text) if stack.user_frame else None
    return Reading(
        wait,
        from_line,
        call,
        is_routine=bool(_ROUTINE.search(inner)),
        is_occasional=bool(_OCCASIONAL.search(inner)),
        is_data_worker=bool(_DATA_WORKER.search(stack.signature)),
        is_pin_memory=bool(_PIN_MEMORY.search(stack.signature)),
        is_pool_thread=bool(_POOL_THREAD.search(stack.signature)),
        receiver=(receiver[1] or receiver[2]) if receiver else "",
    )


def _wait_of(stack: Stack) -> tuple[Wait, bool, str]:
    if not stack.frames:  # The interpreter has run all its Python code.
        return "exiting", False, "interpreter shutdown"
    if stack.frames[-1].function == "_shutdown" and stack.frames[-1].file.endswith("threading.py"):
        return "exiting", False, "interpreter shutdown"
    library = stack.library_frames
    if _PROCESS_BARRIER.search(signature_of(library)):
        return "barrier", False, "Barrier.wait"
    for rows, frames in ((_LIBRARY_WAITS, library[::-1]), (_INNERMOST_WAITS, library[:1])):
        for wait, pattern in rows:
            for frame in frames:
                if re.search(pattern, signature_of([frame])):
                    return wait, False, "backward" if wait == "backward" else frame.function
    innermost = stack.frames[0]
    for wait, pattern in _LINE_WAITS:
        if match := re.search(pattern, innermost.text):
            return wait, True, re.sub(r"\W+", " ", match[0]).split()[-1] + "()"
    called = _CALLED.search(innermost.text)
    return "none", False, f"{called[1]}()" if called else innermost.function
