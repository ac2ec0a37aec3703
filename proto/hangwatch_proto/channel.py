"""The client side of a connection to a coordinator."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from hangwatch_proto import limits, peer
from hangwatch_proto.address import DEFAULT_PORT, Address
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.release import RELEASE, service_name
from hangwatch_proto.tokens import fingerprint_in, hashed, load_token, token_is_set

SERVICE = service_name("Coordinator")

OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", limits.ANSWER_BYTES),
    # Despite its name, this is the time allowed for connecting.
    ("grpc.min_reconnect_backoff_ms", 1000 * peer.CONNECTING_S),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
HEARTBEAT_COMPRESSION = grpc.Compression.Gzip
"""The coordinator's gRPC keeps a buffer of 64 kB for each connection that sends large messages."""

_SET_TOKEN = "Set HANGWATCH_TOKEN to the contents of the file `token` in its state folder."


def read_pem(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise HangwatchError(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise HangwatchError(f"{path} is not a PEM file")
    return data


def _read_certificates(path: Path) -> bytes:
    trusted = read_pem(path)
    if b"CERTIFICATE-----" not in trusted:
        raise HangwatchError(f"{path} holds no certificate")
    return trusted


class Connection(NamedTuple):
    """An open channel, and the metadata with which calls on that channel present the token."""

    channel: grpc.Channel
    metadata: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Endpoint:
    """A coordinator's address, and what a client knows to verify it by."""

    address: Address
    state_dir: Path
    tls_ca: Path | None = None
    plaintext: bool = False
    """The user, or the coordinator's own note, has said that it serves no TLS."""
    token: str = ""
    """Set only for a coordinator in this same process; otherwise read at each connection."""

    @contextlib.contextmanager
    def open(self, *, to_read: bool = False) -> Iterator[Connection]:
        """Connect, or raise HangwatchError. The token goes to no server that is not vouched for."""
        target, token = f"dns:///{self.address}", self._load_token(to_read=to_read)
        try:
            if self.tls_ca:
                credentials = grpc.ssl_channel_credentials(_read_certificates(self.tls_ca))
                channel = grpc.secure_channel(target, credentials, OPTIONS)
            elif self.address.is_loopback and (
                self.plaintext or peer.speaks_plaintext(self.address)
            ):
                # Whoever vouched for this port, another user may hold it by now.
                channel, token = grpc.insecure_channel(target, OPTIONS), hashed(token)
            elif self.plaintext:
                channel = grpc.insecure_channel(target, OPTIONS)
            else:
                channel = self._open_verified_by(token, target)
        except OSError:
            raise self._unreachable() from None
        with channel:
            yield Connection(channel, (("authorization", f"Bearer {token}"),))

    def _load_token(self, *, to_read: bool) -> str:
        # A token that the user has set beats one that some earlier run left in the state folder.
        read_only = to_read and not token_is_set() and token_is_set(read_only=True)
        return (
            self.token
            or load_token(self.state_dir, read_only=read_only)
            or load_token(self.state_dir, read_only=True)
        )

    def _open_verified_by(self, token: str, target: str) -> grpc.Channel:
        """Open a channel that accepts only the key that belongs to the token.

        gRPC can pin a certificate but not a key. So this fetches the certificate, compares its key,
        and has gRPC trust that certificate alone.
        """
        certificate = peer.fetch_certificate(self.address)
        if certificate is None:
            is_plaintext = peer.speaks_plaintext(self.address)
            raise self._serves_no_tls() if is_plaintext else self._unreachable()
        from hangwatch_proto import certificates  # Not at the top: it is slow to import.

        presented = certificates.inspect(certificate)
        if presented.subject == certificates.PAGES_SUBJECT:
            raise HangwatchError(
                f"{self.address} serves a coordinator's pages",
                f"Give the port of its --listen, which is {DEFAULT_PORT} by default.",
            )
        if presented.subject != certificates.COORDINATOR_SUBJECT:
            raise HangwatchError(
                f"the server at {self.address} has a certificate that hangwatch did not make",
                "If it is a coordinator with --tls-cert, give --tls-ca.",
            )
        if not token:
            raise HangwatchError(
                f"there is no token to verify the coordinator at {self.address} with", _SET_TOKEN
            )
        expected = fingerprint_in(token) or certificates.fingerprint_from_token(token)
        if presented.fingerprint != expected:
            raise HangwatchError(
                f"the coordinator at {self.address} has another token, so ours was not sent",
                f"{_SET_TOKEN} To only read, set HANGWATCH_READ_TOKEN to the whole of its "
                "`read-token`, which ends in `.key-sha256-` and a fingerprint.",
            )
        options = [*OPTIONS, ("grpc.ssl_target_name_override", certificates.SERVER_NAME)]
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(certificate), options)

    def _unreachable(self) -> HangwatchError:
        return HangwatchError(
            f"cannot reach a coordinator at {self.address}",
            "Start `hangwatch-coordinator` there, or check the address and any firewall.",
        )

    def _serves_no_tls(self) -> HangwatchError:
        return HangwatchError(
            f"the coordinator at {self.address} serves no TLS, so the token was not sent",
            "With --tls-ca here, it needs --tls-cert."
            if self.tls_ca
            else "If it is an older hangwatch, upgrade it. If it has --plaintext, as behind a "
            "service mesh, give --plaintext here too.",
        )

    def _explain_no_connection(self) -> HangwatchError:
        """Look at what the server speaks, since gRPC's words for that differ by release."""
        with contextlib.suppress(OSError):
            if self.tls_ca and peer.speaks_plaintext(self.address):
                return self._serves_no_tls()
            if self.tls_ca and peer.fetch_certificate(self.address):
                return HangwatchError(
                    f"the TLS handshake with {self.address} failed",
                    "Check --tls-ca, the certificate's host name and dates, and this node's "
                    "clock. A coordinator without --tls-cert needs no --tls-ca.",
                )
            if self.plaintext and peer.fetch_certificate(self.address):
                return HangwatchError(
                    f"the coordinator at {self.address} serves TLS",
                    "Leave out --plaintext, and unset HANGWATCH_PLAINTEXT.",
                )
        return self._unreachable()

    def explain(self, error: grpc.RpcError) -> HangwatchError:
        code, details = error.code(), error.details() or ""
        if code is grpc.StatusCode.UNAUTHENTICATED:
            return HangwatchError(
                f"the coordinator at {self.address} refused the token", _SET_TOKEN
            )
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return HangwatchError(
                f"the coordinator at {self.address} does not answer",
                "Check that it is not stopped or overloaded, and that no firewall is in the way.",
            )
        if code is grpc.StatusCode.UNAVAILABLE:
            return self._explain_no_connection()
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return HangwatchError(
                f"a message to or from {self.address} is over the size limit ({details})",
                "If this is a query, ask about one job or incident.",
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return HangwatchError(
                f"the server at {self.address} is not a coordinator of hangwatch {RELEASE}",
                f"If it is an older hangwatch, upgrade it to {RELEASE}. If not, check the address.",
            )
        return HangwatchError(details or f"the call to {self.address} failed ({code.name})")
