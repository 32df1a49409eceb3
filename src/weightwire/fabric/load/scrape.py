"""One GET of a metrics page, bounded in time and size, with no proxy and no redirect.

Any part of a URL can be a secret, so no error here quotes it.
"""

import base64
import http.client
import io
import socket
import ssl
from contextlib import closing
from functools import cache
from typing import Any, cast
from urllib.parse import unquote_to_bytes, urlsplit

from weightwire.fabric.load.deadline import seconds_until

_LARGEST_PAGE = 16_000_000


def scrape(url: str, deadline: float) -> bytes:
    """Raises `OSError` or `ValueError`."""
    with closing(_unsent_request(url, seconds_until(deadline))) as connection:
        try:
            connection.endheaders()
            stream = cast(socket.socket, _StreamWithDeadline(connection.sock, deadline))
            with http.client.HTTPResponse(stream, method="GET") as response:
                return _page_of(response)
        except http.client.HTTPException as error:
            cause = type(error).__name__
            raise ValueError(f"the metrics URL did not answer in valid HTTP ({cause})") from None
        except OSError as error:
            raise OSError(f"the metrics URL failed: {error.strerror or error}") from None


def _unsent_request(url: str, timeout: float) -> http.client.HTTPConnection:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        connection = (
            http.client.HTTPSConnection(
                parts.hostname, parts.port or 443, timeout=timeout, context=_tls_context()
            )
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.hostname, parts.port or 80, timeout=timeout)
        )
        connection.putrequest("GET", (parts.path or "/") + (parts.query and f"?{parts.query}"))
    except (ValueError, http.client.InvalidURL):
        raise ValueError("the metrics URL must look like http://HOST:PORT/metrics") from None
    connection.putheader("Accept", "text/plain; version=0.0.4")
    connection.putheader("Connection", "close")
    if parts.username is not None:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        connection.putheader("Authorization", b"Basic " + base64.b64encode(credentials))
    return connection


@cache
def _tls_context() -> ssl.SSLContext:
    """Loading the system's certificates costs more than all the rest of a sample."""
    return ssl.create_default_context()


def _page_of(response: http.client.HTTPResponse) -> bytes:
    response.begin()
    if 300 <= response.status < 400:
        raise ValueError("the metrics URL redirects. Set it to the final address")
    if response.status != 200:
        raise ValueError(f"the metrics URL answered with status {response.status}")
    page = response.read(_LARGEST_PAGE + 1)
    if len(page) > _LARGEST_PAGE:
        raise ValueError(f"the metrics page is larger than {_LARGEST_PAGE:,} bytes")
    if response.length:  # A value that was cut short can still be a number.
        raise http.client.IncompleteRead(b"")
    return page


class _StreamWithDeadline(io.RawIOBase):
    """Stands in for the socket of a response, whose headers can trickle as well as its body."""

    def __init__(self, connected: socket.socket, deadline: float) -> None:
        self._socket = connected
        self._deadline = deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._socket.settimeout(seconds_until(self._deadline))
        return self._socket.recv_into(buffer)
