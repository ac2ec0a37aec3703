"""Tells whether a job that Lightning's first rank launched was asked to stop.

That rank is also the launcher, so the signal goes to it. No signal can be seen from outside, but
what Lightning does about one can.
"""

import signal
import time
from collections.abc import Sequence
from functools import partial

from hangwatch_agent.linux import procfs
from hangwatch_agent.linux.exits import ProcessExit
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.ranks.rank import RankTracker
from hangwatch_agent.tracking.schedule import Priority

_SIGTERM_HANDLER = "_sigterm_notifier_fn"
_SIGTERM_CHECK = "_broadcast_sigterm_tensor"
"""At the start of each step, the other ranks ask the first here whether it has had SIGTERM."""
_EXCEPTION_EXIT_CODE = 1


class LightningShutdown:
    """Watches Lightning's first rank leave its training, and what the others do meanwhile."""

    def __init__(self, first: RankTracker, collectors: Collectors) -> None:
        self._first, self._collectors = first, collectors
        self._is_training = self._had_ctrl_c = False
        self._left_at = 0.0

    @property
    def is_watching(self) -> bool:
        return self._first.death is None

    def poll(self, ranks: Sequence[RankTracker]) -> None:
        """Call this several times a second: the others fail as soon as the first has shut down."""
        pid = self._first.pid
        stat = self._collectors.readers.try_read(("stat", pid), partial(procfs.stat, pid))
        # Lightning has its handler in place for exactly as long as the trainer runs.
        if stat is None or _handles_sigterm(stat) == self._is_training:
            return
        self._is_training = not self._is_training
        self._left_at = 0.0 if self._is_training else time.monotonic()
        for rank in ranks if self._left_at else ():
            if rank is not self._first:
                self._collectors.sampler.request(rank.process, Priority.URGENT)

    def note_first_failure(self, ending: ProcessExit, living: int) -> None:
        """Note a Ctrl-C, on which the first rank drops its SIGTERM handler and kills the rest."""
        last = ending.last_sibling
        if ending.code == -signal.SIGKILL and last and last.parent_pid != self._first.pid:
            self._had_ctrl_c = not _handles_sigterm(last) or living > 2

    def was_interrupted(self, ranks: Sequence[RankTracker]) -> bool:
        """Tell whether Ctrl-C or SIGTERM, and not a failure, has ended the job.

        On SIGTERM the first rank exits with 0, and may leave the others waiting for it.

        They then fail on the lost connection. Any other failure, or any signal, is a real one.
        """
        if self._had_ctrl_c:
            return True
        if self._first.death is None or self._first.death.ending.code != 0:
            return False
        failed = [rank for rank in ranks if rank.death and rank.death.ending.code != 0]
        return bool(failed) and all(map(self._was_left_waiting, failed))

    def _was_left_waiting(self, rank: RankTracker) -> bool:
        stack, sampled_at = rank.process.last_in_program
        functions = {frame.function for frame in stack or ()}
        is_checking = _SIGTERM_CHECK in functions and 0 < self._left_at < sampled_at
        has_raised = rank.death and rank.death.ending.code in (None, _EXCEPTION_EXIT_CODE)
        return bool(has_raised) and (_SIGTERM_HANDLER in functions or is_checking)


def _handles_sigterm(stat: procfs.Stat) -> bool:
    return bool(stat.caught_signals >> signal.SIGTERM - 1 & 1)
