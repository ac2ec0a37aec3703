"""An agent or a command of another release is refused, with a message that says what to upgrade."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from hangwatch_proto.address import Address
from hangwatch_proto.channel import SERVICE, Endpoint
from hangwatch_proto.release import RELEASE


def refusal(endpoint, method, *, with_token=True):
    with endpoint.open() as (channel, metadata), pytest.raises(grpc.RpcError) as error:
        channel.unary_unary(method)(b"", metadata=metadata if with_token else ())
    return str(endpoint.explain(error.value))


@pytest.mark.parametrize(
    ("method", "release"),
    [
        ("/hangwatch.v1.Coordinator/Watch", "0.1.0"),
        ("/hangwatch.v1.Coordinator/Status", "0.1.0"),
        ("/hangwatch.99.1.0rc1.Profiler/Find", "99.1.0rc1"),
    ],
)
def test_a_caller_of_another_release_is_told_both_releases(endpoint, method, release):
    assert refusal(endpoint, method) == (
        f"this is hangwatch {release} and the coordinator is {RELEASE}, but both must be of one "
        "release. Upgrade the older one."
    )


def test_a_caller_without_the_token_is_not_told_the_release(endpoint):
    message = refusal(endpoint, "/hangwatch.v1.Coordinator/Status", with_token=False)
    assert "refused the token" in message and RELEASE not in message


def test_a_coordinator_of_the_first_release_is_named_as_the_one_to_upgrade(tmp_path):
    answer = grpc.unary_unary_rpc_method_handler(lambda *_: b"")
    service = grpc.method_handlers_generic_handler("hangwatch.v1.Coordinator", {"Status": answer})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))
    server.start()
    try:
        message = refusal(Endpoint(address, tmp_path, token="secret"), f"/{SERVICE}/Status")
    finally:
        server.stop(None)
    assert f"If it is an older hangwatch, upgrade it to {RELEASE}." in message
