"""Two coordinators on one store, clients that race, and a store that fails in mid-call."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.modelexpress.support import refitting as r
from tests.modelexpress.support.refitting import NOT_NOW, OK, READY, RELEASING, TAKEN
from tests.modelexpress.support.servers import Calls, Served, code_of, embedded
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.sqlite import SqliteStore

ROUNDS = range(25)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    flags = "--store", f"sqlite://{tmp_path_factory.mktemp('store')}/db"
    with (
        Served(*flags) as one,
        Served(*flags) as other,
        Calls(one.address) as first,
        Calls(other.address) as second,
    ):
        yield first, second


def race(*actions):
    barrier = threading.Barrier(len(actions))
    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(lambda action: (barrier.wait(), action())[1], actions))


def test_racing_for_the_last_slots_loses_no_shard(pair):
    workers = [f"t{number}" for number in range(6)]
    assert {r.register(pair[0], worker) for worker in workers} == {OK}
    for uid in (f"fill-{number}" for number in ROUNDS):
        assert r.create(pair[0], uid, expected_source_slots=["a", "b", "c"]) == OK
        fills = zip(pair * 3, "abcabc", workers, strict=True)
        assert set(race(*(partial(r.fill, *each, uid) for each in fills))) == {OK}
        for calls in pair:
            assert r.state_of(calls, uid) == READY
            assert len(calls.ListWeightVersionShards(version_id=uid).shards) == 6


def test_a_deleted_version_never_turns_ready(pair):
    assert r.register(pair[0], "t") == OK
    for uid in (f"late-{number}" for number in ROUNDS):
        assert r.create(pair[0], uid, expected_source_slots=["a"]) == OK
        filled, deleted = race(
            partial(r.fill, pair[0], "a", uid=uid), partial(r.delete, pair[1], uid)
        )
        assert deleted == OK and filled in (OK, NOT_NOW)
        for calls in pair:
            assert r.state_of(calls, uid) == RELEASING
            assert len(calls.ListWeightVersionShards(version_id=uid).shards) == (filled == OK)


def test_a_shard_never_goes_from_under_a_lease(pair):
    for uid in (f"lease-{number}" for number in ROUNDS):
        r.ready(pair[0], uid)

        def take_away(uid=uid):
            assert r.delete(pair[1], uid) == OK
            return r.vacate(pair[1], "a", uid=uid)

        outcome = race(partial(r.lease, pair[0], uid=uid), take_away)
        assert sorted(outcome) == [NOT_NOW, OK]


def test_racing_to_create(pair):
    def uid_from(calls, key):
        return calls.CreateWeightVersion(**r.creation(None, idempotency_key=key)).version.uid

    for name in (f"create-{number}" for number in ROUNDS):
        assert len(set(race(*(partial(uid_from, calls, name) for calls in pair * 2)))) == 1
        assert set(race(*(partial(r.create, calls, f"{name}-same") for calls in pair * 2))) == {OK}

        keys = [f"{name}-key-{number}" for number in range(4)]
        rivals = zip(pair * 2, keys, strict=True)
        codes = race(
            *(partial(r.create, calls, name, idempotency_key=key) for calls, key in rivals)
        )
        assert sorted(codes) == [TAKEN, TAKEN, TAKEN, OK]
        assert pair[1].GetWeightVersion(uid=name).version.idempotency_key == keys[codes.index(OK)]
        # A key that lost stands for nothing.
        assert r.create(pair[0], f"{name}-next", idempotency_key=keys[codes.index(TAKEN)]) == OK


def meddling(monkeypatch, at, action):
    """Runs `action` just before the store's write of this number. The list says whether it has."""
    real, count, ran = SqliteStore.swap, itertools.count(), []

    def swap(*arguments):
        if next(count) == at:
            ran.append(None)
            ran[0] = action()
        return real(*arguments)

    monkeypatch.setattr(SqliteStore, "swap", swap)
    return ran


@pytest.mark.parametrize("rival", [{}, {"idempotency_key": "other"}, {"uid": "other"}])
@pytest.mark.parametrize("at", range(3))
def test_a_rival_between_any_two_writes_of_a_creation(tmp_path, monkeypatch, at, rival):
    store = f"sqlite://{tmp_path}/db"
    with embedded(store=store) as one, embedded(store=store) as other:
        request = r.creation() | rival
        theirs = meddling(monkeypatch, at, lambda: code_of(other.CreateWeightVersion, **request))
        assert sorted([r.create(one), *theirs]) == ([TAKEN, OK] if rival else [OK, OK])
        assert len(one.Survey().versions) == 1


@pytest.mark.parametrize("at", range(3))
def test_a_creation_that_the_store_cut_short_is_made_once(calls, monkeypatch, at):
    def fail():
        raise StoreError("it has gone")

    meddling(monkeypatch, at, fail)
    assert r.create(calls, None) == "UNAVAILABLE"
    made = calls.CreateWeightVersion(**r.creation(None)).version
    assert [record.version for record in calls.Survey().versions] == [made]


def test_a_lease_between_the_check_and_the_write_of_a_deletion(tmp_path, monkeypatch):
    store = f"sqlite://{tmp_path}/db"
    with embedded(store=store) as one, embedded(store=store) as other:
        r.ready(one)
        leased = meddling(monkeypatch, 0, lambda: r.lease(other))
        assert r.delete(one) == OK and leased == [OK]
        assert r.vacate(one, "a") == NOT_NOW
