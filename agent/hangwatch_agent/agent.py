"""The agent's main loop."""

import contextlib
import logging
import math
import resource
import threading
import time
from collections.abc import Callable, Sequence

from hangwatch_agent.linux import procfs
from hangwatch_agent.tracking.collectors import Collectors, Settings
from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_agent.tracking.node import Node
from hangwatch_agent.tracking.on_request.local_dump import save_stacks
from hangwatch_agent.transport.commands import CommandHandler
from hangwatch_agent.transport.connection import CoordinatorConnection
from hangwatch_agent.transport.heartbeat_timer import BACKLOG_S, HeartbeatTimer
from hangwatch_proto.channel import Endpoint
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.exit_codes import CANCEL_EXIT_CODES

log = logging.getLogger(__name__)

_ROUND_WAIT_S = 0.5
"""How long the end of a round waits for its dumps, so that they make its heartbeat."""
_LAUNCHER_POLL_S = 0.2
"""Between looks at Lightning's first rank."""
_SHORTEST_WAIT_S = 0.005
_NO_RANKS_S = 10.0
"""After this long with no rank found, the agent says so."""
_LOCAL_DUMP_S = 30.0
"""With no coordinator, the stacks of a job that has stood still for this long are saved."""
_PARTING_S = 2.0
"""How long the agent stays to tell of a job that ended well."""
_GRACE_S = 600.0
"""How long a job may take to stop when asked. It may also ignore the request and go on."""
_MAX_OPEN_FILES = 1 << 16
"""Each watched process takes one descriptor."""


