"""Finds out what a server speaks, without telling it anything.

Both functions raise OSError if the server cannot be reached or stays silent.
"""

import socket
import ssl

from hangwatch_proto.address import Address

CONNECTING_S = 3
_SETTINGS = b"\x04"
_HTTP2_OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _SETTINGS + bytes(5)
"""The preface of RFC 9113, with an empty SETTINGS frame. A server answers with one of its own."""


def speaks_plaintext(address: Address) -> bool:
    """Return whether the server answers gRPC's opening without TLS."""
    with _connect(address) as connection, connection.makefile("rb") as answer:
        try:
            connection.sendall(_HTTP2_OPENING)
            return answer.read(4)[3:] == _SETTINGS
        except ConnectionError:
            return False


def fetch_certificate(address: Address) -> bytes | None:
    """Return the server's certificate as PEM, unverified, or None if it does not speak TLS."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with _connect(address) as connection:
        try:
            with context.wrap_socket(connection) as secured:
                certificate = secured.getpeercert(binary_form=True)
        except (ssl.SSLError, ConnectionError):
            return None
    return ssl.DER_cert_to_PEM_cert(certificate).encode() if certificate else None


def _connect(address: Address) -> socket.socket:
    try:
        return socket.create_connection(address, CONNECTING_S)
    except UnicodeError as error:
        raise OSError("that is no host name") from error
