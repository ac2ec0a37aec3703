"""Advice that holds whatever the framework. The first row that fits wins."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """Each pattern that is given must match. The texts may use {place}, {pid} and {target}.

    Patterns for stacks match `path:function` lines, innermost first.
    """

    cause: str
    next: str
    likely: str = ""
    call: str = ""
    """The library frames inside the culprit's line."""
    others: str = ""
    """The same, of the ranks that are not blamed."""
    guard: str = ""
    wait: str = ""
    target: str = ""
    end: str = ""
    """The whole stack at the end of the wait, with what a fork inherited."""
    raised: bool = False
    """Fits only if the culprit is known to have raised an exception."""


RANK_GUARD = r"(?i)rank|is_(?:local_)?main|master|global_zero|process_zero|process_index"
IN_STEP = (
    r"^torch/autograd/.*backward$|^deepspeed/runtime/engine\.py:(?:backward|step)$"
    r"|:_broadcast_sigterm_tensor$"
)
_FORKED = r"^multiprocessing/popen_fork\.py:"
_SHOW_EXCEPTION = (
    "Call no collective in `except` or `finally`: skip {place} on errors, so that the rank exits "
    "with its traceback."
)
_EVEN_OUT = (
    "Give every rank the same number of steps (`DistributedSampler` does), or wrap the loop in "
    "DDP's `model.join()`."
)

CLEAN_UP_ROWS = [
    Row(
        "divergent_call",
        raised=True,
        likely="The exception took this rank out of step, and its clean-up hangs before the "
        "traceback is printed.",
        next="Fix the exception. " + _SHOW_EXCEPTION,
    ),
    Row(
        "divergent_call",
        guard=r"^(?:finally|except)",
        likely="An exception was raised, and this clean-up hangs before its traceback is printed.",
        next=_SHOW_EXCEPTION,
    ),
]
"""These come first: whatever a clean-up calls, the exception is what matters."""

