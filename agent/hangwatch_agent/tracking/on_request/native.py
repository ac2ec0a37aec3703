"""Native stacks, which pause a rank while they are read."""

import threading
from collections.abc import Sequence

from hangwatch_agent.stacks.pyspy import StackError
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.sampling.dump import dump_with_py_spy

_one_at_a_time = threading.Lock()
"""A process can have only one tracer."""


def take_native_stacks(ranks: Sequence[RankTracker]) -> None:
    """Take each rank's native stack. That takes 0.6 s a rank, so it runs on a reader thread."""
    with _one_at_a_time:
        for rank in ranks:
            rank.native_stack = None
            # py-spy cannot pause a stopped process, and would block on one in state D.
            if rank.death or rank.process.state not in "RS":
                continue
            rank.is_paused_by_us = True
            try:
                rank.native_stack = dump_with_py_spy(rank.process, native=True).threads[0].stack
            except StackError:
                continue
            finally:
                rank.is_paused_by_us = False
