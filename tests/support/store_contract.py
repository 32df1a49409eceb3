"""What every store must do. A subclass gives `url`, the fixture that names a fresh one."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.support.waiting import eventually
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import ABSENT, StoreError

CENTURY = 100 * 365 * 86400.0
LARGE = random.Random(7).randbytes(1_200_000)  # Too large for one object, even compressed.
ODD_KEYS = ["", " ", "A", "a", "a\n'\"\\", "a%", "a*", "a.b", "a/../b", "a_", "x" * 9000, "é/模🦙"]


def values(store, prefix=""):
    return {entry.key: entry.value for entry in store.list(prefix)}


def increment(store, key):
    while True:
        entry = store.get(key)
        count = int(entry.value if entry else 0) + 1
        if store.swap(key, entry.revision if entry else ABSENT, b"%d" % count, 60):
            return count


def heard(watch, *keys):
    """Waits until a `by_key` watch has named these, or has said that any may have changed."""
    missing = set(keys)
    while missing:
        assert watch.wait(20)
        named = watch.take()
        missing = set() if named is None else missing - named


class Opening:
    @pytest.fixture
    def opened(self, url):
        with ExitStack() as stack:
            yield lambda url=url: stack.enter_context(closing(open_store(url)))


class OneHandle(Opening):
    @pytest.fixture(params=["strict", "loose"])
    def store(self, request, opened):
        return opened().loose if request.param == "loose" else opened()

    def test_a_swap_needs_the_current_revision(self, store):
        assert not store.swap("k", 7, b"0", 60)
        assert store.swap("k", ABSENT, b"1", 60)
        first = store.get("k")
        assert not store.swap("k", ABSENT, b"1", 60)
        assert store.swap("k", first.revision, b"2", 60)
        assert not store.swap("k", first.revision, b"2", 60)
        assert not store.swap("k", first.revision, None)
        assert store.get("k").value == b"2"
        assert store.swap("k", None, None)
        assert store.get("k") is None
        assert store.swap("k", None, None)
        assert store.swap("k", ABSENT, b"1", CENTURY)
        assert not store.swap("k", first.revision, b"1", 60)

    @pytest.mark.parametrize("same", [b"same", LARGE], ids=["small", "large"])
    def test_writing_the_same_value_defeats_a_rival(self, store, same):
        store.swap("k", ABSENT, same, 60)
        first = store.get("k")
        assert store.swap("k", first.revision, same, 60)
        assert store.get("k").revision != first.revision
        assert not store.swap("k", first.revision, b"rival", 60)
        assert not store.swap("k", first.revision, None)
        assert store.get("k").value == same

    def test_racing_swaps_lose_no_update(self, store):
        with ThreadPoolExecutor(8) as pool:
            counts = pool.map(increment, [store] * 40, ["n"] * 40)
        assert sorted(counts) == list(range(1, 41))

    def test_keys_are_any_text_and_a_prefix_is_literal(self, store):
        for key in reversed(ODD_KEYS):
            assert store.swap(key, ABSENT, key.encode(), 60)
        assert [entry.key for entry in store.list("")] == ODD_KEYS
        for key in ODD_KEYS:
            assert store.get(key).value == key.encode()
            assert list(values(store, key)) == [k for k in ODD_KEYS if k.startswith(key)]

    def test_values_may_be_empty_or_large(self, store):
        noise = random.Random(0).randbytes
        for value in (b"", bytes(range(256)), noise(40_000), bytes(20 << 20), noise(6 << 20), b"1"):
            assert store.swap("k", None, value, 60)
            assert store.get("k").value == value
            assert values(store) == {"k": value}

    def test_keys_expire_unless_renewed_and_a_watch_hears_it(self, store):
        store.swap("p/renewed", ABSENT, b"", 1)
        before = store.get("p/renewed")
        assert store.renew("p/renewed", 60)
        store.swap("p/shortened", ABSENT, b"", CENTURY)
        store.swap("p/short", ABSENT, b"", 1)
        with store.watch(["p/"], by_key=True) as changed:
            assert store.renew("p/shortened", 0.1)
            heard(changed, "p/short", "p/shortened")
        eventually(lambda: store.list("p/") == [before])
        assert not store.renew("p/short", 60)
        assert store.swap("p/short", ABSENT, b"", 60)

    def test_a_watch_hears_only_writes_under_its_prefixes(self, store):
        store.swap("p/0", ABSENT, b"", 60)
        with store.watch(["p/", "r/"], by_key=True) as changed:
            store.swap("q/1", ABSENT, b"", 60)
            store.renew("p/0", 60)
            store.renew("p/0", 90)
            assert not changed.is_set()
            store.swap("p/1", ABSENT, b"", 60)
            store.swap("r/1", ABSENT, b"", 60)
            assert changed.take() == {"p/1", "r/1"}
            store.swap("p/0", None, None)
            assert changed.take() == {"p/0"}

    def test_closing_wakes_watches_and_ends_answers(self, opened):
        store = opened()
        with store.watch(["p/"]) as changed, store.loose.watch(["q/"]) as loosely:
            store.close()
            assert changed.is_set()
            assert loosely.is_set()
        for part in (store, store.loose):
            with pytest.raises(StoreError):
                part.list("")


class TwoHandles(Opening):
    @pytest.fixture
    def pair(self, opened):
        return opened(), opened()

    def test_a_read_sees_every_write_that_has_returned(self, pair):
        for step in range(20):
            writer, reader = pair[step % 2], pair[1 - step % 2]
            assert writer.swap("k", None, b"%d" % step, 60)
            assert reader.get("k").value == b"%d" % step
            if step % 3 == 0:
                assert writer.swap("k", reader.get("k").revision, None)
                assert not reader.list("")

    def test_swaps_racing_through_both_lose_no_update(self, pair):
        with ThreadPoolExecutor(8) as pool:
            counts = pool.map(increment, pair * 20, ["n"] * 40)
        assert sorted(counts) == list(range(1, 41))

    def test_a_large_value_reaches_the_other_and_a_newcomer(self, pair, opened):
        for seed in range(2):
            value = random.Random(seed).randbytes(2 << 20)
            assert pair[seed].swap("k", None, value, CENTURY)
            assert pair[1 - seed].get("k").value == value
        assert values(opened()) == {"k": value}

    def test_a_key_lives_while_another_renews_it(self, pair):
        with pair[1].watch(["k"], by_key=True) as changed:
            pair[0].swap("k", ABSENT, b"", 1.5)
            heard(changed, "k")
        written = pair[0].get("k")
        for _ in range(15):
            time.sleep(0.2)
            assert pair[1].renew("k", 1.5)
            assert pair[0].get("k") == pair[1].get("k") == written
        eventually(lambda: not pair[0].get("k") and not pair[1].get("k"))

    def test_loose_keys_reach_the_others_and_a_race_has_one_winner(self, pair, opened):
        first, second = (store.loose for store in pair)
        first.swap("gone", ABSENT, b"", 60)
        eventually(lambda: second.get("gone"))
        with second.watch(["new"], by_key=True) as changed:
            first.swap("new", ABSENT, b"1", 60)
            first.swap("raced", None, b"first", 60)
            second.swap("raced", None, b"second", 60)
            second.swap("gone", None, None)
            heard(changed, "new")
        third = opened().loose
        ends = [[{"new": b"1", "raced": winner}] * 3 for winner in (b"first", b"second")]
        eventually(lambda: list(map(values, (first, second, third))) in ends)

    def test_loose_keys_outlive_their_writer(self, pair, opened):
        pair[0].loose.swap("k", ABSENT, b"1", 60)
        pair[0].close()
        newcomer = opened().loose
        eventually(lambda: values(newcomer) == {"k": b"1"})
