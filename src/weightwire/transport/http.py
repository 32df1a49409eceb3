"""A small read-only HTTP server: GET and HEAD of a fixed table of paths, one to a connection.

A connection has a deadline for its whole request, and another for the answer. When there are too
many, the oldest that has shown no token makes room, so silent ones keep nobody out.
"""

import gzip
import http.client
import io
import logging
import re
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from typing import ClassVar, Generic, NamedTuple, TypeVar

from weightwire.addresses import is_ip
from weightwire.transport.channel import close_in_children

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128
MAX_HEAD_BYTES = 64 << 10
REQUEST_SECONDS = 10.0
ANSWER_SECONDS = 30.0
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LINGER_SECONDS = 1.0
_MIN_GZIP_BYTES = 1024
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[!-~]*) HTTP/1\.[01]\r?\n")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_TAKES_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)
_ALWAYS = {
    "Cache-Control": "no-store",
    "Connection": "close",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_WITH_STATUS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": 'Basic realm="weightwire", charset="UTF-8"'},
    HTTPStatus.METHOD_NOT_ALLOWED: {"Allow": "GET, HEAD"},
}
_Caller = TypeVar("_Caller")


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]
    """With names in lower case."""


@dataclass
class Response:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    headers: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def gzipped(self) -> bytes:
        return gzip.compress(self.body, compresslevel=3)


class Refusal(Exception):
    """Answers with this status and sentence."""

    def __init__(self, status: HTTPStatus, why: str) -> None:
        super().__init__(why)
        self.status = status


@dataclass(frozen=True)
class Route(Generic[_Caller]):
    answer: Callable[[Request, _Caller], Response]
    is_open: ClassVar[bool] = False


@dataclass(frozen=True)
class OpenRoute:
    """It needs no token, so it is told nothing."""

    answer: Callable[[], Response]
    is_open: ClassVar[bool] = True


@dataclass(eq=False)
class _Visit:
    socket: socket.socket
    deadline: float
    is_known: bool = False


