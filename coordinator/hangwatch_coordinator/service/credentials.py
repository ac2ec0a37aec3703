"""The tokens that a coordinator accepts, and the key by which it proves who it is."""

import logging
import secrets
import ssl
from pathlib import Path
from typing import NamedTuple

import grpc

from hangwatch_coordinator.service.settings import Settings
from hangwatch_proto.channel import read_pem
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.state import write_private
from hangwatch_proto.tokens import (
    Tokens,
    fingerprint_in,
    load_token,
    token_is_set,
    token_path,
    with_fingerprint,
)

log = logging.getLogger(__name__)

_SHORTEST_TOKEN, _FEWEST_DISTINCT_CHARACTERS = 16, 6


class Credentials(NamedTuple):
    """What a coordinator's gRPC server needs to admit clients and be verified by them."""

    tokens: Tokens
    tls: grpc.ServerCredentials | None


def load_credentials(settings: Settings) -> Credentials:
    """Load or create the tokens, and choose the key. Raises HangwatchError if one is unusable."""
    tokens = _load_tokens(settings)
    if settings.tls_cert and settings.tls_key:
        pair = _read_pair(settings.tls_cert, settings.tls_key)
        return Credentials(tokens, grpc.ssl_server_credentials([pair]))
    if not settings.serves_tls:
        return Credentials(tokens, None)
    from hangwatch_proto import certificates  # Not at the top: it is slow to import.

    _require_strength(tokens.full)
    fingerprint = certificates.fingerprint_from_token(tokens.full)
    read_only = tokens.read_only and _complete(tokens.read_only, fingerprint, settings.state_dir)
    tls = grpc.ssl_server_credentials([certificates.pair_from_token(tokens.full)])
    return Credentials(Tokens(tokens.full, read_only), tls)


def _load_tokens(settings: Settings) -> Tokens:
    try:
        full = load_token(settings.state_dir, create=True)
    except HangwatchError as error:
        if not settings.is_private:
            raise
        log.warning("%s Watching anyway, but queries will be refused.", error)
        return Tokens(secrets.token_urlsafe(32), "")
    if fingerprint_in(full) and not settings.is_private:
        raise HangwatchError(
            "a coordinator needs the full token, and was given a read-only one",
            "Set HANGWATCH_TOKEN to the full token, or unset it.",
        )
    try:
        return Tokens(full, load_token(settings.state_dir, read_only=True, create=True))
    except HangwatchError as error:
        log.warning("there is no read-only token: %s", error)
        return Tokens(full, "")


def _require_strength(token: str) -> None:
    if len(token) < _SHORTEST_TOKEN or len(set(token)) < _FEWEST_DISTINCT_CHARACTERS:
        raise HangwatchError(
            "the token is too easy to guess for a coordinator that other machines can reach",
            f"Set HANGWATCH_TOKEN to {_SHORTEST_TOKEN} or more random characters, the same on "
            "every node: `openssl rand -hex 32` makes such a token.",
        )


def _complete(read_only: str, fingerprint: str, state_dir: Path) -> str:
    """Add the key's fingerprint to the read-only token, and leave it where readers will find it."""
    completed = with_fingerprint(read_only, fingerprint)
    if completed == read_only:
        return completed
    reason = "HANGWATCH_READ_TOKEN is set"
    if not token_is_set(read_only=True):
        try:
            write_private(token_path(state_dir, read_only=True), completed.encode())
            return completed
        except OSError as error:
            reason = f"the file read-token cannot be updated ({error.strerror})"
    log.warning(
        "%s, so to verify this coordinator, readers must end their read-only token in %s",
        reason,
        with_fingerprint("", fingerprint),
    )
    return completed


def _read_pair(cert: Path, key: Path) -> tuple[bytes, bytes]:
    pair = read_pem(key), read_pem(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise HangwatchError(
            f"{cert} and {key} are not a certificate and its unencrypted key"
        ) from None
    return pair
