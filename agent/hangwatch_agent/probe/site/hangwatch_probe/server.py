"""The probe's thread, which sleeps until an agent connects and then answers it.

A question is one letter, which may follow a number. Each answer is one line of JSON.
"""

from __future__ import annotations

import _socket

# Bound now, before anything like eventlet replaces them.
from select import POLLOUT, poll
from time import monotonic

from . import collector, failures, files, groups
from .crashes import CrashStacks
from .exceptions import ExceptionReports
from .files import Descriptor, ExitFile
from .progress import READING_S, Progress
from .record import RecordReader
from .support import json_line, quietly
from .thread import ProbeThread
from .waiting import Waiter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLLOW, PROGRESS, EXCEPTION, RECORD, STACKS, SAMPLE_FAST = b"f", b"p", b"e", b"r", b"t", b"s"
SAMPLE_THREAD = b"o"
"""The questions, which `Question` in the agent's client.py explains."""

_NO_PART_OF_A_THREAD = bytes(set(range(256)).difference(b"0123456789" + SAMPLE_THREAD))
_MAX_DIGITS = 20
_MAX_AGENTS = 8
_SENDING_S = 5.0
_PARTING_S = 1.0


class _Agent:
    """An agent that is connected to the probe."""

    def __init__(self, link: Descriptor) -> None:
        self.link = link
        self.follows = False
        self._digits = b""

    def named_threads(self, questions: bytes) -> list[int]:
        """Return the threads that it asks to have sampled. A number may arrive in two parts."""
        text = self._digits + questions.translate(None, _NO_PART_OF_A_THREAD)
        *numbers, rest = text.split(SAMPLE_THREAD)
        self._digits = rest[:_MAX_DIGITS]
        return [int(number or 0) for number in numbers]


class Server:
    """Accepts agents, and answers them."""

    def __init__(
        self,
        thread: ProbeThread,
        records: RecordReader,
        exceptions: ExceptionReports,
        crashes: CrashStacks,
        exit_file: ExitFile,
    ) -> None:
        self._thread, self._records = thread, records
        self._exceptions, self._crashes = exceptions, crashes
        self._exit_file, self._progress = exit_file, Progress(records, exit_file, crashes)
        self._listener, self._path = files.listen()
        self._waiter = Waiter()
        self._set_agents([])
        self._is_stopping = False

    def start(self) -> None:
        try:
            self._thread.start(self._run)
        except RuntimeError:
            self.close()
            raise

    def stop(self) -> None:
        """End the thread. If it woke while Python shuts down, the process could abort."""
        if self._is_stopping:
            return
        self._is_stopping = True
        self._waiter.stop()
        if self._listener.is_ours:
            self._listener.as_socket(lambda listener: listener.shutdown(_socket.SHUT_RDWR))
        if self._listener.is_ours or self._agents:
            self._thread.join(_PARTING_S)
        if not self._thread.is_running and self._is_followed:
            self._progress.read_last_steps()

    def close(self) -> None:
        for descriptor in [self._listener, self._path, *(agent.link for agent in self._agents)]:
            descriptor.close()
        self._progress.close()

    def _run(self) -> None:
        try:
            while self._serve_once():
                pass
            quietly(self._tell_last_samples)
        except Exception as error:
            failures.note("anything, as its thread has ended", error, is_final=True)
        finally:
            quietly(failures.write_to, self._exit_file)
            quietly(self._crashes.check_file)
            quietly(self.close)

    def _serve_once(self) -> bool:
        """Wait, and do what has become due. Return whether to go on.

        Each system call lets go of the GIL, and getting it back holds up the job once more. So a
        wake-up with no question makes as few as it can.
        """
        is_followed = self._is_followed
        if is_followed:
            ready = self._waiter.wait(max(0.0, self._progress.due_at - monotonic()))
        else:
            ready = self._waiter.wait(READING_S) if self._agents else self._waiter.wait_for_ever()
        if self._is_stopping or (ready and not self._listener.is_ours):
            return False
        failures.noting("exceptions", self._exceptions.report_uncaught)
        if ready:
            for agent in [agent for agent in self._agents if agent.link.number in ready]:
                self._answer(agent)
            if self._listener.number in ready:
                self._accept()
        if is_followed and self._progress.read_if_due():
            self._tell_followers()
        return bool(self._agents) or self._listener.is_ours

    def _accept(self) -> None:
        accepted = quietly(self._listener.as_socket, lambda listener: listener._accept()[0])
        link = None if accepted is None else quietly(Descriptor, accepted)
        if link is None:  # Out of descriptors. The agent is still queued, so we must not spin.
            self._waiter.sleep(READING_S)
        elif len(self._agents) >= _MAX_AGENTS:
            link.close()
        else:
            agent = _Agent(link)
            self._set_agents([*self._agents, agent])
            self._progress.open()
            self._send(agent, {"identity": quietly(groups.identity)})

    def _set_agents(self, agents: list[_Agent]) -> None:
        self._agents, self._exceptions.has_agent = agents, bool(agents)
        self._is_followed = any(agent.follows for agent in agents)
        self._waiter.watch([self._listener.number, *(agent.link.number for agent in agents)])

    def _drop(self, agent: _Agent) -> None:
        agent.link.close()
        self._set_agents([other for other in self._agents if other is not agent])

    def _answer(self, agent: _Agent) -> None:
        questions = agent.link.is_ours and quietly(agent.link.receive)
        if not questions:
            self._drop(agent)
            return
        if FOLLOW in questions:
            self._progress.add_follower(is_first=not self._is_followed)
            agent.follows = self._is_followed = True
        for thread in agent.named_threads(questions):
            self._records.sampler.turn_to(thread)
        if SAMPLE_FAST in questions:
            self._progress.sample_fast(questions.count(SAMPLE_FAST))
        if EXCEPTION in questions:
            self._send(agent, {"handling": failures.noting("exceptions", self._exceptions.in_hand)})
        if RECORD in questions:
            self._send(agent, {**self._records.read(), **failures.message()})
        if PROGRESS in questions:
            self._progress.read_for_question()
            if agent.follows:
                self._tell_followers()
            else:
                self._send(agent, self._progress.message())
        if STACKS in questions:
            self._send(agent, {"dump": self._progress.dump(), **failures.message()})

    def _tell_followers(self) -> None:
        message = {**self._progress.message(), **self._progress.samples_message()}
        for agent in [agent for agent in self._agents if agent.follows]:
            self._send(agent, message)

    def _tell_last_samples(self) -> None:
        """Send the samples that are still held. It tries once, so no agent delays the exit."""
        data = json_line({"samples": self._records.sampler.message()})
        for agent in self._agents:
            if agent.follows and agent.link.is_ours:
                agent.link.send(data)

    def _send(self, agent: _Agent, message: dict[str, Any]) -> None:
        """Send a message, with the probe's clock. An agent that does not read is dropped."""
        now = monotonic()
        data = failures.noting("messages", json_line, {**message, "now": int(1000 * now)})
        deadline = now + _SENDING_S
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
