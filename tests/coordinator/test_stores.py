"""The store contract. A new store joins the `store` fixture."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import ABSENT
from weightwire.errors import InvalidInput


@pytest.fixture(params=["memory", "file"])
def store(request, tmp_path):
    path = tmp_path / "a store.db" if request.param == "file" else ""
    with closing(open_store(f"sqlite://{path}")) as opened:
        yield opened


def test_a_swap_needs_the_current_revision(store):
    assert store.swap("k", ABSENT, b"1", 60)
    first = store.get("k")
    assert not store.swap("k", ABSENT, b"2", 60)
    assert store.swap("k", first.revision, b"2", 60)
    assert not store.swap("k", first.revision, None)
    assert store.get("k").value == b"2"
    assert store.swap("k", None, None)
    assert store.get("k") is None


def test_racing_swaps_lose_no_update(store):
    def increment(_):
        while not store.swap("n", (e := store.get("n")).revision, b"%d" % (int(e.value) + 1), 60):
            pass

    store.swap("n", ABSENT, b"0", 60)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment, range(200)))
    assert store.get("n").value == b"200"


def test_a_prefix_is_literal(store):
    for key in ("a/2", "a/1", "A/1", "a%/1", "ab/1"):
        store.swap(key, ABSENT, b"", 60)
    assert [entry.key for entry in store.list("a/")] == ["a/1", "a/2"]
    assert [entry.key for entry in store.list("a%")] == ["a%/1"]


def test_keys_expire_unless_renewed_and_a_watch_hears_it(store):
    store.swap("p/short", ABSENT, b"", 0.5)
    store.swap("p/renewed", ABSENT, b"", 0.5)
    assert store.renew("p/renewed", 60)
    with store.watch(["p/"]) as changed:
        while store.get("p/short"):
            assert changed.wait(10)
            changed.clear()
    assert [entry.key for entry in store.list("p/")] == ["p/renewed"]
    assert not store.renew("p/short", 60)
    assert store.swap("p/short", ABSENT, b"", 60)


def test_a_watch_hears_only_its_prefixes(store):
    time.sleep(0.4)  # A store may wake everybody once as it starts.
    with store.watch(["p/"]) as changed:
        store.swap("q/1", ABSENT, b"", 60)
        assert not changed.is_set()
        store.swap("p/1", ABSENT, b"", 60)
        assert changed.wait(10)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE theirs (x)", "another program"),
        ("PRAGMA application_id = 1465338194; PRAGMA user_version = 2", "later weightwire"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_left_alone(tmp_path, script, message):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript(script)
    before = (tmp_path / "db").read_bytes()
    with pytest.raises(InvalidInput, match=message):
        open_store(f"sqlite://{tmp_path}/db")
    assert (tmp_path / "db").read_bytes() == before


def test_an_unknown_store_is_refused_without_its_password():
    with pytest.raises(InvalidInput, match="'mysql://' is not supported") as caught:
        open_store("mysql://user:secret@host")
    assert "secret" not in str(caught.value)
