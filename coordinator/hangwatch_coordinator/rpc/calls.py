"""What every call to the coordinator begins with."""

from typing import Any

import grpc

from hangwatch_proto.tokens import Tokens

Context = grpc.aio.ServicerContext[Any, Any]


async def check_token(tokens: Tokens, context: Context, *, to_read: bool) -> None:
    """End the call with an error, unless its token allows it."""
    metadata: Any = context.invocation_metadata() or ()
    token = str(dict(metadata).get("authorization", "")).removeprefix("Bearer ")
    if not tokens.admit(token, to_read=True):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
    if not tokens.admit(token, to_read=to_read):
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, "this token is read-only")
