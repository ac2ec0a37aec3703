"""Serves the calls of profile.proto. A profile makes agents work, so it needs the full token."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from hangwatch_coordinator.rpc.calls import Context, check_token
from hangwatch_coordinator.rpc.profiles import Profiles
from hangwatch_coordinator.rpc.queries import Queries
from hangwatch_proto import profile_pb2 as pb
from hangwatch_proto import profiling
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.tokens import Tokens


def profile_handlers(queries: Queries, tokens: Tokens) -> grpc.GenericRpcHandler:
    profiles = Profiles(queries)

    @contextlib.asynccontextmanager
    async def admitted(context: Context) -> AsyncIterator[None]:
        await check_token(tokens, context, to_read=False)
        try:
            yield
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "that is not about a profile")
        except HangwatchError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def find(data: bytes, context: Context) -> pb.ProfiledJobs:
        async with admitted(context):
            return profiles.find(pb.ProfileQuery.FromString(data))

    async def profile(_: AsyncIterator[bytes], context: Context) -> None:
        async with admitted(context):
            if isinstance(data := await context.read(), bytes):
                stopping = asyncio.ensure_future(context.read())
                try:
                    await profiles.take(pb.ProfileQuery.FromString(data), stopping, context.write)
                finally:
                    stopping.cancel()

    async def deliver(messages: AsyncIterator[bytes], context: Context) -> pb.Receipt:
        async with admitted(context):
            await profiles.receive(pb.Delivery.FromString(data) async for data in messages)
        return pb.Receipt()

    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Find": grpc.unary_unary_rpc_method_handler(find, None, pb.ProfiledJobs.SerializeToString),
        "Profile": grpc.stream_stream_rpc_method_handler(
            profile, None, pb.ProfileUpdate.SerializeToString
        ),
        "Deliver": grpc.stream_unary_rpc_method_handler(
            deliver, None, pb.Receipt.SerializeToString
        ),
    }
    return grpc.method_handlers_generic_handler(profiling.SERVICE, handlers)
