"""Connections and calls that never get to the point."""

import threading
from contextlib import ExitStack

import grpc
import pytest

import weightwire as ww
from tests.support.certificates import Authority
from tests.support.dialling import FOREVER, loiter, still_open
from tests.support.waiting import eventually
from weightwire.coordinator import server
from weightwire.coordinator.rpc import connections, limits
from weightwire.protocol.directory_client import SERVICE

HALF_A_HELLO = b"\x16\x03\x01\x02\x00\x01"
A_WHOLE_HANDSHAKE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(connections, "_LOOK_SECONDS", 0.02)
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(
    ("is_encrypted", "words"), [(False, b""), (False, A_WHOLE_HANDSHAKE), (True, HALF_A_HELLO)]
)
def test_strangers_cannot_fill_the_port(stack, tmp_path, monkeypatch, is_encrypted, words):
    monkeypatch.setattr(server, "room_for_connections", lambda: 20)
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", FOREVER)
    settings = {"token": "right", **(Authority(tmp_path).settings() if is_encrypted else {})}
    coordinator = stack.enter_context(ww.serve(**settings))
    address = coordinator.address
    assert stack.enter_context(ww.connect(address, **settings)).versions("m") == []
    (known,) = connections._connections_to(coordinator._trimmer._bound)

    slow = loiter(stack, address, 1, words, "127.0.0.2")
    strangers = loiter(stack, address, 60, words)
    eventually(lambda: still_open(strangers) < 10)
    assert stack.enter_context(ww.connect(address, timeout=20, **settings)).versions("m") == []
    assert known in connections._connections_to(coordinator._trimmer._bound)
    assert still_open(slow), "one host's crowd evicted another host"


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_handshake_has_only_so_long(stack, tmp_path, monkeypatch, is_encrypted):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 0.1)
    settings = Authority(tmp_path).settings() if is_encrypted else {}
    address = stack.enter_context(ww.serve(**settings)).address
    half = HALF_A_HELLO if is_encrypted else A_WHOLE_HANDSHAKE[:9]
    strangers = loiter(stack, address, 1) + loiter(stack, address, 1, half)
    eventually(lambda: not still_open(strangers))


def unspoken_calls(stack, address, count):
    """Calls that send their headers, and no request."""
    channel, over = stack.enter_context(grpc.insecure_channel(address)), threading.Event()
    stack.callback(over.set)
    paths = f"/{SERVICE.path}/List", "/grpc.health.v1.Health/Check"
    return [channel.stream_unary(paths[i % 2]).future(iter(over.wait, True)) for i in range(count)]


def test_calls_with_no_request_cannot_take_every_place(stack, monkeypatch):
    monkeypatch.setattr(server, "MAX_CALLS", 10)
    monkeypatch.setattr(limits, "MAX_UNSPOKEN_CALLS", 4)
    monkeypatch.setattr(limits, "REQUEST_SECONDS", FOREVER)
    coordinator = stack.enter_context(ww.serve(token="right"))
    calls = unspoken_calls(stack, address := coordinator.address, 30)
    eventually(lambda: sum(not call.done() for call in calls) <= 4)
    eventually(lambda: coordinator._server._state.active_rpc_count <= 4)
    assert stack.enter_context(ww.connect(address, token="right")).versions("m") == []


def test_a_request_has_only_so_long_to_arrive(stack, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_SECONDS", 0.05)
    for call in unspoken_calls(stack, stack.enter_context(ww.serve()).address, 2):
        assert call.exception(20).code() == grpc.StatusCode.CANCELLED
