"""Connections to a holder that never say who they are."""

from contextlib import ExitStack

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.certificates import Authority
from tests.support.dialling import FOREVER, address_of, loiter, still_open
from tests.support.waiting import eventually
from weightwire.transport import listener

WEIGHTS = {"w": layouts.noise((300, 500))}
HALF_A_HELLO = b"\x16\x03\x01\x02\x00\x01"
HALF_A_REQUEST = b"\x10\x00\x00\x00\x01"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["plain", "tls"])
def fleet(request, stack, connect, tmp_path):
    """Makes clients of one coordinator. Gives the start of a first message too."""
    tls = Authority(tmp_path).settings(mutual=True) if request.param == "tls" else {}
    address = stack.enter_context(ww.serve(**tls)).address
    yield (
        lambda **more: connect(address, transport="tcp", **tls, **more),
        HALF_A_HELLO if tls else HALF_A_REQUEST,
    )


def test_a_crowd_of_strangers_keeps_no_reader_out(fleet, stack, monkeypatch):
    monkeypatch.setattr(listener, "MAX_STRANGERS", 8)
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 30)
    connect, half = fleet
    (holder := connect(stall_timeout=FOREVER)).publish("m", "1", WEIGHTS)
    slow = loiter(stack, address := address_of(holder), 1, half, "127.0.0.2")
    crowd = loiter(stack, address, 20) + loiter(stack, address, 20, half)
    eventually(lambda: still_open(crowd) <= 7)
    eventually(lambda: len(holder._node.listen()[0]._channels) <= 8)
    layouts.assert_same_bytes(connect().pull("m", "1", serve=False).tensors, WEIGHTS)
    assert still_open(slow), "one host's crowd evicted another host"


def test_a_stranger_has_only_so_long_however_patient_the_holder_is(fleet, stack, monkeypatch):
    monkeypatch.setattr(listener, "STRANGER_PATIENCES", 0)
    monkeypatch.setattr(listener, "_LEAST_STRANGER_SECONDS", 0.1)
    connect, half = fleet
    address = address_of(connect(stall_timeout=FOREVER))
    strangers = loiter(stack, address, 1) + loiter(stack, address, 1, half)
    eventually(lambda: not still_open(strangers))
