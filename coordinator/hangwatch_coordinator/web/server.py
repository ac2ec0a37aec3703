"""Serves a site on threads of its own, so that no client can hold up detection."""

import contextlib
import logging
import socket
import socketserver
import ssl
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from hangwatch_coordinator.render.html_page import content_security_policy
from hangwatch_coordinator.web.request import Response
from hangwatch_coordinator.web.site import Site
from hangwatch_proto.address import Address, cannot_listen

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 64
_CONNECTION_S = 60.0
_TLS_HANDSHAKE = b"\x16"
_USE_TLS = (
    b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n"
    b"This port serves TLS. Use https:// in place of http://.\n"
)


class WebServer(socketserver.ThreadingTCPServer):
    """An HTTP server for one site. It serves from when it is made until `stop`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 2 * MOST_CONNECTIONS

    def __init__(
        self, listen: Address, site: Site, advertise: str, tls: ssl.SSLContext | None
    ) -> None:
        """Start serving, or raise HangwatchError if the address cannot be listened on."""
        self.site, self._tls = site, tls
        self._accepted_at: dict[socket.socket, float] = {}
        self._lock = threading.Lock()  # Over `_accepted_at`, and the closing of what is in it.
        self.address_family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        try:
            super().__init__(listen, _Handler)
        except (OSError, TypeError):  # The second is for a name that is no host name.
            raise cannot_listen(listen) from None
        port = self.socket.getsockname()[1]
        host = (advertise or socket.gethostname()) if listen.is_wildcard else listen.host
        self.url = f"{'https' if self._tls else 'http'}://{Address(host, port)}"
        threading.Thread(target=self.serve_forever, name="http", daemon=True).start()

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Wakes the loop, which otherwise polls.
        self.shutdown()
        self.server_close()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = self.socket.accept()
        if self._tls:  # The handshake is left to the first read, on the connection's own thread.
            connection = self._tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        with self._lock:
            self._accepted_at[connection] = time.monotonic()
        return connection, peer

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Answer the request, or tell a client that came without TLS what to change."""
        if self._tls and socket.socket.recv(request, 1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
            socket.socket.recv(request, 1 << 16)  # Left unread, it would reset the connection.
            socket.socket.sendall(request, _USE_TLS)
        else:
            super().finish_request(request, client_address)

    def service_actions(self) -> None:
        """Close the oldest connections, so that idle ones cannot lock out the health check."""
        overdue = time.monotonic() - _CONNECTION_S
        with self._lock:
            for connection, accepted_at in list(self._accepted_at.items()):
                if len(self._accepted_at) <= MOST_CONNECTIONS and accepted_at > overdue:
                    break
                del self._accepted_at[connection]
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Beneath any TLS.

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._accepted_at.pop(request, None)
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # Clients come and go as they like.
            log.exception("could not answer an HTTP request")


class _Handler(BaseHTTPRequestHandler):
    """Passes one request to the site, and writes its response."""

    server: WebServer

    def do_GET(self) -> None:
        try:
            response = self.server.site.answer(self.path, self.headers.get("Authorization", ""))
        except Exception:
            log.exception("could not answer an HTTP request")
            problem = "The page could not be made. The coordinator's log says why."
            response = Response.text(HTTPStatus.INTERNAL_SERVER_ERROR, problem)
        policy = content_security_policy(is_served=True)
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": str(len(response.body)),
            "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
            **dict(response.headers),
        }
        if response.status is HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = 'Basic realm="hangwatch"'
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "hangwatch"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because under `hangwatch run` our stderr is the job's log."""
