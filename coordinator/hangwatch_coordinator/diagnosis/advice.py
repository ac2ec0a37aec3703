"""What a hang most likely means, and what to do about it. The first row that fits wins."""

import re
from dataclasses import dataclass

from hangwatch_coordinator.stacks import Frame, Stack


@dataclass(frozen=True)
class Situation:
    cause: str
    stack: Stack | None
    """The culprit's main thread."""
    frame: Frame | None
    """The line that is blamed."""
    other_stacks: tuple[Stack, ...] = ()
    guard: str = ""
    """The `if`, `except` or `finally` that only the culprit is under."""
    wait: str = ""
    end_stack: Stack | None = None
    target: str = ""
    """These three describe the end of the culprit's wait, which may be in a worker."""
    has_exception: bool = False
    is_decided: bool = True
    pid: int = 0


@dataclass(frozen=True)
class Row:
    """Each pattern that is given must match. The texts may use {place}, {pid} and {target}."""

    cause: str
    next: str
    likely: str = ""
    stack: str = ""
    others: str = ""
    guard: str = ""
    wait: str = ""


_RANK_GUARD = r"rank|is_(?:local_)?main|is_master|is_global_zero|process_zero|process_index"

ROWS = [
    Row(
        "divergent_call",
        guard=r"^(?:finally|except)",
        likely="An exception was raised, and this clean-up hangs before its traceback is printed.",
        next="Print the exception first, and call no collective while handling one.",
    ),
    Row(
        "divergent_call",
        guard=_RANK_GUARD,
        next="Move the collective at {place} out of the rank check: every rank must call it.",
    ),
    Row(
        "divergent_call",
        guard=r".",
        likely="The condition depends on this rank's data, so it was true here and not elsewhere.",
        next="Make every rank reach {place}: all_reduce the condition first, or drop the "
        "collective.",
    ),
    Row(
        "divergent_call",
        others=r"autograd/.*backward",
        likely="The ranks ran different numbers of steps: uneven batches, or a skipped step.",
        next="Give every rank the same number of steps, or wrap the loop in DDP's `model.join()`.",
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
        wait=r"^(?:lock|futex)$",
        likely="The lock was held when the worker was forked, so nothing in the worker can "
        "release it.",
        next='Create the lock in `worker_init_fn`, or pass `multiprocessing_context="spawn"`.',
    ),
    Row(
        "dataloader", next="Look at {place}; `num_workers=0` runs the same code in the rank itself."
    ),
    Row(
        "lock",
        stack=r"file_baton",
        likely="A build that was killed left its lock file behind.",
        next="If nothing is compiling, delete `lock` under TORCH_EXTENSIONS_DIR "
        "(~/.cache/torch_extensions).",
    ),
    Row(
        "lock",
        wait="file_lock",
        next="Find who holds the lock file (`lslocks`), or delete it if it is stale.",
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
        next="Find out why the child does not finish, and give the call at {place} a timeout.",
    ),
    Row("stopped", next="Resume it with `kill -CONT {pid}`, or detach the debugger."),
    Row(
        "exiting",
        stack="destroy_process_group",
        likely="It left the loop early, perhaps by an exception that this teardown keeps from being "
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


def advise(situation: Situation) -> tuple[list[str], list[str]]:
    """What is likely, and what to do next."""
    row = next((row for row in ROWS if _fits(row, situation)), None)
    if row is None:
        return [], []
    words = {
        "place": situation.frame.place if situation.frame else "that line",
        "pid": situation.pid,
        "target": situation.target or "it",
    }
    return [row.likely.format(**words)] if row.likely else [], [row.next.format(**words)]


def _fits(row: Row, situation: Situation) -> bool:
    if row.cause != situation.cause or not (situation.is_decided or not (row.guard or row.others)):
        return False
    tests = [
        (row.stack, situation.stack.signature if situation.stack else ""),
        (row.others, "\n".join(stack.signature for stack in situation.other_stacks)),
        (row.guard, situation.guard),
        (row.wait, situation.wait),
    ]
    return all(re.search(pattern, text, re.M) for pattern, text in tests if pattern)
