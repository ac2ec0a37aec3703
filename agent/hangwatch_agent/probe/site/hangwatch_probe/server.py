"""The probe's thread, which sleeps until an agent connects and then answers it.

A question is one letter, and each answer is one line of JSON.
"""

from __future__ import annotations

import _socket

# Bound now, before anything like eventlet replaces them.
from _thread import allocate_lock
from select import POLLIN, POLLOUT, poll
from time import monotonic, thread_time

from . import collector, counters, files, groups
from .crashes import CrashStacks
from .exceptions import ExceptionReports
from .files import Descriptor
from .record import RecordReader
from .support import json_line, quietly
from .thread import ProbeThread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLLOW, PROGRESS, EXCEPTION, RECORD = b"f", b"p", b"e", b"r"
"""The questions. After FOLLOW, progress is told without being asked for."""

_READING_S = 0.2
_WHILE_MOVING, _WHILE_STANDING = (0.5, 1.4), (1.0, 1.2)
"""The range of the gaps between readings, as multiples of that. At a fixed rate they could keep
meeting the same part of a step.
"""
_MAX_CPU_SHARE = 0.01
"""With thousands of groups or members, readings are spaced out to cost no more than this."""
_TELL_EVERY = 5
_TELL_AFTER_EQUAL = 2
"""The start of a standstill is told at once, after this many equal readings."""
_LOOKING_S = 0.05
"""The gap between looks for questions. A launcher ends a failing job's ranks within twice that."""
_MAX_AGENTS = 8
_SENDING_S = 5.0
_PARTING_S = 1.0


class _Agent:
    """An agent that is connected to the probe."""

    def __init__(self, link: Descriptor) -> None:
        self.link = link
        self.follows = False


