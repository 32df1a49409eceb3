"""Faults of the way to an origin, and not of the origin."""

import socket
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

import weightwire as ww
from tests.support.front import Front, reply
from weightwire.storage.base import File
from weightwire.storage.http.client import HttpClient
from weightwire.storage.http.proxies import proxy_for
from weightwire.storage.retrier import Retrier


def ask(stack, url, retrier):
    return retrier.keep_trying(
        "It", lambda silence: HttpClient().ask(stack, url, {}, retrier, silence)
    )


def test_a_connection_that_hangs_can_be_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent, ExitStack() as stack:
        retrier = Retrier(1000, 1000)  # The handshake would outlast the test.
        threading.Timer(0.2, retrier.cancel).start()
        with pytest.raises(ww.Unavailable, match="given up"):
            ask(stack, f"https://127.0.0.1:{silent.getsockname()[1]}/", retrier)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_wants_a_password_says_so(monkeypatch, scheme):
    def refuse():
        with proxy.accept()[0] as client:
            seen.append(client.recv(4096))
            client.sendall(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as proxy, ExitStack() as stack:
        seen = []
        threading.Thread(target=refuse).start()
        monkeypatch.setenv("ALL_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.getsockname()[1]}")
        with pytest.raises(ww.Unauthorized, match="proxy refuses"):
            ask(stack, f"{scheme}://127.0.0.1:9/file", Retrier(5, 5))
    assert b"Basic bWU6cEBzcw==" in seen[0]


def test_no_proxy_takes_names_and_networks(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", ".internal, 10.0.0.0/8")
    hosts = ["minio.internal", "10.1.2.3:9000", "11.1.2.3", "example.invalid"]
    proxied = [proxy_for(urlsplit(f"https://{host}/")) is not None for host in hosts]
    assert proxied == [False, False, True, True]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (reply(200, {}, b"all ten b."), "ignores ranges"),
        (reply(206, {"Content-Range": "bytes 0-3/10"}, b"four"), "another range"),
        (reply(206, {"Content-Range": "bytes 2-5/11"}, b"four"), "changed while it was read"),
    ],
)
def test_other_bytes_than_were_asked_for_are_refused(answer, message):
    with ExitStack() as stack:
        stack.callback((front := Front("")).stop)
        front.fault = lambda _: (answer[0], dict(answer[1][1:]), answer[2].getvalue())
        with pytest.raises(ww.Unavailable, match=message):
            ask(stack, front.url, Retrier(5, 5)).range_of("It", File("f", 10, ""), 2, 6)
