"""Expiry, restarts, lost replies and a broken store."""

import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.layouts import assert_same_bytes
from tests.support.waiting import after_first_piece, eventually, free_port
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.stores.base import StoreError


def weights(value):
    return {"w": torch.full((3,), value)}


def listed(client):
    return [(info.version, info.holders) for info in client.versions("m")]


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


def test_a_silent_holder_expires_and_returns_when_it_wakes(spawn, connect):
    with ww.serve(lease=1) as coordinator:
        holder, client = spawn(coordinator.address), connect(coordinator.address)
        holder.call("publish", "m", "tied")
        time.sleep(2.5)
        assert listed(client) == [("1", 1)]
        holder.process.send_signal(signal.SIGSTOP)
        eventually(lambda: listed(client) == [("1", 0)])
        holder.process.send_signal(signal.SIGCONT)
        eventually(lambda: listed(client) == [("1", 1)])


def test_a_version_with_no_holder_is_forgotten(connect):
    with ww.serve(lease=0.1) as coordinator:
        client = connect(coordinator.address)
        client.publish("m", "1", weights(1)).release()
        assert listed(client) == [("1", 0)]
        eventually(lambda: not listed(client))


def test_losing_the_store_loses_neither_weights_nor_their_order(connect, address):
    with ww.serve(address, lease=1):
        clients = [connect(address) for _ in range(4)]
        for client, version in zip(clients, "cadb", strict=True):
            client.publish("m", version, weights(ord(version)), metadata={"v": version})
    with ww.serve(address, lease=1):
        client = connect(address)
        eventually(lambda: listed(client) == [(version, 1) for version in "cadb"])
        assert client.describe("m", "d").metadata == {"v": "d"}
        assert_same_bytes(client.pull("m", "a").tensors, weights(ord("a")))


def test_under_one_name_the_newer_record_wins(spawn, connect, address):
    with ww.serve(address, lease=1):
        old = spawn(address)
        old.call("publish", "m", "tied")
        old.process.send_signal(signal.SIGSTOP)
    with ww.serve(address, lease=1):
        client = connect(address)
        client.publish("m", "1", weights(2))
        old.process.send_signal(signal.SIGCONT)
        eventually(lambda: not old.call("admitting"))
        assert listed(client) == [("1", 1)]
        assert_same_bytes(client.pull("m", "1").tensors, weights(2))


def test_a_file_remembers_a_retirement_that_the_holder_slept_through(
    spawn, connect, address, tmp_path
):
    settings = {"store": f"sqlite://{tmp_path}/store.db", "lease": 1}
    with ww.serve(address, **settings):
        holder, client = spawn(address), connect(address)
        holder.call("publish", "m", "tied")
        holder.process.send_signal(signal.SIGSTOP)
        client.retire("m", "1")
    with ww.serve(address, **settings):
        holder.process.send_signal(signal.SIGCONT)
        eventually(lambda: not holder.call("admitting"))
        assert listed(client) == []


def test_calls_wait_for_a_coordinator_that_starts_late(connect, address):
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(connect(address).pull, "m", "1")
        publishing = pool.submit(connect(address).publish, "m", "1", weights(1))
        time.sleep(0.5)
        with ww.serve(address):
            publishing.result(20)
            assert_same_bytes(pulling.result(20).tensors, weights(1))


def test_a_transfer_outlives_the_coordinator(connect, address):
    with ww.serve(address, lease=1) as coordinator:
        connect(address).publish("m", "1", layouts.plain())
        with after_first_piece(coordinator.close):
            holding = connect(address, buffer_bytes="2MiB").pull("m", "1")
    assert_same_bytes(holding.tensors, layouts.plain())
    with ww.serve(address, lease=1):
        client = connect(address)
        eventually(lambda: listed(client) == [("1", 2)])


def test_a_call_whose_reply_was_lost_is_repeated_without_harm(connect, monkeypatch):
    lost = []

    def lose_first_reply(name, meanwhile):
        rule = getattr(Directory, name)

        def answer(self, request):
            reply = rule(self, request)
            if name not in lost:
                lost.append(name)
                meanwhile()
                raise StoreError("the reply is lost")
            return reply

        monkeypatch.setattr(Directory, name, answer)

    lose_first_reply("announce", lambda: None)
    lose_first_reply("retire", lambda: client.publish("m", "1", weights(2)))
    with ww.serve() as coordinator:
        client = connect(coordinator.address)
        client.publish("m", "1", weights(1))
        assert listed(client) == [("1", 1)]
        client.retire("m", "1")
        assert lost == ["announce", "retire"]
        assert_same_bytes(client.pull("m", "1", timeout=0).tensors, weights(2))


def test_a_broken_store_is_an_error_and_never_an_empty_list(connect, tmp_path):
    with (
        ww.serve(store=f"sqlite://{tmp_path}/db") as coordinator,
        closing(sqlite3.connect(tmp_path / "db")) as db,
    ):
        client = connect(coordinator.address, timeout=0.3)
        client.publish("m", "1", weights(1))
        db.executescript("ALTER TABLE entries RENAME TO elsewhere")
        for call in (lambda: client.versions("m"), lambda: client.pull("m", "1")):
            with pytest.raises(ww.Unavailable, match="store is not working"):
                call()
        db.executescript("ALTER TABLE elsewhere RENAME TO entries")
        assert listed(client) == [("1", 1)]


def test_with_no_coordinator_the_error_says_how_to_get_one(connect, address):
    client = connect(address, timeout=0.2)
    with pytest.raises(ww.Unavailable, match=f"{address} cannot be reached.*weightwire serve"):
        client.publish("m", "1", weights(1))
    assert not client._node._offers


def test_two_coordinators_cannot_share_a_port(server):
    with pytest.raises(ww.InvalidInput, match="in use"):
        ww.serve(server)


def test_waiting_after_a_forgotten_version_never_goes_back(connect):
    with ww.serve(lease=0.2) as coordinator, ww.connect(coordinator.address) as trainer:
        trainer.publish("m", "base", weights(0))
        trainer.publish("m", "step", weights(1)).release()
        eventually(lambda: listed(trainer) == [("base", 1)])
        with pytest.raises(ww.Unavailable):
            connect(coordinator.address).wait("m", after="step", timeout=0)
