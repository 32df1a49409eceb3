"""Requests over HTTP, whose replies land straight in the caller's memory.

This is `http.client` and no library above it, because those copy each reply once or twice, and
cannot be interrupted from another thread. No error quotes an address beyond its host: the rest may
be a signature.
"""

import contextlib
import http.client
import os
import re
import socket
import ssl
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from email.utils import parsedate_to_datetime
from functools import cache, partial
from urllib.parse import SplitResult, urljoin, urlsplit

from weightwire.errors import InvalidInput, Unavailable
from weightwire.storage.base import File
from weightwire.storage.http.proxies import proxy_for, proxy_headers, proxy_refusal
from weightwire.storage.retrier import Receive, Retrier, Transient, changed

CA_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")

_MAX_REDIRECTS = 8
_MAX_ERROR_BYTES = 64 << 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)
_FAULTS = (OSError, http.client.HTTPException)
_BODY_FAULTS = (*_FAULTS, ValueError)  # That is for a chunk of a negative size.


class Reply:
    def __init__(self, url: str, response: http.client.HTTPResponse, sock: socket.socket) -> None:
        self.url, self.status, self.headers = url, response.status, response.headers
        self._response, self._socket = response, sock

    def receive(self, room: memoryview) -> int:
        response = self._response
        try:
            if isinstance(self._socket, ssl.SSLSocket) or len(room) > (response.length or 0):
                return response.readinto(room)
            if 0 < (count := response.fp.readinto1(room)) < len(room):
                count += _receive_all(self._socket, room[count:])
            response.length = (response.length or 0) - count
            return count
        except _BODY_FAULTS as error:
            raise Transient(f"its reply broke off ({_cause(error)})") from None

    def body(self, limit: int = _MAX_ERROR_BYTES) -> bytes:
        """No more than `limit` bytes of it."""
        try:
            data = self._response.read(limit)
        except _BODY_FAULTS as error:
            raise Transient(f"its reply broke off ({_cause(error)})") from None
        if self._response.length and len(data) < limit:
            raise Transient("its reply was cut short")
        return data

    def range_of(self, what: str, file: File, start: int, end: int) -> Receive:
        """For a reply of 200 or 206, once it is shown to be those very bytes."""
        got = self.headers.get("Content-Range", "").strip()
        if self.status == 200 and (start, end) == (0, file.size):
            if (length := self._response.length) is None:
                return self._exactly(what, end)
            got = f"bytes 0-{end - 1}/{length}"
        elif self.status == 200:
            raise no_ranges(what)
        span, _, total = got.partition("/")
        if total not in (str(file.size), "*"):
            raise changed(what)
        if span != f"bytes {start}-{end - 1}":
            raise Unavailable(
                f"The server of {what} sent another range than was asked for: check any proxy"
            )
        return self.receive

    def _exactly(self, what: str, left: int) -> Receive:
        """For a reply that gives no length. One that was unpacked on the way is too long."""

        def receive(room: memoryview) -> int:
            nonlocal left
            if not (left := left - (count := self.receive(room))) and self.body(1):
                raise changed(what)
            return count

        return receive


def asking_for(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}"}


def no_ranges(what: str) -> Unavailable:
    return Unavailable(
        f"The server of {what} ignores ranges: store it without Content-Encoding, and check any "
        "proxy on the way"
    )


class HttpClient:
    """The connections to one service. When it asks for a pause, all its threads keep it."""

    def __init__(self) -> None:
        self.latency = 0.0
        self._idle: defaultdict[tuple[str, str], list[http.client.HTTPConnection]]
        self._idle = defaultdict(list)
        self._resume_at = 0.0

    def ask(
        self,
        stack: ExitStack,
        url: str,
        headers: Mapping[str, str],
        retrier: Retrier,
        silence: float,
        *,
        method: str = "GET",
        follow: bool = True,
    ) -> Reply:
        """One attempt, which the stack ends. Raises `Transient` for what is worth another."""
        if (pause := self._resume_at - time.monotonic()) > 0:
            raise Transient("the server has asked for a pause", retry_after=pause)
        began, first = time.monotonic(), _parts(url)
        for _ in range(_MAX_REDIRECTS + 1):
            reply = Reply(url, *self._send(stack, method, _parts(url), headers, retrier, silence))
            if reply.status == 407:
                raise proxy_refusal()
            if reply.status in _PASSING:
                pause = _retry_after(reply)
                self._resume_at = max(self._resume_at, time.monotonic() + pause)
                asked = f" and asks for a pause of {pause:.0f} s" if pause >= 1 else ""
                raise Transient(f"the server answers {reply.status}{asked}", retry_after=pause)
            if not (follow and reply.status in _REDIRECTS and "Location" in reply.headers):
                seconds = time.monotonic() - began
                self.latency = min(self.latency or seconds, seconds)
                return reply
            reply.body()
            try:
                url = urljoin(url, reply.headers["Location"])
            except ValueError:
                raise Unavailable(f"{first.hostname} redirects to what is no address") from None
            if _parts(url)[:2] != first[:2]:
                headers = without_secrets(headers)
        raise Unavailable(
            f"{first.hostname} redirects more than {_MAX_REDIRECTS} times: correct the endpoint"
        )

    def close(self) -> None:
        idle, self._idle = self._idle, defaultdict(list)
        for connections in list(idle.values()):
            for connection in connections:
                connection.close()

    def _send(
        self,
        stack: ExitStack,
        method: str,
        url: SplitResult,
        headers: Mapping[str, str],
        retrier: Retrier,
        silence: float,
    ) -> tuple[http.client.HTTPResponse, socket.socket]:
        proxy, idle = proxy_for(url), self._idle[url.scheme, url.netloc]
        target = url._replace(scheme="", netloc="", fragment="").geturl() or "/"
        if proxy is not None and url.scheme == "http":
            target, headers = url.geturl(), {**headers, **proxy_headers(proxy)}
        while True:
            try:
                connection, was_idle = idle.pop(), True
            except IndexError:
                connection, was_idle = _connection(url, proxy, silence), False
            is_connected = False
            with ExitStack() as attempt:
                attempt.callback(connection.close)
                try:
                    if not was_idle:
                        _connect(connection, retrier)
                    is_connected = True
                    (sock := connection.sock).settimeout(silence)
                    with ExitStack() as exchange:
                        cut = partial(_cut, sock)
                        exchange.enter_context(retrier.interrupted_by(cut))
                        connection.request(method, target, headers=dict(headers))
                        response = connection.getresponse()
                        attempt.pop_all()
                        stack.callback(_put_back, connection, response, idle)
                        stack.enter_context(exchange.pop_all())
                    return response, sock
                except ssl.SSLCertVerificationError as error:
                    raise Unavailable(
                        f"The certificate of {url.hostname} is refused ({error.verify_message}): "
                        "name its authority in SSL_CERT_FILE"
                    ) from None
                except _FAULTS as error:
                    if "Tunnel connection failed: 407" in str(error):
                        raise proxy_refusal() from None
                    # A server may close an idle connection at any time, and that is no failure.
                    if not was_idle or isinstance(error, TimeoutError):
                        whom = (proxy or url).netloc.rpartition("@")[2]
                        message = f"{whom} does not answer ({_cause(error)})"
                        is_slow = is_connected and isinstance(error, TimeoutError)
                        raise Transient(message, answered=is_slow) from None


