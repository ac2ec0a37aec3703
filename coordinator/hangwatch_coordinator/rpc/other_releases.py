"""Refuses the calls of agents and commands of another release, and tells them what to upgrade."""

import logging
from functools import partial
from typing import Any

import grpc

from hangwatch_coordinator.rpc.calls import Context, check_token
from hangwatch_proto.release import RELEASE, release_of_caller
from hangwatch_proto.tokens import Tokens

log = logging.getLogger(__name__)


class OtherReleases(grpc.GenericRpcHandler):
    """Handles every method that is named for another release of hangwatch."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._logged: set[str] = set()

    def service(self, call: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        release = release_of_caller(call.method)
        if release is None or release == RELEASE:
            return None
        return grpc.stream_stream_rpc_method_handler(partial(self._refuse, release))

    async def _refuse(self, release: str, _: object, context: Context) -> None:
        await check_token(self._tokens, context, to_read=True)
        if release not in self._logged:  # Agents try again every second.
            self._logged.add(release)
            log.warning(
                "refused hangwatch %s from %s: this coordinator is %s, and both must be of one "
                "release. Upgrade the older one.",
                release,
                context.peer(),
                RELEASE,
            )
        await context.abort(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"this is hangwatch {release} and the coordinator is {RELEASE}, but both must be of "
            "one release. Upgrade the older one.",
        )
