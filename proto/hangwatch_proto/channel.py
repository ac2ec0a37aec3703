"""The client side of a connection to a coordinator."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from hangwatch_proto import limits
from hangwatch_proto.address import Address
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.state import load_token, token_is_set

SERVICE = "hangwatch.v1.Coordinator"

OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", limits.ANSWER_BYTES),
    ("grpc.min_reconnect_backoff_ms", 3000),  # Despite its name, the time allowed for connecting.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
HEARTBEAT_COMPRESSION = grpc.Compression.Gzip
"""The coordinator's gRPC keeps a buffer of 64 kB for each connection that sends large messages."""


def read_pem(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise HangwatchError(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise HangwatchError(f"{path} is not a PEM file")
    return data


@dataclass(frozen=True)
class Endpoint:
    address: Address
    state_dir: Path
    tls_ca: Path | None = None
    token: str = ""
    """Set only for a coordinator in this same process; otherwise read at each connection."""

    def open(self) -> grpc.Channel:
        target = f"dns:///{self.address}"
        if self.tls_ca is None:
            return grpc.insecure_channel(target, OPTIONS)
        trusted = read_pem(self.tls_ca)
        if b"CERTIFICATE-----" not in trusted:
            raise HangwatchError(f"{self.tls_ca} holds no certificate")
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(trusted), OPTIONS)

    def metadata(self, *, to_read: bool = False) -> tuple[tuple[str, str], ...]:
        # A token that the user has set beats one that some earlier run left in the state folder.
        read_only = to_read and not token_is_set() and token_is_set(read_only=True)
        token = (
            self.token
            or load_token(self.state_dir, read_only=read_only)
            or load_token(self.state_dir, read_only=True)
        )
        return (("authorization", f"Bearer {token}"),)

    def explain(self, error: grpc.RpcError) -> HangwatchError:
        code, details = error.code(), error.details() or ""
        if code is grpc.StatusCode.UNAUTHENTICATED:
            return HangwatchError(
                f"the coordinator at {self.address} refused the token",
                "Set HANGWATCH_TOKEN to the contents of the file `token` in its state folder.",
            )
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return HangwatchError(
                f"the coordinator at {self.address} does not answer",
                "Check that it is not stopped or overloaded, and that no firewall is in the way.",
            )
        if code is grpc.StatusCode.UNAVAILABLE:
            words = ("ssl", "tls", "peer", "handshake")
            tls = self.tls_ca and any(word in details.lower() for word in words)
            return HangwatchError(
                f"cannot reach a coordinator at {self.address}",
                "The TLS handshake failed: check --tls-ca, the certificate's host name, and "
                "that the coordinator has --tls-cert."
                if tls
                else "Start `hangwatch-coordinator` there, or check the address, "
                "any firewall and whether it needs --tls-ca.",
            )
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return HangwatchError(
                f"a message to or from {self.address} is over the size limit ({details})",
                "If this is a query, ask about one job or incident.",
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return HangwatchError(f"the server at {self.address} is not a hangwatch coordinator")
        return HangwatchError(details or f"the call to {self.address} failed ({code.name})")
