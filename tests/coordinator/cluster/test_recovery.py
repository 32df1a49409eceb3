"""What a coordinator may answer just after Valkey has lost its content, or gone back in time."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.support.cluster import run_valkey
from tests.support.listed import announce, listing, record
from tests.support.two_directories import follow
from tests.support.waiting import eventually
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.mirrored.backend import Change
from weightwire.protocol import coordinator_pb2 as pb


@pytest.fixture
def valkey():
    with run_valkey() as running:
        yield running


@pytest.fixture
def store(valkey):
    with closing(open_store(valkey.url)) as opened:
        yield opened


def lose(store, fault):
    """What was written last goes, and the mirror has seen that."""

    def is_seen():
        with suppress(StoreError):
            return store.get("witness") is None and store.swap("working", None, b"", 60)

    store.swap("witness", None, b"", 60)
    fault()
    eventually(is_seen)


def publish(directory, version):
    return announce(directory, record("m", version), listing("trainer")).record


def tally(directory, of, **fields):
    return directory.tally(pb.TallyRequest(claim=pb.Claim(name=of.name, stamp=of.stamp), **fields))


@pytest.mark.parametrize("fault", ["flush", "restart"])
def test_a_trainer_does_not_go_on_without_workers_that_were_forgotten(valkey, store, fault):
    directory = Directory(store, 600)
    follow(directory, 1, held=[pb.Held(stamp=publish(directory, "1").stamp)])
    second = publish(directory, "2")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(tally, directory, second, wait_seconds=20)
        lose(store, getattr(valkey, fault))
        if isinstance(waiting.exception(), StoreError):
            waiting = pool.submit(tally, directory, second)
        assert not waiting.result().done
    assert "store was lost" in tally(directory, publish(directory, "3")).awaited[0]
    hasty = Directory(store, 0.3)
    eventually(lambda: tally(hasty, second, wait_seconds=20).done, 10)


def test_a_break_that_loses_nothing_delays_nobody(valkey, store):
    directory = Directory(store, 600)
    publish(directory, "1")
    assert valkey.cli("client", "kill", "type", "pubsub") == "1"
    assert tally(directory, publish(directory, "2")).done


@pytest.mark.parametrize("was_silent", [False, True])
def test_its_pulse_deleted_is_a_loss_unless_it_had_been_silent(store, was_silent):
    upkeep = store._upkeep
    with upkeep.presence._changed:  # Keeps the next pulse from renewing its trust.
        if was_silent:
            upkeep.presence.trusted_until = 0
        upkeep._hear(Change(upkeep.presence.name, upkeep.position, None))
    assert (store.lost_at > 0) != was_silent


def test_an_earlier_version_that_is_back_first_is_not_taken_for_a_later(valkey, store):
    directory = Directory(store, 600)
    records = [publish(directory, version) for version in "123"]
    lose(store, valkey.flush)
    for back, expected in zip(records, ["", "", "3"], strict=True):
        announce(directory, back, listing("trainer"))
        assert directory.next(pb.NextRequest(model="m", after="2")).record.name.version == expected


def test_a_pull_that_a_snapshot_lacks_is_counted_at_the_next_heartbeat(valkey, store):
    directory = Directory(store, 600)
    first, second = (publish(directory, version) for version in "12")
    follow(directory, 1, finished=[first.stamp])
    assert valkey.cli("save") == "OK"
    for _ in range(2):
        follow(directory, 2, finished=[first.stamp, second.stamp])
    lose(store, valkey.restart)
    assert not tally(directory, second, count=1).done
    follow(directory, 2, finished=[first.stamp, second.stamp])
    assert tally(directory, second, count=1).done
