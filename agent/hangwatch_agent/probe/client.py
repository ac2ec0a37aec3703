"""The agent's links to the probes of the processes that it watches."""

import contextlib
import enum
import math
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Container

from hangwatch_agent.base.frames import RawFrame
from hangwatch_agent.probe import descriptors
from hangwatch_agent.probe.crash_text import crashed_stack
from hangwatch_agent.probe.facts import Dump, ProbeFacts

_MAX_LINE_BYTES = 4 << 20
_MAX_EXIT_FILE_BYTES = 8 << 20
_MAX_EXIT_LINES = 8
_HEAD_BYTES = 4096
"""The start of an exit file holds the latest steps. What the process writes as it dies follows."""
_LONGEST_FAST_S = 60
_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 60.0


class Question(enum.Enum):
    """What a probe can be asked. The answers show up in its link's `facts`."""

    FOLLOW = b"f"
    """Tell of progress from now on: every 1 to 3 s, and at once as a standstill begins or ends."""
    PROGRESS = b"p"
    """Tell the counts of calls and the steps now."""
    EXCEPTION = b"e"
    """Tell which exception the main thread is handling."""
    RECORD = b"r"
    """Give the rank's groups and its last calls."""
    STACKS = b"t"
    """Give a dump of all Python threads."""
    SAMPLE_FAST = b"s"
    """Take 40 samples a second, for as many seconds as this comes in a row."""
    SAMPLE_THREAD = b"o"
    """Sample the thread whose handle comes before this in digits, or for 0 the main one."""


class ProbeLink:
    """The agent's link to the probe in one process, which may have none."""

    def __init__(self, pid: int, start_ticks: int, client: "ProbeClient") -> None:
        self.pid, self.start_ticks = pid, start_ticks
        self.facts = ProbeFacts()
        self.has_answered = threading.Event()
        self.on_message: Callable[[], None] | None = None
        """Called on the client's thread."""
        self._client = client
        self._socket: socket.socket | None = None
        self._received = bytearray()
        self._arrival = threading.Condition()
        self._is_followed = False
        self._exit_file: _ExitFile | None = None
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S

    @property
    def is_connected(self) -> bool:
        return self._socket is not None

    @property
    def has_exit_file(self) -> bool:
        return self._exit_file is not None

    def should_connect(self, now: float) -> bool:
        """Return whether to try again. A process that has just started has no probe yet."""
        return self._socket is None and now >= self._retry_at

    def connect(self) -> None:
        """Connect to the probe, if there is one. This reads /proc, so it needs a deadline."""
        self._retry_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        link = descriptors.connect(self.pid)
        if (descriptor := descriptors.open_exit_file(self.pid)) is not None:
            self._exit_file = _ExitFile(descriptor, self._exit_file)
        if link is not None:
            self._socket, self._received = link, bytearray()
            self._client.listen_to(link, self)
            if self._is_followed:
                self.ask(Question.FOLLOW)

    def follow(self) -> None:
        self._is_followed = True
        self.ask(Question.FOLLOW)

    def ask(self, question: Question) -> None:
        if question in (Question.PROGRESS, Question.STACKS) and self.is_connected:
            self.facts.expect_answer(time.monotonic())
        self._send(question.value)

    def sample_fast(self, duration_s: float) -> None:
        """Have the probe sample eight times as often for a while, and tell of it each second."""
        self._send(Question.SAMPLE_FAST.value * min(math.ceil(duration_s), _LONGEST_FAST_S))

    def sample_thread(self, handle: int) -> None:
        """Have the probe sample this thread, or for 0 the main one, unless it does already."""
        if handle != self.facts.sampled_thread:
            self._send(b"%d%b" % (handle, Question.SAMPLE_THREAD.value))

    def dump(self, timeout_s: float) -> Dump | None:
        """Wait for a dump of all Python threads. None means that py-spy has to make it."""
        before = self.facts.dump
        self.ask(Question.STACKS)
        with self._arrival:
            self._arrival.wait_for(
                lambda: self.facts.dump is not before or not self.is_connected, timeout_s
            )
        dump = self.facts.dump
        return dump if dump and dump is not before and dump.threads else None

    def hang_up(self) -> None:
        self._is_followed, self.on_message = False, None
        if link := self._socket:
            with contextlib.suppress(OSError):  # It has just gone.
                link.shutdown(socket.SHUT_RDWR)

    def read_exit_file(self) -> None:
        """Take in an uncaught exception and its record, and a probe's last steps once it ends."""
        if exit_file := self._exit_file:
            head = [exit_file.head()] if self._has_hung_up() else []
            for line in [*exit_file.new_messages(), *head]:
                self.facts.take(line, time.monotonic())

    def crashed_stack(self) -> list[RawFrame]:
        """Return the stack that the process wrote as a signal killed it, if it wrote one."""
        return crashed_stack(self._exit_file.text()) if self._exit_file else []

    def receive(self, link: socket.socket) -> bool:
        """Take in what has arrived, and return whether the link is still open."""
        try:
            data = link.recv(1 << 18)
        except OSError:
            data = b""
        self._received += data
        if len(self._received) > _MAX_LINE_BYTES:
            reason = f"the record is over the limit of {_MAX_LINE_BYTES >> 20} MiB"
            self.facts.refuse_record(reason, time.monotonic())
            data = b""
        if not data:
            if self.has_answered.is_set():  # Otherwise it has refused us, and will again.
                self._retry_s = _FIRST_RETRY_S
            self._socket = None
            self.has_answered.clear()
        elif b"\n" in data:
            *lines, self._received[:] = self._received.split(b"\n")
            for line in lines:
                self.facts.take(bytes(line), time.monotonic())
            self.has_answered.set()
        with self._arrival:
            self._arrival.notify_all()
        if on_message := self.on_message:
            on_message()
        return bool(data)

    def _send(self, questions: bytes) -> None:
        if link := self._socket:
            with contextlib.suppress(OSError):  # Its queue is full, or it has just gone.
                link.send(questions, socket.MSG_NOSIGNAL)

    def _has_hung_up(self) -> bool:
        """Ask the kernel, since an exit may be noticed before the client's thread sees the end."""
        link = self._socket
        try:
            return link is None or bool(link.send(b"", socket.MSG_NOSIGNAL))
        except OSError:
            return True


