"""The stream to the coordinator, reopened whenever it breaks."""

import contextlib
import logging
import queue
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc
import grpc._common

from hangwatch_agent.tracking.node import Node
from hangwatch_agent.transport.heartbeat import HeartbeatBuilder
from hangwatch_agent.transport.profile_delivery import ProfileDelivery
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.channel import HEARTBEAT_COMPRESSION, SERVICE, Endpoint
from hangwatch_proto.errors import HangwatchError

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_GRPC_WAKES_S = 10.0
"""A thread that waits in gRPC wakes this often, only so that a main thread can see signals.

Its default of 0.1 s makes up a sixth of a steady agent's cost, and there is no option for it.
"""
_QUIET_START_S = 2.0
"""For how long a failure to connect is not logged. A coordinator may be starting with us."""


@dataclass
class _Stream:
    """One open call to the coordinator, and the heartbeats on their way into it."""

    channel: grpc.Channel
    metadata: tuple[tuple[str, str], ...]
    builder: HeartbeatBuilder = field(default_factory=HeartbeatBuilder)
    outbox: queue.SimpleQueue[pb.Heartbeat | None] = field(default_factory=queue.SimpleQueue)


class CoordinatorConnection:
    """Keeps a stream to the coordinator open, on a thread of its own."""

    def __init__(self, endpoint: Endpoint, wake: Callable[[], None]) -> None:
        """`wake` is called, on that thread, when a command has been added to `commands`."""
        grpc._common.MAXIMUM_WAIT_TIMEOUT = _GRPC_WAKES_S
        self.commands: queue.SimpleQueue[pb.Command] = queue.SimpleQueue()
        self._endpoint, self._wake = endpoint, wake
        self._stream: _Stream | None = None
        self._sequence = 0
        self._closed = threading.Event()
        self._started_at = time.monotonic()
        self._complaint = self._problem = ""
        threading.Thread(target=self._run, name="coordinator", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        return self._stream is not None

    @property
    def has_backlog(self) -> bool:
        """Records are waiting for room in a heartbeat."""
        stream = self._stream
        return stream is not None and stream.builder.has_backlog

    def send(self, node: Node, answers_dump: int) -> bool:
        """Build and queue a heartbeat, unless there is no stream or it is backed up."""
        stream = self._stream
        if stream is None or stream.outbox.qsize() > 1:
            return False
        self._sequence += 1
        heartbeat = stream.builder.build(node, self._sequence)
        heartbeat.answers_dump = answers_dump
        stream.outbox.put(heartbeat)
        return True

    def begin_delivery(self, request_id: int) -> ProfileDelivery | None:
        """None if the stream on which the request came has since ended."""
        if stream := self._stream:
            with contextlib.suppress(ValueError):  # Its channel is just being closed.
                return ProfileDelivery(stream.channel, stream.metadata, request_id)
        return None

    def close(self) -> None:
        if not self.is_connected:
            self._complain()
        self._closed.set()
        if stream := self._stream:
            stream.outbox.put(None)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._converse()
            except grpc.RpcError as error:
                self._problem = str(self._endpoint.explain(error))
            except HangwatchError as error:
                self._problem = str(error)
            if time.monotonic() - self._started_at > _QUIET_START_S:
                self._complain()
            # Spread out, so that thousands of agents do not come back in the same instant.
            self._closed.wait(_RETRY_S * random.uniform(0.5, 1.5))

    def _complain(self) -> None:
        if self._problem != self._complaint and not self._closed.is_set():
            self._complaint = self._problem
            log.warning("%s Still trying.", self._problem.rstrip(".") + ".")

    def _converse(self) -> None:
        with self._endpoint.open() as (channel, metadata):
            stream = _Stream(channel, metadata)
            watch: grpc.StreamStreamMultiCallable[pb.Heartbeat, pb.Command] = channel.stream_stream(
                f"/{SERVICE}/Watch", pb.Heartbeat.SerializeToString, pb.Command.FromString
            )
            heartbeats = iter(stream.outbox.get, None)
            try:
                # The coordinator speaks first, once it has accepted the token.
                for command in watch(
                    heartbeats, metadata=stream.metadata, compression=HEARTBEAT_COMPRESSION
                ):
                    if self._stream is None and self._complaint:
                        log.warning("connected to the coordinator at %s", self._endpoint.address)
                    self._stream, self._complaint, self._problem = stream, "", ""
                    self.commands.put(command)
                    self._wake()
            finally:
                self._stream = None
                stream.outbox.put(None)
