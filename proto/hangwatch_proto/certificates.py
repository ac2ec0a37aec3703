"""The keys and certificates that a coordinator makes for itself.

Importing `cryptography` is slow, so this module is imported only where TLS is in use.
"""

import functools
import hashlib
import ipaddress
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

SERVER_NAME = "hangwatch"
"""Every certificate made here has this name, so a client need not know the host's own."""
COORDINATOR_SUBJECT, PAGES_SUBJECT = "CN=hangwatch coordinator", "CN=hangwatch pages"

_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_VALID_FROM, _VALID_UNTIL = datetime(1970, 1, 1), datetime(9999, 12, 31, 23, 59, 59)
"""No wrong clock can be outside these. The second is RFC 5280's value for "does not expire"."""


class KeyPair(NamedTuple):
    """A private key and its certificate, both as PEM."""

    key: bytes
    certificate: bytes


class Presented(NamedTuple):
    """What a server's certificate says about it."""

    fingerprint: str
    subject: str


def pair_from_token(token: str) -> KeyPair:
    """Return the key that follows from a full token, with a certificate for it."""
    return _certify(_key_from_token(token), COORDINATOR_SUBJECT, [])


def fingerprint_from_token(token: str) -> str:
    """Return the fingerprint of the key that follows from a full token."""
    return _fingerprint(_key_from_token(token).public_key())


def random_pair(hosts: Sequence[str]) -> KeyPair:
    """Return a new key for `--http`, with a certificate for these host names and IP addresses."""
    return _certify(ec.generate_private_key(ec.SECP256R1()), PAGES_SUBJECT, hosts)


def inspect(certificate_pem: bytes) -> Presented:
    """Read a server's certificate. One that is unreadable or unlike ours has no fingerprint."""
    try:
        certificate = x509.load_pem_x509_certificate(certificate_pem)
        key = certificate.public_key()
        if isinstance(key, ec.EllipticCurvePublicKey):
            return Presented(_fingerprint(key), certificate.subject.rfc4514_string())
    except Exception:  # The bytes are a stranger's, and the library has many kinds of errors.
        pass
    return Presented("", "")


@functools.lru_cache(maxsize=4)
def _key_from_token(token: str) -> ec.EllipticCurvePrivateKey:
    """Derive a P-256 key, the kind that every gRPC accepts.

    Whoever can connect sees the public key, and can test guesses of the token against it. scrypt
    makes each guess cost 32 MiB and about 0.1 s. Its output becomes a key as in FIPS 186-5, A.2.1.
    Changing any constant here would part this release from all others, and void read-only tokens.
    """
    seed = Scrypt(b"hangwatch coordinator key", length=48, n=1 << 15, r=8, p=1).derive(
        token.encode()
    )
    number = int.from_bytes(seed, "big") % (_P256_ORDER - 1) + 1
    return ec.derive_private_key(number, ec.SECP256R1())


def _fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    info = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(info).hexdigest()


def _certify(key: ec.EllipticCurvePrivateKey, subject: str, hosts: Sequence[str]) -> KeyPair:
    """Self-sign a certificate. It is no authority, so trusting it vouches for no other site."""
    owner = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject.removeprefix("CN="))])
    names = [_general_name(host) for host in dict.fromkeys([SERVER_NAME, *hosts])]
    certificate = (
        x509.CertificateBuilder()
        .subject_name(owner)
        .issuer_name(owner)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return KeyPair(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        certificate.public_bytes(pem),
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("ascii", "ignore").decode())
