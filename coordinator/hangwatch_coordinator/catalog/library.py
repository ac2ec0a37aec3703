"""The shape of the catalog's entry on a library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from hangwatch_coordinator.model.advice import Advice
from hangwatch_coordinator.model.terms import Cause


class Mark(Enum):
    """Something that a stack shows, apart from what it waits for."""

    ROUTINE = auto()
    """A call in which the ranks of a healthy job wait on every step."""
    OCCASIONAL = auto()
    """Logging, metrics or checkpoints: where collectives are called by mistake."""
    SUBGROUP = auto()
    """A call that is commonly made on a part of the job's ranks."""
    POLLING_CALL = auto()
    """A call that keeps waking, or spins, while it waits for other ranks."""
    AWAITS_REMOTE_WORK = auto()
    """A wait for processes that are no ranks, and may be working for all we know."""
    SYNCS_LOGGED_VALUES = auto()
    ON_ONE_RANK = auto()
    """A decorator that runs its function on rank 0 alone."""
    SIGNAL_HANDLER = auto()
    IN_TRAINER_STEP = auto()
    """Hugging Face's Trainer is in a step or a callback, which may have called the user's code."""
    REDUCES_SHARDS = auto()
    IN_DDP_STEP = auto()
    POLLS_STORE = auto()
    """It asks a store again and again whether all ranks have come, so its traffic is no work."""
    DATA_WORKER = auto()
    IDLE_DATA_WORKER = auto()
    FORKS_DATA_WORKER = auto()
    """A child that shows this is a worker that has not yet returned from the fork."""
    PIN_MEMORY = auto()
    POOL_THREAD = auto()
    POOL_PROCESS = auto()
    SENDER_THREAD = auto()
    """A thread of `multiprocessing` that only sends to other processes, as a worker's batches."""
    LAUNCHER = auto()
    CANCELLED_LAUNCHER = auto()
    """It stops its ranks because it was itself told to stop."""
    SPAWNED_RANK = auto()
    HELPER_PROCESS = auto()
    PIPELINE = auto()
    WORKER = auto()
    """The main thread of a process that takes tasks or requests, with or without one."""
    TASK = auto()
    """A thread that runs a task of such a process."""
    IDLE = auto()
    """Where such a process waits for its next task."""
    POLLS_FOR_WORK = auto()
    """A loop that may burn CPU, and call other ranks, while there is nothing to do."""
    AWAITS_WORKERS = auto()
    """Where a server's engine waits for the answer to a request."""
    DISMISSED_WITH_CODE_1 = auto()
    """A worker that exits with 1 when it is told to end, and not when its task fails."""


MARKS_OF_THE_CALL = (
    Mark.ROUTINE,
    Mark.OCCASIONAL,
    Mark.SUBGROUP,
    Mark.POLLING_CALL,
    Mark.AWAITS_REMOTE_WORK,
)
"""These are looked for only in the frames inside the user's innermost line."""


@dataclass(frozen=True)
class Library:
    """What the frames of one library show apart from waits, and the advice for hangs inside it.

    Patterns are regular expressions for `path:function` lines, innermost first, with the path as
    it is within site-packages: `^torch/cuda/streams\\.py:synchronize$`.
    """

    marks: Mapping[Mark, str] = field(default_factory=dict)
    advice: Mapping[Cause, tuple[Advice, ...]] = field(default_factory=dict)
    """The first that fits is used, ahead of the general advice for that cause."""


ON_EVERY_RANK = "Call it at {place} on every rank"
IN_STEP = (
    r"^torch/autograd/.*backward$|^deepspeed/runtime/engine\.py:(?:backward|step)$"
    r"|:_broadcast_sigterm_tensor$"
)
"""A pattern for the waits of an ordinary training step."""
IN_BACKWARD = r"^torch/autograd/.*backward$"
FURTHER_OUT = r"[\s\S]*"
"""Joins the pattern for a frame to that for one of its callers."""
IN_DDP_BACKWARD = rf"\A(?!{FURTHER_OUT}^deepspeed/){IN_BACKWARD}"
"""A pattern for a backward pass in which no library of sharded models shows."""