class HttpServer(Generic[_Caller]):
    """Takes over a listening socket.

    `admit` names the caller of any path that is not open, or raises `Refusal`. `tls` is asked for
    each connection. Where there is no token, give `local_only`: another site's page could otherwise
    point its own name at this port, and read it.
    """

    def __init__(
        self,
        listener: socket.socket,
        routes: Mapping[str, Route[_Caller] | OpenRoute],
        admit: Callable[[Request], _Caller],
        *,
        tls: Callable[[], ssl.SSLContext | None] = lambda: None,
        local_only: bool = False,
    ) -> None:
        self.routes, self.port = routes, int(listener.getsockname()[1])
        self._admit, self._tls, self._local_only = admit, tls, local_only
        self._listener = close_in_children(listener)
        self._listener.setblocking(False)
        self._stop, self._stopped = map(close_in_children, socket.socketpair())
        self._lock = threading.Lock()
        self._visits: list[_Visit] = []  # Oldest first.
        self._thread = threading.Thread(target=self._accept, name="weightwire-http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with suppress(OSError):  # It is closed already, or this is a forked child.
            self._stop.send(b"!")
        self._thread.join()
        for sock in (self._listener, self._stop, self._stopped):
            sock.close()

    def _accept(self) -> None:
        with selectors.PollSelector() as selector:
            for sock in (self._stopped, self._listener):
                selector.register(sock, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select(self._expire())):
                try:
                    self._start(self._listener.accept()[0])
                except (BlockingIOError, ConnectionError):
                    continue
                except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                    log.warning("Cannot accept an HTTP connection: %s", error)
                    time.sleep(0.5)
        for visit in self._visits.copy():
            self._end(visit)

    def _expire(self) -> float | None:
        """Returns how long it may be until the next time."""
        now = time.monotonic()
        for visit in self._visits.copy():
            if visit.deadline <= now:
                self._end(visit)
        return _LINGER_SECONDS / 4 if self._visits else None

    def _start(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        if (context := self._tls()) is not None:
            try:
                sock = context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            except OSError:  # The client has already hung up.
                sock.close()
                return
        if len(visits := self._visits.copy()) >= MAX_CONNECTIONS:
            self._end(min(visits, key=lambda visit: visit.is_known))
        visit = _Visit(close_in_children(sock), time.monotonic() + REQUEST_SECONDS)
        self._visits.append(visit)
        threading.Thread(
            target=self._serve, args=(visit,), name="weightwire-http-visit", daemon=True
        ).start()

    def _end(self, visit: _Visit) -> None:
        """Only its own thread closes the socket, and only after this."""
        with self._lock:
            if visit in self._visits:
                self._visits.remove(visit)
                with suppress(OSError):  # Not TLS's own method, which would go on unencrypted.
                    socket.socket.shutdown(visit.socket, socket.SHUT_RDWR)

    def _serve(self, visit: _Visit) -> None:
        sock, request = visit.socket, None
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if isinstance(sock, ssl.SSLSocket):
                sock.do_handshake()
            try:
                request = _parse(_read_head(sock))
                visit.deadline = time.monotonic() + ANSWER_SECONDS
                response = self._answer(request, visit)
            except Refusal as refusal:
                response = Response(f"{refusal}.\n".encode(errors="replace"), status=refusal.status)
            sock.sendall(_encode(response, request))
            # Closing with bytes unread would reset the connection, and could lose the answer.
            visit.deadline, visit.is_known = time.monotonic() + _LINGER_SECONDS, False
            sock.shutdown(socket.SHUT_WR)
            while sock.recv(1 << 16):
                pass
        except OSError:
            pass  # The client has gone, or was too slow.
        finally:
            self._end(visit)
            sock.close()

    def _answer(self, request: Request, visit: _Visit) -> Response:
        if request.method not in ("GET", "HEAD"):
            raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "This port is read-only: use GET or HEAD")
        if isinstance(route := self.routes.get(request.path), OpenRoute):
            return route.answer()
        if self._local_only and not _is_local(request.headers.get("host", "localhost")):
            raise Refusal(
                HTTPStatus.FORBIDDEN,
                "With no token, this port answers only to localhost or an IP address: use one of "
                "those, or set the `token` setting (WEIGHTWIRE_TOKEN)",
            )
        caller = self._admit(request)
        visit.is_known = True
        if route is None:
            raise Refusal(HTTPStatus.NOT_FOUND, f"The paths here are {', '.join(self.routes)}")
        return route.answer(request, caller)


def _read_head(sock: socket.socket) -> bytes:
    head = bytearray()
    while len(head) < MAX_HEAD_BYTES:
        searched = max(len(head) - 2, 0)
        if not (more := sock.recv(MAX_HEAD_BYTES - len(head))):
            raise ConnectionAbortedError
        head += more
        if not head[:1].isupper():  # TLS, say, which would wait for us as we wait for it.
            raise Refusal(HTTPStatus.BAD_REQUEST, "This port speaks HTTP/1.1")
        if end := _END_OF_HEAD.search(head, searched):
            return bytes(head[: end.end()])
    raise Refusal(
        HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
        f"A request may have {MAX_HEAD_BYTES:,} bytes of headers",
    )


def _parse(head: bytes) -> Request:
    if (line := _REQUEST_LINE.match(head)) is None:
        raise Refusal(HTTPStatus.BAD_REQUEST, "This port speaks HTTP/1.1")
    try:
        headers = http.client.parse_headers(io.BytesIO(head[line.end() :]))
    except http.client.HTTPException:
        raise Refusal(
            HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The request has too many headers"
        ) from None
    return Request(
        line[1].decode(),
        line[2].decode().partition("?")[0],
        {name.lower(): str(value).strip() for name, value in headers.raw_items()},
    )


def _encode(response: Response, request: Request | None) -> bytes:
    headers = {**_ALWAYS, **_WITH_STATUS.get(response.status, {}), **response.headers}
    body, taken = response.body, request.headers.get("accept-encoding", "") if request else ""
    if len(body) >= _MIN_GZIP_BYTES and _TAKES_GZIP.search(taken):
        body, headers["Content-Encoding"] = response.gzipped, "gzip"
    headers |= {"Content-Type": response.content_type, "Content-Length": str(len(body))}
    head = f"HTTP/1.1 {response.status.value} {response.status.phrase}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{head}\r\n".encode() + (b"" if request and request.method == "HEAD" else body)


def _is_local(host: str) -> bool:
    """Whether a Host header names what nobody else's DNS can answer for."""
    name = re.sub(r":[0-9]*$", "", host).lower().removesuffix(".")
    return name == "localhost" or name.endswith(".localhost") or is_ip(name.strip("[]"))
