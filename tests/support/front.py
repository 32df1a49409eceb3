"""A proxy on loopback before any HTTP service, which counts, slows and spoils its replies."""

import http.client
import io
import socket
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from weightwire.addresses import Address

_STEP = 64 << 10
_OWN_HEADERS = ("connection", "keep-alive", "transfer-encoding", "content-length")


@dataclass
class Request:
    method: str
    target: str  # As it was sent.
    headers: http.client.HTTPMessage
    body: bytes = b""

    @property
    def path(self):
        """Decoded, and without the query."""
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))

    @property
    def lists(self):
        """Whether it asks a bucket or the Hub for names, and not for a file."""
        return bool({"list-type", "comp"} & set(self.query)) or self.path.startswith("/api/")


def reply(status, headers=(), body=b""):
    """What `Front.answer` yields, for a body that is at hand."""
    return status, [("Content-Length", len(body)), *dict(headers).items()], io.BytesIO(body)


class Front:
    """`rate` limits the bytes per second of all replies together.

    `fault` sees each `Request` first, and may block. It returns None to let it pass, (status,
    headers) or (status, headers, body) to answer it, "cut" to drop the connection half-way
    through the body, or "stall" to say nothing until the next `reset`.
    """

    host = "127.0.0.1"

    def __init__(self, upstream_url):
        self._upstream = urlsplit(upstream_url).netloc
        self._lock, self._released = threading.Lock(), threading.Event()
        self._clients = set()
        self.reset()
        self._server = (_Server6 if ":" in self.host else _Server)((self.host, 0), _Handler)
        self._server.front = self
        self.url = f"http://{Address(self.host, self._server.server_port)}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        """Forget the counts, the rate and the fault, and drop the stalled requests."""
        self.fault = self.rate = None
        self.requests, self._served, self._free_at = [], Counter(), 0
        released, self._released = self._released, threading.Event()
        released.set()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        self._released.set()
        for client in self._clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def bytes_served(self, suffix=""):
        with self._lock:
            return sum(count for path, count in self._served.items() if path.endswith(suffix))

    @contextmanager
    def answer(self, request):
        """Yields the service's status, its headers as pairs, and its body as a file."""
        with closing(http.client.HTTPConnection(self._upstream, timeout=60)) as upstream:
            # Host goes on as it came, because signatures cover it.
            upstream.putrequest(
                request.method, request.target, skip_host=True, skip_accept_encoding=True
            )
            for name, value in request.headers.items():
                upstream.putheader(name, value)
            upstream.endheaders(request.body or None)
            with upstream.getresponse() as response:
                yield response.status, response.getheaders(), response

    def _serve(self, request, client):
        released, served = self._released, self._served
        self.requests.append((request.method, request.path, time.monotonic()))
        fault = self.fault
        verdict = fault and fault(request)
        if verdict == "stall":
            released.wait()
            client.close_connection = True
        elif isinstance(verdict, tuple):
            self._send(request, client, *reply(*verdict), served)
        else:
            with self.answer(request) as answer:
                self._send(request, client, *answer, served, cut=verdict == "cut")

    def _send(self, request, client, status, headers, body, served, cut=False):
        length = next((int(v) for name, v in headers if name.lower() == "content-length"), None)
        if length is None:
            length = len(whole := body.read())
            body = io.BytesIO(whole)
        client.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _OWN_HEADERS:
                client.send_header(name, value)
        client.send_header("Content-Length", length)
        client.end_headers()
        counts = request.method == "GET" and status in (200, 206) and not request.lists
        left = 0 if request.method == "HEAD" else length // 2 if cut else length
        while left and (data := body.read(min(left, _STEP))):
            with self._lock:
                now, rate = time.monotonic(), self.rate
                # A little credit makes up for sleeps that overrun.
                due = self._free_at = max(self._free_at, now - 0.02) + len(data) / (rate or 1e18)
                served[request.path] += len(data) if counts else 0
            if rate and due > now:
                time.sleep(due - now)
            client.wfile.write(data)
            left -= len(data)
        client.close_connection |= cut or left > 0


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Server6(_Server):
    address_family = socket.AF_INET6


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.front._clients.add(self.connection)
        with suppress(OSError, http.client.HTTPException):  # Either side may hang up.
            super().handle()
        self.server.front._clients.discard(self.connection)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.front._serve(Request(self.command, self.path, self.headers, body), self)

    do_CONNECT = do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass
