"""The coordinator's gRPC server."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from hangwatch_coordinator.ingest.decoding import HeartbeatRefused
from hangwatch_coordinator.rpc.calls import Context, check_token
from hangwatch_coordinator.rpc.health import health_handlers
from hangwatch_coordinator.rpc.other_releases import OtherReleases
from hangwatch_coordinator.rpc.profile_service import profile_handlers
from hangwatch_coordinator.rpc.queries import Queries, answer_runs
from hangwatch_coordinator.runs.lookup import RunArchive
from hangwatch_coordinator.tracking.registry import AgentStream
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.channel import SERVICE
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.tokens import Tokens

log = logging.getLogger(__name__)

_MOST_QUEUED_COMMANDS = 256
_HEARTBEATS_PER_S, _RECORDS_PER_S, _BYTES_PER_S = 20, 20_000, 2 << 20
_BURST_S = 10.0
"""A stream may send this much ahead of those rates. Beyond that, it is read more slowly."""
_HEARTBEATS_PER_TURN = 32
"""At most this many heartbeats are handled in one turn of the event loop.

Thousands that arrive at once would otherwise keep ticks and queries waiting.
"""
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second coordinator would silently share the port.
    ("grpc.max_receive_message_length", limits.HEARTBEAT_BYTES),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
]


def build_server(queries: Queries, runs: RunArchive, tokens: Tokens) -> grpc.aio.Server:
    """Return the gRPC server with all its services. It has no port yet, and is not started."""
    service = _Service(queries, tokens)
    # A dump makes agents work, and may pause ranks, so it is not mere reading.
    unary = {
        "Status": partial(service.answer, queries.status, True),
        "Incidents": partial(service.answer, queries.incidents, True),
        "Runs": partial(service.answer, partial(answer_runs, runs), True),
        "Dump": partial(service.answer, queries.dump, False),
    }
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        name: grpc.unary_unary_rpc_method_handler(handler, None, pb.Answer.SerializeToString)
        for name, handler in unary.items()
    }
    handlers["Watch"] = grpc.stream_stream_rpc_method_handler(
        service.watch, None, pb.Command.SerializeToString
    )
    server = grpc.aio.server(options=_OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_generic_rpc_handlers([profile_handlers(queries, tokens)])
    server.add_generic_rpc_handlers([health_handlers(queries.engine)])
    server.add_generic_rpc_handlers([OtherReleases(tokens)])
    return server


class _Service:
    """Handles the calls: checks each one's token, and passes it to the engine."""

    def __init__(self, queries: Queries, tokens: Tokens) -> None:
        self._engine, self._tokens = queries.engine, tokens
        self._last_refusal = ""
        self._turns = asyncio.Semaphore(_HEARTBEATS_PER_TURN)

    async def answer(
        self,
        ask: Callable[[pb.Query], Awaitable[Mapping[str, object]]],
        to_read: bool,
        data: bytes,
        context: Context,
    ) -> pb.Answer:
        """Answer one query with the JSON document that `ask` returns for it.

        `to_read` says that a token which only allows reading is enough.
        """
        await check_token(self._tokens, context, to_read=to_read)
        try:
            document = await ask(pb.Query.FromString(data))
            return pb.Answer(json=json.dumps(document, check_circular=False, separators=(",", ":")))
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "that is not a query")
        except HangwatchError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def watch(self, _: AsyncIterator[bytes], context: Context) -> None:
        """Serve one agent's stream: pass its heartbeats to the engine, and send it commands.

        A heartbeat that is refused ends the stream, with an error that gives the reason.
        """
        await check_token(self._tokens, context, to_read=False)
        # If the metadata went with the first command, it could clash with an earlier refusal.
        await context.send_initial_metadata(())
        outbox: asyncio.Queue[pb.Command] = asyncio.Queue()

        def send(command: pb.Command) -> None:
            if outbox.qsize() < _MOST_QUEUED_COMMANDS:
                outbox.put_nowait(command)

        stream = self._engine.connect(send)
        writer = asyncio.create_task(_write(outbox, context))
        try:
            refusal = await self._read(stream, context)
        finally:
            self._engine.disconnect(stream)
            writer.cancel()
        if refusal:
            if refusal != self._last_refusal:
                self._last_refusal = refusal
                log.warning("refused a heartbeat from %s: %s", context.peer(), refusal)
            details = f"the coordinator refused a heartbeat: {refusal}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, details)

    async def _read(self, stream: AgentStream, context: Context) -> str:
        """Pass each of a stream's heartbeats to the engine, until the stream ends.

        Return why a heartbeat was refused, or an empty string if the agent closed the stream. An
        agent that exceeds the allowed rates is read more slowly.
        """
        paid_until = -_BURST_S
        try:
            while isinstance(data := await context.read(), bytes):
                async with self._turns:
                    now = time.monotonic()
                    self._engine.receive(stream, pb.Heartbeat.FromString(data), now)
                    await asyncio.sleep(0)
                paid_until = max(paid_until, now - _BURST_S) + max(
                    1 / _HEARTBEATS_PER_S,
                    stream.reader.records / _RECORDS_PER_S,
                    len(data) / _BYTES_PER_S,
                )
                del data  # Or each of thousands of streams would hold it until its next one.
                if paid_until > now:
                    await asyncio.sleep(paid_until - now)
        except DecodeError:
            return "it is not a heartbeat"
        except HeartbeatRefused as error:
            return str(error)
        return ""


async def _write(outbox: asyncio.Queue[pb.Command], context: Context) -> None:
    """Send an agent the commands that are queued for it, until its stream ends."""
    try:
        while True:
            await context.write(await outbox.get())
    except (grpc.aio.BaseError, asyncio.InvalidStateError):
        return  # The stream is gone, which its reader is about to find out.
