"""gRPC's standard health check, which fails while jobs are not being diagnosed.

The package grpcio-health-checking would do this, but each of its releases requires the grpcio of
the same day, so installing it upgrades a training environment. Its two messages have one field
each, and are the same on the wire as protobuf's StringValue and Int32Value.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from hangwatch_coordinator.rpc.calls import Context
from hangwatch_coordinator.tracking.engine import Engine
from hangwatch_proto.channel import SERVICE

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_WATCH_INTERVAL_S = 1.0


def health_handlers(engine: Engine) -> grpc.GenericRpcHandler:
    def status_of(service: StringValue) -> Int32Value:
        if service.value not in ("", SERVICE):
            return Int32Value(value=_SERVICE_UNKNOWN)
        return Int32Value(value=_SERVING if engine.is_ticking(time.monotonic()) else _NOT_SERVING)

    async def check(service: StringValue, context: Context) -> Int32Value:
        status = status_of(service)
        if status.value == _SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return status

    async def watch(service: StringValue, _: Context) -> AsyncIterator[Int32Value]:
        last = None
        while True:
            if (status := status_of(service)) != last:
                yield (last := status)
            await asyncio.sleep(_WATCH_INTERVAL_S)

    coding = StringValue.FromString, Int32Value.SerializeToString
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Check": grpc.unary_unary_rpc_method_handler(check, *coding),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, *coding),
    }
    return grpc.method_handlers_generic_handler("grpc.health.v1.Health", handlers)
