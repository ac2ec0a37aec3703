"""Keeps what the probe in one rank has answered, for as long as the answer is still true."""

import math
from collections.abc import Callable

from hangwatch_agent.probe.client import Question
from hangwatch_agent.probe.facts import Raised, RecordAnswer
from hangwatch_agent.stacks.source import SourceReader
from hangwatch_agent.tracking.collectors import Collectors
from hangwatch_agent.tracking.processes.process import ProcessTracker
from hangwatch_agent.tracking.ranks.failure import Failure, describe_failure
from hangwatch_agent.tracking.ranks.progress import Progress
from hangwatch_agent.tracking.ranks.record import AnnotatedRecord, annotate_record

_ANSWER_S = 3.0
"""How long a probe may take to give its record before its silence is told instead."""
_MOVING_S = 0.3
"""Counts that have stood for less than this may be those of a healthy job."""
_RUNNING_RECORD_S = 20.0
"""A record of a running rank is told for this long after it was asked for."""


class RankProbe:
    """Asks the probe in one rank each question once for a standstill, and keeps its answers."""

    def __init__(
        self,
        process: ProcessTracker,
        sources: SourceReader,
        collectors: Collectors,
        source_pid: Callable[[], int],
        now: float,
    ) -> None:
        """`source_pid` gives a living process through whose root the source can be read."""
        self.link = process.probe = collectors.probes.link(process.pid, process.stat.start_ticks)
        self.progress = Progress(now, self.link.facts.is_silent)
        self.link.on_message = self._wake_if_news
        self.link.follow()
        self.wants_every_message = False
        self._process, self._sources, self._collectors = process, sources, collectors
        self._source_pid = source_pid
        self._exception_asked_at = self._record_asked_at = 0.0
        self._answer: RecordAnswer | None = None
        self._record: AnnotatedRecord | None = None
        self._running_asked_at = -math.inf
        self.running_record: AnnotatedRecord | None = None
        self._has_told_silence = self._job_is_failing = False
        self._failure: Failure | None = None

    def connect(self, now: float) -> None:
        if not self.link.is_connected:
            self._record_asked_at = 0.0
        self._collectors.connect_probe(self.link, now)
        self.read_exit_file()

    def read_exit_file(self) -> None:
        self.link.read_exit_file()
        if self.link.facts.uncaught:
            self.ask_for_last_record()

    def update(self, now: float) -> bool:
        """Take in the probe's messages, and tell whether a request for its record has ended."""
        facts = self.link.facts
        self.progress.take_counts(
            facts.counts, [facts.pauses.popleft() for _ in range(len(facts.pauses))]
        )
        answer, is_running = facts.answer, now - self._running_asked_at < _RUNNING_RECORD_S
        if not is_running:
            self.running_record = None
        if answer is self._answer or answer is None:
            is_overdue = 0 < self._record_asked_at < now - _ANSWER_S and not self._has_told_silence
            self._has_told_silence |= is_overdue
            return is_overdue
        self._record_asked_at, self._has_told_silence = 0.0, False
        self._record = None
        if answer.record:
            pid, started_at = self._source_pid(), self._process.started_at
            self._record = annotate_record(answer.record, self._sources, pid, started_at)
        if is_running:
            self.running_record = self._record
        self._answer = answer
        return True

    def ask_for_record(self, now: float) -> None:
        """Ask for its record, unless it has moved on since the request or has answered it."""
        counts = self.link.facts.counts
        is_moving = counts and self.progress.counts_advance(now) and counts.still_s < _MOVING_S
        is_wanted = not (is_moving or self._record_asked_at or self._holds())
        if self.link.is_connected and is_wanted:
            self._record_asked_at = now
            self.link.ask(Question.RECORD)

    def ask_for_running_record(self, now: float) -> None:
        """Ask a running rank for its record, to check for a desync, unless that was just done."""
        if self.link.is_connected and now - self._running_asked_at >= _RUNNING_RECORD_S:
            self._running_asked_at, self.running_record = now, None
            self.link.ask(Question.RECORD)

    def ask_for_last_record(self) -> None:
        """Ask for its record before its launcher ends it. Any thread may call this."""
        if not self._job_is_failing:
            self._job_is_failing = True
            if self.link.facts.counts:
                self.link.ask(Question.RECORD)

    def ask_for_exception(self, now: float, still_since: float) -> None:
        if self._exception_asked_at < still_since:
            self._exception_asked_at = now
            self.link.ask(Question.EXCEPTION)

    @property
    def record(self) -> AnnotatedRecord | None:
        """The rank's record, unless the rank has moved since the probe read it."""
        return self._record if self._holds() else None

    @property
    def record_error(self) -> str:
        """Why the probe gave no record when it was asked, or an empty string."""
        if self._has_told_silence and self._record_asked_at:
            reason = "it is stopped" if self._process.is_stopped else "a thread may hold the GIL"
            return f"the probe did not answer within {_ANSWER_S:g} s: {reason}"
        return self._answer.error if self._answer and self._holds() else ""

    def failure(self, still_since: float) -> Failure | None:
        """Return the rank's uncaught exception, or one that it still handles as it waits."""
        facts = self.link.facts
        handling = facts.handling if facts.handling and facts.handling.at >= still_since else None
        if (raised := facts.uncaught or handling) is None:
            return None
        if self._failure is None or self._failure.at != raised.at:
            self._failure = self._describe(raised)
        return self._failure

    def _describe(self, raised: Raised) -> Failure:
        pid, started_at = self._source_pid(), self._process.started_at
        return describe_failure(raised, self._sources, pid, started_at, self._collectors.settings)

    def _holds(self) -> bool:
        """Return whether the rank is still in the standstill that the last answer describes."""
        if (answer := self._answer) is None:
            return False
        then, now = answer.counts, self.link.facts.counts
        if then is None or now is None:
            is_same = then is now
        else:
            # A call that fails for the death of a peer counts as a change, but is no progress.
            is_same = then.issued == now.issued and (
                then.since == now.since or self._job_is_failing
            )
        depends_on_stack = answer.record.depends_on_stack if answer.record else now is None
        main = self._process.main
        # A thread that spins in its call counts as working, and one that polls changes its stack.
        has_left = depends_on_stack and min(main.place_since, main.frozen_since) > answer.at
        return is_same and (self._job_is_failing or not has_left)

    def _wake_if_news(self) -> None:
        """Wake the loop, from the client's thread. A healthy rank's messages wait for a round."""
        facts = self.link.facts
        has_turned = self.progress.is_standstill(facts.counts) != self.progress.counts_stand
        if has_turned or self.wants_every_message or facts.answer is not self._answer:
            self._collectors.wake()