def without_secrets(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() != "authorization"}


def _parts(url: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = url.isascii() and url.isprintable() and " " not in url
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    shown = url.partition("?")[0].rpartition("@")[2][:80]
    raise InvalidInput(f"{shown!r} is not an http:// or https:// address: correct the endpoint")


def _connect(connection: http.client.HTTPConnection, retrier: Retrier) -> None:
    """On another thread, for neither a name's lookup nor a handshake can be interrupted."""
    over, failures = threading.Event(), []

    def run() -> None:
        try:
            connection.connect()
        except (*_FAULTS, UnicodeError) as error:
            failures.append(error if isinstance(error, _FAULTS) else OSError("its name is invalid"))
        finally:
            if over.is_set():  # Nobody is waiting any more.
                connection.close()
            over.set()

    retrier.pause(0)
    threading.Thread(target=run, name="weightwire-connect", daemon=True).start()
    retrier.wait_for(over)
    if failures:
        raise failures.pop()


def _put_back(
    connection: http.client.HTTPConnection,
    response: http.client.HTTPResponse,
    idle: list[http.client.HTTPConnection],
) -> None:
    finished = response.length == 0 or (response.chunked and response.isclosed())
    response.close()
    if finished and connection.sock is not None:
        idle.append(connection)
    else:
        connection.close()


def _receive_all(sock: socket.socket, room: memoryview) -> int:
    """In one call. Under Python's timeout, every few packets would need the GIL."""
    seconds = sock.gettimeout() or 0
    limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
    sock.setblocking(True)
    try:
        return sock.recv_into(room, 0, socket.MSG_WAITALL)
    except BlockingIOError:
        raise TimeoutError from None
    finally:
        sock.settimeout(seconds)


def _cut(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):  # Not TLS's own, which another thread may be using.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _connection(
    url: SplitResult, proxy: SplitResult | None, silence: float
) -> http.client.HTTPConnection:
    near = proxy or url
    host, port = str(near.hostname), near.port or (443 if near.scheme == "https" else 80)
    if url.scheme == "http":
        return http.client.HTTPConnection(host, port, timeout=silence)
    connection = http.client.HTTPSConnection(host, port, timeout=silence, context=_tls())
    if proxy is not None:
        connection.set_tunnel(str(url.hostname), url.port or 443, proxy_headers(proxy))
    return connection


@cache
def _tls() -> ssl.SSLContext:
    """Trusts what the Hub's and the clouds' own libraries would. A slim image has no roots."""
    import certifi

    context = ssl.create_default_context()
    for bundle in {certifi.where(), *filter(None, map(os.environ.get, CA_VARIABLES))}:
        try:
            context.load_verify_locations(bundle)
        except OSError as error:
            raise InvalidInput(
                f"The certificates in {bundle!r} cannot be read ({_cause(error)}): correct "
                f"{' or '.join(CA_VARIABLES)}"
            ) from None
    return context


def _retry_after(reply: Reply) -> float:
    """Seconds or a date in Retry-After, or else the time left in the Hub's RateLimit."""
    text = reply.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(text).timestamp() - time.time(), 0)
    window = re.search(r";\s*t=([0-9]{1,9})", reply.headers.get("RateLimit", ""))
    return float(window[1]) if window and reply.status == 429 else 0


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "silence"
    return getattr(error, "strerror", None) or type(error).__name__