class Server:
    """Accepts agents, and answers them."""

    def __init__(
        self,
        thread: ProbeThread,
        records: RecordReader,
        exceptions: ExceptionReports,
        crashes: CrashStacks,
    ) -> None:
        self._thread, self._records = thread, records
        self._exceptions, self._crashes = exceptions, crashes
        self._listener, self._path = files.listen()
        self._agents: list[_Agent] = []
        self._until_stopped = allocate_lock()
        """It is held until `stop`, so that waiting for it is a sleep that `stop` ends."""
        self._until_stopped.acquire()
        self._is_stopping = False
        self._next_reading_at = self._reading_cost_s = 0.0
        self._untold_readings = 0

    def start(self) -> None:
        try:
            self._thread.start(self._run)
        except RuntimeError:
            self.close()

    def stop(self) -> None:
        """A thread that wakes while Python shuts down is killed, which can abort the process."""
        if self._is_stopping:
            return
        self._is_stopping = True
        self._until_stopped.release()
        if self._listener.is_ours:
            self._listener.as_socket(lambda listener: listener.shutdown(_socket.SHUT_RDWR))
        if self._listener.is_ours or self._agents:
            self._thread.join(_PARTING_S)

    def close(self) -> None:
        for descriptor in [self._listener, self._path, *(agent.link for agent in self._agents)]:
            descriptor.close()

    def _run(self) -> None:
        try:
            while self._serve_once():
                pass
        finally:
            quietly(self._crashes.check_file)
            quietly(self.close)

    def _serve_once(self) -> bool:
        waiting = poll()
        for descriptor in [self._listener, *(agent.link for agent in self._agents)]:
            waiting.register(descriptor.number, POLLIN)
        is_followed = any(agent.follows for agent in self._agents)
        if self._agents:
            self._wait(waiting, self._next_reading_at if is_followed else monotonic() + _READING_S)
        else:
            collector.resume_during(waiting.poll)
        if self._is_stopping or not self._listener.is_ours:
            return False
        ready = dict(waiting.poll(0))
        quietly(self._exceptions.report_uncaught)
        for agent in [agent for agent in self._agents if agent.link.number in ready]:
            self._answer(agent)
        if self._listener.number in ready:
            self._accept()
        if is_followed and monotonic() >= self._next_reading_at:
            quietly(self._crashes.check_file)
            self._take_reading()
        return True

    def _wait(self, waiting: Any, deadline: float) -> None:
        """Sleep until a descriptor is ready, or until the deadline.

        Waiting in `poll` would make a list at each wake-up, before a garbage collection can be
        held off. So the thread sleeps in a way that makes no object, and looks in between.
        """
        while deadline - monotonic() > _LOOKING_S:
            self._sleep(_LOOKING_S)
            if self._is_stopping or waiting.poll(0):
                return
        self._sleep(max(0.0, deadline - monotonic()))

    def _sleep(self, seconds: float) -> None:
        collector.resume_during(self._until_stopped.acquire, True, seconds)

    def _accept(self) -> None:
        accepted = quietly(self._listener.as_socket, lambda listener: listener._accept()[0])
        link = None if accepted is None else quietly(Descriptor, accepted)
        if link is None:  # Out of descriptors. The agent is still queued, so we must not spin.
            self._sleep(_READING_S)
        elif len(self._agents) >= _MAX_AGENTS:
            link.close()
        else:
            agent = _Agent(link)
            self._set_agents([*self._agents, agent])
            self._send(agent, {"identity": quietly(groups.identity)})

    def _set_agents(self, agents: list[_Agent]) -> None:
        self._agents, self._exceptions.has_agent = agents, bool(agents)

    def _drop(self, agent: _Agent) -> None:
        agent.link.close()
        self._set_agents([other for other in self._agents if other is not agent])

    def _answer(self, agent: _Agent) -> None:
        questions = agent.link.is_ours and quietly(agent.link.receive)
        if not questions:
            self._drop(agent)
            return
        if FOLLOW in questions and not any(other.follows for other in self._agents):
            self._records.restart_counting()  # When the counts last changed is no longer known.
        agent.follows |= FOLLOW in questions
        if EXCEPTION in questions:
            self._send(agent, {"handling": quietly(self._exceptions.in_hand)})
        if RECORD in questions:
            self._send(agent, self._records.read())
        if PROGRESS in questions:
            self._take_reading(asker=agent)

    def _take_reading(self, asker: _Agent | None = None) -> None:
        counter, began = self._records.counter, thread_time()
        had_stood = counter.equal_readings >= _TELL_AFTER_EQUAL
        if asker is None and counter.changes:
            quietly(self._records.places.sample, monotonic() - self._next_reading_at)
        quietly(counter.read)
        cost_s, self._reading_cost_s = self._reading_cost_s, thread_time() - began
        cost_s = min(cost_s, self._reading_cost_s)  # One slow reading shows no lasting cost.
        least, most = _WHILE_STANDING if counter.equal_readings else _WHILE_MOVING
        factor = least + (most - least) * (began * 1e6 % 1)  # Nanoseconds are random enough.
        self._next_reading_at = monotonic() + factor * max(_READING_S, cost_s / _MAX_CPU_SHARE)
        self._untold_readings += 1
        is_news = counter.equal_readings == _TELL_AFTER_EQUAL or (
            had_stood and not counter.equal_readings
        )
        if not (asker or is_news or self._untold_readings >= _TELL_EVERY):
            return
        self._untold_readings = 0
        message = {
            "identity": quietly(groups.identity),
            "counts": counter.message(),
            "calls_error": counter.error,
            "places": self._records.places.message(),
            "steps": quietly(counters.steps),
        }
        for agent in [agent for agent in self._agents if agent.follows or agent is asker]:
            self._send(agent, message)

    def _send(self, agent: _Agent, message: dict[str, Any]) -> None:
        """An agent that does not read is dropped. It can connect again."""
        data, deadline = quietly(json_line, message), monotonic() + _SENDING_S
        while data and agent.link.is_ours and not self._is_stopping and monotonic() < deadline:
            try:
                data = data[agent.link.send(data) :]
            except BlockingIOError:
                waiting = poll()
                waiting.register(agent.link.number, POLLOUT)
                waiting.register(self._listener.number, 0)  # For its shutdown.
                collector.resume_during(waiting.poll, _SENDING_S * 1000)
            except OSError:
                break
        if data:
            self._drop(agent)