class Agent:
    """Observes one node in rounds, sends heartbeats, and carries out commands.

    Nothing here waits for long: slow work runs on other threads, and wakes the loop when done.
    """

    def __init__(self, settings: Settings, endpoint: Endpoint, *, linger_s: float = 60.0) -> None:
        """Once its job is over, it waits up to `linger_s` to tell a coordinator of a failure."""
        self._settings, self._endpoint, self._linger_s = settings, endpoint, linger_s
        self._root = require_process(settings.root_pid)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted_files = min(most_files, _MAX_OPEN_FILES)
        with contextlib.suppress(ValueError):  # A sandbox may refuse; exits are then polled for.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted_files, most_files))
        self._wake, self._stopping = threading.Event(), False
        self._collectors = Collectors(settings, self._wake.set)
        self._node = Node(self._collectors)
        self._connection = CoordinatorConnection(endpoint, self._wake.set)
        self._timer = HeartbeatTimer()
        self.commands = CommandHandler(self._node, self._collectors, self._connection, self._timer)
        self._round_at, self._is_in_round = -math.inf, False
        self._told_no_ranks = False
        self._interrupted_at = self._interrupted_until = self._hangup_at = 0.0
        self._exit_code: int | None = None
        self._dumped_locally: dict[str, float] = {}
        self._polls_launchers = False
        self.on_round: Callable[[Sequence[LocalJob]], None] = lambda jobs: None
        """Called after each round of observation. It must not block."""

    @property
    def exit_code(self) -> int | None:
        """The watched command's exit code, once it has ended."""
        return self._exit_code

    @property
    def failed_exit_code(self) -> int | None:
        """The watched command's exit code, if that is a failure and nobody asked it to stop."""
        code, was_asked = self._exit_code, time.monotonic() < self._interrupted_until
        return code if code and not was_asked and code not in CANCEL_EXIT_CODES else None

    def stop(self) -> None:
        self._stopping = True

    def note_interrupt(self) -> None:
        """The job has been asked to stop, so what follows is no failure."""
        now = time.monotonic()
        if now > self._interrupted_until:
            self._interrupted_at = now
        self._interrupted_until = now + _GRACE_S

    def note_hangup(self) -> None:
        """Note that the job has been sent SIGHUP, as when its terminal closes."""
        self._hangup_at = time.monotonic()

    def note_exit(self, code: int) -> None:
        """The watched command has ended with this code."""
        self._exit_code = code
        self._wake.set()

    def run(self) -> None:
        started_at, over_at = time.monotonic(), None
        try:
            while not self._stopping:
                self._wake.clear()
                now = time.monotonic()
                self._turn(now)
                if now - started_at > _NO_RANKS_S:
                    self._tell_if_no_ranks()
                if self._is_job_over():
                    over_at = over_at or now
                    if self._may_leave(now - over_at):
                        self._tell_if_no_ranks()
                        break
                self._wake.wait(self._wait_s())
            self._save_untold_failures()
        finally:
            self.commands.profiles.stop()
            self._connection.close()
            self._collectors.gpus.close()

    def _wait_s(self) -> float:
        due_at = self._round_at + (_ROUND_WAIT_S if self._is_in_round else self._node.round_s)
        waits_s = [min(due_at, self._node.wake_at) - time.monotonic()]
        if self._polls_launchers:
            waits_s.append(_LAUNCHER_POLL_S)
        if self._connection.has_backlog:
            waits_s.append(BACKLOG_S)
        return max(_SHORTEST_WAIT_S, min(waits_s))

    def _turn(self, now: float) -> None:
        node, errors, sampler = self._node, self._collectors.errors, self._collectors.sampler
        with errors.around("a round of observation"):
            self._polls_launchers = node.poll_launchers()
            self._timer.has_news |= node.take_news()
            if not self._is_in_round and now >= self._round_at + node.round_s:
                self._round_at, self._is_in_round = now, True
                node.observe(now)
                self._timer.has_news |= node.take_news()
            sampler.work()
        is_waiting = sampler.is_dumping and time.monotonic() < self._round_at + _ROUND_WAIT_S
        if ends_round := self._is_in_round and not is_waiting:
            self._is_in_round = False
            with errors.around("the end of a round"):
                self._timer.has_news |= node.review_kill_requests()
                node.restarts.review(time.monotonic())
                self._dump_locally_if_alone(now)
                self.commands.profiles.follow()
                self.on_round(node.jobs)
        while not self._connection.commands.empty():
            with errors.around("a command from the coordinator"):
                self.commands.obey(self._connection.commands.get())
        with errors.around("a heartbeat"):
            self.commands.dumps.answer_finished()
            self._send(now, ends_round=ends_round)

    def _send(self, now: float, *, ends_round: bool) -> None:
        for job in self._node.jobs:
            if now < self._interrupted_until and (job.has_failure or not job.living):
                job.told_to_stop_at = self._interrupted_at
            job.launcher_exit_code, job.hangup_at = self._exit_code, self._hangup_at
        timer, connection, dumps = self._timer, self._connection, self.commands.dumps
        is_due = timer.is_due(now, ends_round=ends_round, has_backlog=connection.has_backlog)
        is_wanted = is_due or timer.has_news or dumps.answered
        if is_wanted and connection.send(self._node, dumps.answered):
            timer.note_sent(now, was_due=is_due)
            dumps.answered = 0
        self._node.forget_delivered(self.commands.acknowledged)

    def _dump_locally_if_alone(self, now: float) -> None:
        if self._connection.is_connected:
            self._dumped_locally.clear()
            return
        for job in self._node.jobs:
            since = max((rank.no_progress_since for rank in job.living), default=now)
            if all(rank.process.is_stopped for rank in job.living):
                continue
            if now - since > _LOCAL_DUMP_S and self._dumped_locally.get(job.id, 0) < since:
                self._dumped_locally[job.id] = now
                save_stacks(job, self._endpoint.state_dir, "has stopped moving")

    def _tell_if_no_ranks(self) -> None:
        if self._node.has_seen_ranks or self._told_no_ranks:
            return
        self._told_no_ranks = True
        pid, closed = self._settings.root_pid, self._node.finder.closed_to_us
        log.warning(
            "no ranks found %s. %s",
            f"under pid {pid}" if pid else "on this node so far",
            f"{closed} Python processes belong to other users: run the agent as the job's user, "
            "or as root."
            if closed
            else "A rank is a Python process that has RANK and WORLD_SIZE set or a torch process "
            "group; the agent must run on its node, and see its PID namespace.",
        )

    def _is_job_over(self) -> bool:
        if self._settings.root_pid is None or self._exit_code is not None:
            return self._exit_code is not None
        stat, root = procfs.stat_or_none(self._settings.root_pid), self._root
        if stat and root and stat.start_ticks == root.start_ticks and stat.state not in "ZX":
            return False
        return not any(self._node.living())

    def _may_leave(self, waited_s: float) -> bool:
        failed = any(job.has_failure for job in self._node.jobs)
        return not self._node.jobs or waited_s > (self._linger_s if failed else _PARTING_S)

    def _save_untold_failures(self) -> None:
        for job in self._node.jobs:
            if job.has_failure and not job.interrupted and not self._connection.is_connected:
                save_stacks(job, self._endpoint.state_dir, "has failed")


def require_process(pid: int | None) -> procfs.Stat | None:
    try:
        return None if pid is None else procfs.stat(pid)
    except OSError:
        raise HangwatchError(
            f"there is no process with pid {pid}",
            "Give the launcher's pid as this PID namespace sees it, or leave out --pid to watch "
            "every job on the node.",
        ) from None
