import gzip
import os
import socket
import ssl
import threading
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus

import pytest
import trustme

from tests.support.web import get
from weightwire.transport import http
from weightwire.transport.http import HttpServer, OpenRoute, Refusal, Response, Route

LONG = b"weights " * 1000


def admit(request):
    if request.headers.get("authorization") != "Bearer right":
        raise Refusal(HTTPStatus.UNAUTHORIZED, "Wrong")
    return "alice"


@pytest.fixture
def start():
    def started(more=(), **options):
        routes = {
            "/open": OpenRoute(lambda: Response(LONG)),
            "/who": Route(lambda request, who: Response(f"{who} {request.path}".encode())),
            **dict(more),
        }
        server = HttpServer(socket.create_server(("127.0.0.1", 0)), routes, admit, **options)
        return f"127.0.0.1:{servers.enter_context(closing(server)).port}"

    with ExitStack() as servers:
        yield started


def dial(address):
    return socket.create_connection(("127.0.0.1", int(address.partition(":")[2])), timeout=20)


def exchange(address, data):
    with dial(address) as sock, sock.makefile("rb") as answer:
        sock.sendall(data)
        return answer.read()


def test_only_open_routes_answer_strangers(start):
    address = start()
    assert get(address, "/open").body == LONG
    assert get(address, "/who?a=%3C%0A", "right").body == b"alice /who"
    assert get(address, "/other", "right").status == 404
    for path in ("/who", "/other", "/open/", "/open/../who"):
        reply = get(address, path, "wrong")
        assert (reply.status, reply.body) == (401, b"Wrong.\n")
        assert reply.headers["WWW-Authenticate"].startswith("Basic ")


def test_head_and_gzip(start):
    address = start()
    head, _, body = exchange(address, b"HEAD /open HTTP/1.0\r\n\r\n").partition(b"\r\n\r\n")
    assert b"Content-Length: %d" % len(LONG) in head.split(b"\r\n")
    assert not body
    assert gzip.decompress(get(address, "/open", headers={"Accept-Encoding": "gzip"}).body) == LONG
    assert get(address, "/open", headers={"Accept-Encoding": "br, gzip;q=0"}).body == LONG


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"POST /open HTTP/1.1\r\nContent-Length: 200000\r\n\r\n" + bytes(200_000), 405),
        (b"GET /\x1b[2J HTTP/1.1\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\n", 400),
        (b"\x16\x03\x01", 400),
        (b"GET /open HTTP/1.1\r\nCookie: " + b"a" * http.MAX_HEAD_BYTES + b"\r\n\r\n", 431),
        (b"GET /open HTTP/1.1\r\n" + b"A: b\r\n" * 200 + b"\r\n", 431),
        (b"GET /who HTTP/1.1\r\nAuthorization: \xff\xfe\r\n\r\n", 401),
    ],
    ids=["post", "escape", "grpc", "tls", "long", "many", "not-text"],
)
def test_bad_requests_are_refused_and_not_logged(start, capfd, caplog, data, status):
    assert exchange(start(), data).startswith(b"HTTP/1.1 %d " % status)
    assert not capfd.readouterr().err + caplog.text


def test_a_trickle_is_cut_off(start, monkeypatch):
    monkeypatch.setattr(http, "REQUEST_SECONDS", 0.05)
    with dial(start()) as sock, pytest.raises(ConnectionError):
        sock.sendall(b"GET /open HTTP/1.1\r\nA: ")
        sock.settimeout(0.01)
        for _ in range(2000):
            sock.sendall(b"a")
            with suppress(TimeoutError):
                assert not sock.recv(1)


def test_silent_connections_give_way(start, monkeypatch):
    monkeypatch.setattr(http, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(http, "REQUEST_SECONDS", 1000)
    entered, may_end = threading.Event(), threading.Event()

    def slowly(*_):
        entered.set()
        may_end.wait(20)
        return Response(b"at last")

    address = start({"/slow": Route(slowly)})
    with ExitStack() as held:
        known = held.enter_context(dial(address))
        known.sendall(b"GET /slow HTTP/1.1\r\nAuthorization: Bearer right\r\n\r\n")
        assert entered.wait(20)
        silent = [held.enter_context(dial(address)) for _ in range(12)]
        assert get(address, "/open").body == LONG
        assert [sock.recv(1) for sock in silent[:10]] == [b""] * 10
        may_end.set()
        assert held.enter_context(known.makefile("rb")).read().endswith(b"at last")


def test_local_only_refuses_other_names(start):
    address = start(local_only=True)
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:9", "[::1]", "a.localhost"):
        assert get(address, "/who", "right", headers={"Host": host}).status == 200
    for host in ("example.test", "localhost.example.test:80", "127.0.0.1.example.test", ""):
        assert get(address, "/who", "right", headers={"Host": host}).status == 403


def test_tls_follows_the_current_context(start):
    contexts = []
    address = start(tls=lambda: contexts[-1])
    for authority in (trustme.CA(), trustme.CA()):
        contexts.append(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        authority.issue_cert("127.0.0.1").configure_cert(contexts[-1])
        authority.configure_trust(trusting := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        with dial(address):  # Its handshake, which never begins, holds up no other.
            assert get(address, "/open", context=trusting).body == LONG
    with pytest.raises(ConnectionError):
        get(address, "/open")


def test_a_forked_child_keeps_no_port():
    listener = socket.create_server(("127.0.0.1", 0))
    with closing(HttpServer(listener, {}, admit)) as server:
        if (pid := os.fork()) == 0:
            os._exit(listener.fileno() != -1)
        assert os.waitpid(pid, 0)[1] == 0
        assert get(f"127.0.0.1:{server.port}", "/", "right").status == 404
