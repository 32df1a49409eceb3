"""Real clients among many holders, most of which are only listings, and what they ask."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightwire as ww
from tests.support.dialling import held_in_mid_pull
from tests.support.layouts import assert_same_bytes, blank_like, plain
from tests.support.waiting import eventually
from weightwire.fabric.swarm import FEEDS
from weightwire.fabric.swarm_excerpts import FEW_MEMBERS
from weightwire.transfer.reading.dialer import Dialer


def note_calls(client):
    directory, calls = client._node.directory, Counter()
    call = directory.call
    directory.call = lambda method, *rest: calls.update([method]) or call(method, *rest)
    return calls


def list_dead(client, offer, count, address):
    for number in range(count):
        dead = offer.listed_with(0)
        dead.id, dead.address, dead.transports[:] = f"{number}", address, ["tcp"]
        client._node.directory.announce(offer.record, dead, 20)


@pytest.mark.parametrize("size", [1000, 400_000], ids=["too small to join", "joins"])
def test_the_one_live_holder_is_found_among_many_dead(connect, model, size):
    weights, trainer = plain(count=2, size=size), connect()
    offer = trainer.publish(model, "1", weights)._offer
    list_dead(trainer, offer, FEW_MEMBERS + 16, "127.0.0.1:9")
    reader = connect(transport="tcp")
    assert_same_bytes(reader.pull(model, "1", blank_like(weights), serve=False).tensors, weights)
    assert reader.describe(model, "1").holders == FEW_MEMBERS + 17


def test_ever_more_are_dialled_at_once_while_holders_stay_silent(connect, model, monkeypatch):
    weights, trainer, at_once = plain(count=1, size=1000), connect(), [0]
    real = Dialer.dial

    def dial(dialer, *arguments):
        real(dialer, *arguments)
        at_once.append(sum(not late for _, late in dialer.first_attempts()))

    monkeypatch.setattr(Dialer, "dial", dial)
    monkeypatch.setattr("weightwire.transfer.reading.dialer._HEDGE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        with trainer.publish(model, "1", weights) as holding:
            list_dead(trainer, holding._offer, 40, f"127.0.0.1:{silent.getsockname()[1]}")
        pulling = pool.submit(connect(transport="tcp", dial_timeout=1).pull, model, "1")
        eventually(lambda: max(at_once) > FEEDS)
        trainer.publish(model, "1", weights)
        assert_same_bytes(pulling.result().tensors, weights)


def test_a_holder_makes_one_call_for_each_beat():
    with (
        ww.serve(lease=1.6) as coordinator,
        ww.connect(coordinator.address) as trainer,
        ww.connect(coordinator.address, name="worker") as worker,
    ):
        trainer.publish("m", "1", plain(count=1, size=10))
        calls = note_calls(worker)
        worker.pull("m", "1")
        eventually(lambda: calls["Heartbeat"] >= 1)
        calls.clear()
        eventually(lambda: calls["Heartbeat"] >= 6)  # Longer than a lease.
        assert calls["Follow"] <= 3, "only a late heartbeat leaves it to a call of its own"
        holding = trainer.publish("m", "2", plain(count=1, size=10))
        with pytest.raises(ww.Unavailable, match="worker"):
            holding.wait_for_readers(timeout=0)


def test_a_relay_that_is_listed_under_an_earlier_key_feeds_nobody_before_it(connect, model):
    """So it is when the reply to its first Join was lost, and another coordinator seated it."""
    weights, settings = plain(count=8), {"buffer_bytes": "4MiB", "transport": "tcp"}
    connect(name="source").publish(model, "1", weights)
    first = connect(name="first", **settings)
    with held_in_mid_pull(first, model, "1", blank_like(weights)) as finish:
        (relay,) = first._node._relays.values()
        (listed,) = first._node.directory.list(model, 20)[0].readers
        assert relay.key == tuple(listed.reading.key)
        relay.key = (2**62,)
        holding = connect(**settings).pull(model, "1", blank_like(weights))
        assert "comes after this reader" in " ".join(holding.report.fallbacks)
        assert [source.name for source in holding.report.sources] == ["source"]
        assert_same_bytes(holding.tensors, weights)
        assert_same_bytes(finish().tensors, weights)


def test_a_pull_is_waited_for_from_its_first_call(connect, model):
    holding, reader = (
        connect().publish(model, "1", plain(count=8)),
        connect(name="early", buffer_bytes="4MiB"),
    )
    reader._node.following._send = lambda models: True
    with held_in_mid_pull(reader, model, "1", serve=False) as finish:
        with pytest.raises(ww.Unavailable, match="early"):
            holding.wait_for_readers(timeout=0)
        finish()
