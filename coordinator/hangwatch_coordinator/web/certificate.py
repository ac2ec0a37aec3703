"""Makes and keeps the certificate that `--http` serves when the user gives none."""

import ipaddress
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path

import psutil

from hangwatch_proto import certificates
from hangwatch_proto.errors import HangwatchError
from hangwatch_proto.state import make_private_dir, write_private

CERTIFICATE_FILE = "https-cert.pem"
_KEY_FILE = "https-key.pem"
"""It holds the certificate as well, so that coordinators that start together agree on both."""
_CERTIFICATE_START = b"-----BEGIN CERTIFICATE-----"


def saved_certificate(state_dir: Path, hosts: Sequence[str]) -> ssl.SSLContext:
    """Return a context that serves the folder's certificate, which is made if there is none.

    It is never replaced, because Prometheus and browsers hold copies of it. Its key does not follow
    from the token, because every node holds that.
    """
    key_file, certificate_file = state_dir / _KEY_FILE, state_dir / CERTIFICATE_FILE
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if not key_file.exists():
            make_private_dir(state_dir)
            pair = certificates.random_pair([*hosts, *_names_of_this_machine()])
            write_private(key_file, pair.key + pair.certificate, replace=False)
        context.load_cert_chain(key_file, password="")
        certificate = _CERTIFICATE_START + key_file.read_bytes().partition(_CERTIFICATE_START)[2]
        if not certificate_file.exists() or certificate_file.read_bytes() != certificate:
            write_private(certificate_file, certificate)
    except ssl.SSLError:
        raise HangwatchError(
            f"{key_file} is not a key and its certificate", "Delete it to get a new one."
        ) from None
    except OSError as error:
        raise HangwatchError(
            f"cannot keep the certificate of --http in {state_dir}: {error.strerror}",
            "Choose another --state-dir, or give --tls-cert and --tls-key.",
        ) from None
    return context


def _names_of_this_machine() -> list[str]:
    addresses = [
        each.address.partition("%")[0]
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
    routable = [each for each in addresses if not ipaddress.ip_address(each).is_link_local]
    return [socket.gethostname(), socket.getfqdn(), "localhost", "127.0.0.1", "::1", *routable]
