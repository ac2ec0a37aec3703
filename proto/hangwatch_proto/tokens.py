"""The two tokens: where they are kept, what they are made of, and which ones are accepted."""

import hmac
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.state import make_private_dir, write_private

_FINGERPRINT_MARK = ".key-sha256-"
"""In a read-only token, this stands between the secret and the coordinator's fingerprint."""


@dataclass(frozen=True)
class Tokens:
    """The tokens that a coordinator accepts."""

    full: str
    read_only: str
    admits_hashes: bool = False
    """Whether the result of `hashed` is as good as its token. That is never so under TLS."""

    def admit(self, presented: str, *, to_read: bool) -> bool:
        tokens = [self.full, self.read_only] if to_read else [self.full]
        accepted = [secret_in(token) for token in tokens if token]
        if self.admits_hashes:
            accepted += [hashed(token) for token in accepted]
        offered = secret_in(presented).encode(errors="replace")
        return any(hmac.compare_digest(offered, token.encode()) for token in accepted if token)


def secret_in(token: str) -> str:
    """Return the token without the fingerprint that a read-only token may end in."""
    return token.partition(_FINGERPRINT_MARK)[0]


def fingerprint_in(token: str) -> str:
    """Return the fingerprint of the coordinator's key that the token ends in, or ''."""
    return token.partition(_FINGERPRINT_MARK)[2]


def with_fingerprint(token: str, fingerprint: str) -> str:
    """Return the read-only token whose holder can verify the key with this fingerprint."""
    return f"{secret_in(token)}{_FINGERPRINT_MARK}{fingerprint}"


def hashed(token: str) -> str:
    """Return what a client presents in place of its token to a local port that it cannot verify.

    Any user can listen on a free port. The hash gives such a listener neither the coordinator's
    key nor a way into a coordinator that serves TLS.
    """
    return hmac.new(secret_in(token).encode(), b"hangwatch loopback", "sha256").hexdigest()


def token_is_set(*, read_only: bool = False) -> bool:
    return bool(os.environ.get(_token_variable(read_only), "").strip())


def token_path(state_dir: Path, *, read_only: bool = False) -> Path:
    return state_dir / ("read-token" if read_only else "token")


def _token_variable(read_only: bool) -> str:
    return "HANGWATCH_READ_TOKEN" if read_only else "HANGWATCH_TOKEN"


def load_token(state_dir: Path, *, read_only: bool = False, create: bool = False) -> str:
    """The token from the environment, or else from the state folder. Empty if there is none."""
    variable = _token_variable(read_only)
    path = token_path(state_dir, read_only=read_only)
    origin, token = variable, os.environ.get(variable, "").strip()
    if not token:
        try:
            if create and not path.exists():
                make_private_dir(state_dir)
                write_private(path, secrets.token_urlsafe(32).encode(), replace=False)
            origin, token = str(path), path.read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not create:
                return ""
            raise HangwatchError(
                f"cannot use the token file {path}: {error.strerror}",
                f"Set {variable}, or choose another --state-dir.",
            ) from None
        if not token:
            raise HangwatchError(f"the token file {path} is empty", "Delete it to get a new one.")
    if not (token.isascii() and token.isprintable()):
        raise HangwatchError(f"the token in {origin} is not one line of printable ASCII")
    return token