class _ExitFile:
    """Our descriptor of a probe's exit file, which stays readable after the process's death."""

    def __init__(self, descriptor: int, earlier: "_ExitFile | None") -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._inode = descriptor, os.fstat(descriptor).st_ino
        is_same_file = earlier is not None and earlier._inode == self._inode
        self._offset: int = earlier._offset if earlier and is_same_file else _HEAD_BYTES

    def head(self) -> bytes:
        return os.pread(self._descriptor, _HEAD_BYTES, 0).partition(b"\n")[0]

    def new_messages(self) -> list[bytes]:
        data = self._read_from(self._offset)
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [line for line in whole.split(b"\n") if line.startswith(b"{")][:_MAX_EXIT_LINES]

    def text(self) -> str:
        return self._read_from(_HEAD_BYTES).decode(errors="replace")

    def _read_from(self, offset: int) -> bytes:
        size = min(os.fstat(self._descriptor).st_size, _MAX_EXIT_FILE_BYTES)
        return os.pread(self._descriptor, size - offset, offset) if size > offset else b""


class ProbeClient:
    """Keeps a link for each process, and reads them all on one thread."""

    def __init__(self) -> None:
        self._links: dict[int, ProbeLink] = {}
        self._open: dict[int, tuple[socket.socket, ProbeLink]] = {}
        self._poll = select.epoll()
        threading.Thread(target=self._run, name="probes", daemon=True).start()

    def link(self, pid: int, start_ticks: int) -> ProbeLink:
        known = self._links.get(pid)
        if known is None or known.start_ticks != start_ticks:
            known = self._links[pid] = ProbeLink(pid, start_ticks, self)
        return known

    def identity(self, pid: int) -> tuple[int, int] | None:
        link = self._links.get(pid)
        return link.facts.identity if link and link.is_connected else None

    def keep_only(self, pids: Container[int]) -> None:
        self._links = {pid: link for pid, link in self._links.items() if pid in pids}

    def listen_to(self, link: socket.socket, owner: ProbeLink) -> None:
        self._open[link.fileno()] = link, owner
        self._poll.register(link, select.EPOLLIN)

    def _run(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll():
                link, owner = self._open[descriptor]
                if not owner.receive(link):
                    self._poll.unregister(link)
                    del self._open[descriptor]
                    link.close()