GENERAL_ROWS = [
    Row(
        "divergent_call",
        wait="device",
        guard=r".",
        likely="NCCL calls return at once, so {place} only waits for a collective that this rank "
        "alone issued just before it.",
        next="Find the collective above {place}, and move it out of the condition.",
    ),
    Row(
        "divergent_call",
        call=r"distributed_c10d\.py:i?(?:send|recv)$",
        guard=r".",
        likely="No rank makes the send or receive that matches this one.",
        next="Give {place} its counterpart on the peer, under the same condition and in the same "
        "order.",
    ),
    Row(
        "divergent_call",
        guard=RANK_GUARD,
        likely="A rank check keeps the other ranks away from a call that needs them all.",
        next="Move the collective at {place} out of the rank check: every rank must call it.",
    ),
    Row(
        "divergent_call",
        guard=r".",
        likely="The condition depends on this rank's data or clock, so it was true here and not "
        "elsewhere.",
        next="Make every rank reach {place}: all_reduce the condition first, or drop the "
        "collective.",
    ),
    Row(
        "divergent_call",
        call=IN_STEP,
        likely="It runs a step that the others do not: it has more batches, or they skipped one "
        "or left the loop early.",
        next=_EVEN_OUT,
    ),
    Row(
        "divergent_call",
        others=IN_STEP,
        likely="The others are still in a step: it has fewer batches, skipped a step, or took a "
        "branch of its own.",
        next="Check that every rank reaches {place}. " + _EVEN_OUT,
    ),
    Row(
        "divergent_call",
        next="Start where the stacks part: all ranks must make the same collectives in the "
        "same order.",
    ),
    Row(
        "mismatched_call",
        next="Make every rank pass {place} the same group, shape and dtype, in the same order.",
    ),
    Row(
        "rank_exited",
        likely="It ran out of data, or returned early, before the others.",
        next="Give every rank the same number of steps, and end with a barrier.",
    ),
    Row(
        "setup",
        next="Check that every node can reach MASTER_ADDR and the others, and NCCL_SOCKET_IFNAME "
        "or GLOO_SOCKET_IFNAME.",
    ),
    Row(
        "communication",
        likely="A link is down, or the calls differ in a way that stacks do not show.",
        next="Check the network and `dmesg` on each node. Under `hangwatch run`, mismatched calls "
        "are named.",
    ),
    Row(
        "missing",
        likely="They have not started, or run on a node with no agent.",
        next="Check the launcher's output on their nodes, and run an agent on each.",
    ),
    Row(
        "dataloader",
        wait=r"^lock$",
        end=_FORKED,
        likely="The lock was held when the worker was forked, so nothing in the worker can "
        "release it.",
        next='Create the lock in `worker_init_fn`, or pass `multiprocessing_context="spawn"`.',
    ),
    Row(
        "dataloader",
        wait=r"^futex$",
        end=_FORKED,
        likely="The worker was forked with a lock held, or with a native thread pool (OpenMP, "
        "OpenCV, tokenizers) whose threads a fork does not copy.",
        next='Pass `multiprocessing_context="spawn"`, or first use what {place} calls in the '
        "worker.",
    ),
    Row(
        "dataloader",
        wait=r"^none$",
        end=_FORKED,
        likely="The worker sleeps in a call. If that takes a lock, it was probably held when the "
        "worker was forked.",
        next='Look at {place}, and try `multiprocessing_context="spawn"` or `num_workers=0`.',
    ),
    Row(
        "dataloader",
        wait=r"^io$",
        likely="The storage or server that the dataset reads from has stopped answering.",
        next="Check what is behind {target}, and give the read at {place} a timeout.",
    ),
    Row(
        "dataloader", next="Look at {place}; `num_workers=0` runs the same code in the rank itself."
    ),
    Row(
        "lock",
        call=r"^torch/utils/file_baton\.py:",
        likely="A build that was killed left its lock file behind.",
        next="If nothing is compiling, delete `lock` in the extension's `build_directory`, by "
        "default under TORCH_EXTENSIONS_DIR (~/.cache/torch_extensions).",
    ),
    Row(
        "lock",
        wait="file_lock",
        likely="Another rank holds the lock file while it waits for this one, or a dead process "
        "left it behind.",
        next="Find the holder with `lslocks`, and release the lock before any collective. If "
        "there is none, delete the file.",
    ),
    Row(
        "lock",
        wait="queue",
        next="Check that whatever feeds {place} is still alive, and give the wait a timeout.",
    ),
    Row(
        "lock", next="Find which thread should release it: `hangwatch dump --full` shows them all."
    ),
    Row(
        "io",
        next="Check the server, mount or reader behind {target}, and give the call at {place} a "
        "timeout.",
    ),
    Row("sleep", next="Check what {place} is waiting for, and bound the wait."),
    Row("stdin", next="Remove the prompt or breakpoint at {place}: nobody can answer it."),
    Row(
        "child",
        target=r"^pipe \(std",
        likely="The child has filled the pipe that takes its output, and nobody reads it.",
        next="Use `communicate()` in place of `wait()` at {place}, or send the output to a file.",
    ),
    Row(
        "child",
        end=r"^multiprocessing/pool\.py:(?:get|next)$",
        likely="No worker has a task. One that dies takes its task with it, and the pool does "
        "not notice.",
        next="Use `ProcessPoolExecutor` at {place}: it raises when a worker dies.",
    ),
    Row(
        "child",
        next="Find out why the child does not finish, and give the call at {place} a timeout.",
    ),
    Row("stopped", next="Resume it with `kill -CONT {pid}`, or detach the debugger."),
    Row(
        "exiting",
        call="destroy_process_group",
        likely="It left the loop early, perhaps by an exception that this teardown keeps "
        "from being "
        "printed.",
        next="Print the exception before `destroy_process_group()`, or skip the teardown "
        "on errors.",
    ),
    Row(
        "exiting",
        likely="Its main thread ended, often by an exception, and a non-daemon thread or a child "
        "keeps it alive.",
        next="Read the end of that rank's log. Make the thread a daemon, so that the launcher sees "
        "failures.",
    ),
    Row(
        "gpu",
        next="Check `dmesg` and `nvidia-smi` on that node, drain it, and restart from a "
        "checkpoint.",
    ),
    Row(
        "node_lost",
        likely="The node is down or cut off, or its agent was killed.",
        next="Check the node; if it is down, restart the job without it.",
    ),
    Row(
        "busy",
        next="If the work at {place} is meant to take this long, raise --busy-after and the "
        "process group's timeout.",
    ),
    Row(
        "unknown",
        next="`hangwatch doctor` on that node shows what cannot be read; `hangwatch dump --native` "
        "shows C++ frames.",
    ),
]
