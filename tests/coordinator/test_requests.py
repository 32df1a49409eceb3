"""The limits on one request, and on the calls that wait."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import weightwire as ww
from tests.support.listed import listing, record
from tests.support.waiting import eventually
from weightwire.coordinator import server
from weightwire.coordinator.rpc import calls, limits, threads
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.link import CHANNEL_OPTIONS
from weightwire.protocol.names import MAX_ITEMS, MAX_RANKS
from weightwire.protocol.routes import stubs

LONG = "é" * 2049
NAME = record("m").name
CLAIM = pb.Claim(name=NAME, holder_id="h")
FOLLOWER = pb.Follower(model="m", client_id="c")


def announcing(holder=None, **fields):
    return "Announce", pb.AnnounceRequest(record=record("m", **fields), holder=holder)


def joining(**reading):
    reader = listing("r", reading=pb.Reading(content="c", **reading))
    return "Join", pb.JoinRequest(name=NAME, reader=reader)


TOO_LONG = "4,098 bytes long: the limit is 4,096"
REFUSED = [
    (*announcing(version=LONG), TOO_LONG),
    (*announcing(run=LONG), TOO_LONG),
    (*announcing(base=LONG), TOO_LONG),
    (*announcing(listing(LONG)), TOO_LONG),
    (*announcing(metadata_json=LONG * 16), "metadata has 65,568 bytes: the limit is 65,536"),
    (*announcing(shares=[{}] * (MAX_RANKS + 1)), "16,385 ranks: the limit is 16,384"),
    (*announcing(seal=bytes(4 << 20)), "record has .* the limit is 4,194,304"),
    (*announcing(listing("h", network=LONG * 16)), "listing has .* the limit is 65,536"),
    (*announcing(listing("h", reading={})), "still reading"),
    (*joining(sources={str(n): 1 for n in range(65)}), "65 sources: the limit is 64"),
    (*joining(levels=["rack"] * 65), "65 levels of topology: the limit is 64"),
    (*joining(sources={"h": -1}), "out of range"),
    (*joining(key=[2**63 - 1]), "out of range"),
    ("Heartbeat", pb.HeartbeatRequest(claims=[CLAIM] * 1001), "1,001 holdings: the limit is 1,000"),
    ("Heartbeat", pb.HeartbeatRequest(followers=[FOLLOWER] * 1001), "1,001 models"),
    ("Heartbeat", pb.HeartbeatRequest(claims=[{"name": {"model": LONG}}]), TOO_LONG),
    ("Withdraw", pb.WithdrawRequest(claims=[CLAIM] * 1001), "1,001 holdings"),
    ("Follow", pb.FollowRequest(followers=[FOLLOWER] * 1001), "1,001 models"),
    (
        "Find",
        pb.FindRequest(name=NAME, follower={"client_id": "c", "wanted": [{"model": LONG}] * 256}),
        "the limit is 1,048,576",
    ),
    ("Leave", pb.Claim(name=NAME, holder_id=LONG), TOO_LONG),
    ("Retire", pb.RetireRequest(model="m", version="1", request_id=LONG), TOO_LONG),
    ("Next", pb.NextRequest(model="m", after=LONG), TOO_LONG),
    ("List", pb.ListRequest(model=LONG), TOO_LONG),
    ("Post", pb.PostRequest(topic=["t"], text=bytes((4 << 20) + 1)), "4,194,304 bytes"),
]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(("method", "asked", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_is_too_large_is_refused_with_its_limit(connect, method, asked, message):
    with pytest.raises(ww.InvalidInput, match=message):
        connect()._node.directory.call(method, asked, 20)


def test_a_message_that_is_too_large_is_refused_with_its_limit(connect):
    with pytest.raises(ww.Unavailable, match=r"16,?777,?216"):
        connect()._node.directory.call("Post", pb.PostRequest(text=bytes(16 << 20)), 20)


def test_a_client_with_more_holdings_than_fit_one_request_makes_several(connect, model):
    claims = [pb.Claim(name=record(model).name, holder_id=str(n)) for n in range(MAX_ITEMS + 1)]
    directory = connect()._node.directory
    assert list(directory.heartbeat(claims, None).forgotten) == [c.holder_id for c in claims]
    directory.withdraw(claims, 20)


def test_waits_leave_room_for_all_else(stack, monkeypatch):
    assert calls.MAX_WAITS + limits.MAX_UNSPOKEN_CALLS + 1000 < limits.MAX_CALLS
    monkeypatch.setattr(server, "MAX_CALLS", 8)
    monkeypatch.setattr(calls, "MAX_WAITS", 3)
    monkeypatch.setattr(calls, "MAX_WAITS_PER_CONNECTION", 2)
    coordinator = stack.enter_context(ww.serve())
    channels = [grpc.insecure_channel(coordinator.address, CHANNEL_OPTIONS) for _ in range(2)]
    one, other = (stubs(stack.enter_context(channel), SERVICE) for channel in channels)
    request = pb.NextRequest(model="m", wait_seconds=20)

    waits = [one["Next"].future(request) for _ in range(2)]
    eventually(lambda: coordinator._calls._waits[""] == 2)
    assert "client is at its limit of 2 calls that wait" in one["Next"].future(request).details()
    waits.append(other["Next"].future(request))
    eventually(lambda: coordinator._calls._waits[""] == 3)
    for _ in range(8):
        assert "coordinator is at its limit of 3" in other["Next"].future(request).details()

    health = health_pb2_grpc.HealthStub(channels[0]).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert one["Heartbeat"](pb.HeartbeatRequest(claims=[CLAIM])).forgotten == ["h"]
    assert not one["Find"](pb.FindRequest(name=NAME, wait_seconds=20)).HasField("version")
    one["Announce"](announcing(listing("h"))[1])
    assert [wait.result().record.name for wait in waits] == [NAME] * 3
    eventually(lambda: not coordinator._calls._waits)


def test_a_client_whose_wait_is_refused_gets_its_answer_all_the_same(stack, monkeypatch, connect):
    monkeypatch.setattr(calls, "MAX_WAITS", 0)
    client = connect((coordinator := stack.enter_context(ww.serve())).address)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, "m")
        eventually(
            lambda: (
                b"UNAVAILABLE" in coordinator._meter.render(coordinator._authenticator.identify(()))
            )
        )
        client._node.directory.call(*announcing(listing("h")), 20)
        assert waiting.result() == "1"


def test_calls_that_are_stuck_computing_hold_up_no_others(monkeypatch):
    monkeypatch.setattr(threads, "_STUCK_SECONDS", 1e9)
    go_on = threading.Event()

    def compute():
        with threads.computing():
            return go_on.wait(20)

    with threads.DaemonPool() as pool:
        stuck = [pool.submit(compute) for _ in range(threads._MOST_COMPUTING)]
        eventually(lambda: pool._computing == len(stuck))
        first = pool.submit(int, "1")
        assert len(pool._tasks) == 1
        monkeypatch.setattr(threads, "_STUCK_SECONDS", 0)
        assert (pool.submit(int, "2").result(20), first.result(20)) == (2, 1)
        go_on.set()
        assert all(each.result(20) for each in stuck)


def test_calls_queue_when_no_thread_can_start(monkeypatch, caplog):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    began, go_on = threading.Event(), threading.Event()
    with threads.DaemonPool() as pool:
        pool.submit(lambda: (began.set(), go_on.wait(20)))
        assert began.wait(20)
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            queued = pool.submit(int, "1")
        go_on.set()
        assert queued.result(20) == 1
    assert "No more threads" in caplog.text
