"""Mirrors that lag, lose their server or outlive each other. Only the backend differs by store."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.relay import Relay
from tests.support.store_contract import CENTURY, LARGE, Opening, heard, values
from tests.support.waiting import eventually
from weightwire.coordinator.stores.base import ABSENT, StoreError
from weightwire.coordinator.stores.mirrored import upkeep
from weightwire.coordinator.stores.mirrored.formats import name_of
from weightwire.coordinator.stores.redis import RedisBackend
from weightwire.errors import InvalidInput, Unavailable

DAY = 86400.0


def answer(call, *arguments):
    """Once the store gives one."""

    def attempt():
        try:
            return [call(*arguments)]
        except StoreError:
            return None

    return eventually(attempt)[0]


class TestMirrors(Opening):
    @pytest.fixture
    def prefix(self):
        return uuid.uuid4().hex

    @pytest.fixture
    def url(self, valkey, prefix):
        return valkey.url_with(prefix=prefix)

    def test_one_that_is_cut_off_never_answers_from_the_past(self, valkey, url, opened):
        with Relay(valkey.port) as relay:
            near, far = opened(), opened(url.replace(f":{valkey.port}", f":{relay.port}"))
            near.swap("k", None, b"old", 60)
            relay.hold()
            assert near.swap("k", None, b"new", 60)
            with ThreadPoolExecutor() as pool:
                reading = pool.submit(answer, values, far)
                time.sleep(0.2)
                relay.mend()
                assert reading.result() == {"k": b"new"}

    def test_an_outage_is_an_error_and_expires_nothing(self, valkey, url, opened):
        with Relay(valkey.port) as relay:
            store = opened(url.replace(f":{valkey.port}", f":{relay.port}"))
            store.swap("k", None, b"", 3.5)
            with store.watch(["k"]) as changed:
                relay.cut()
                assert changed.wait(20)
            time.sleep(0.7)
            for part in (store, store.loose):
                with pytest.raises(StoreError, match="cannot be reached"):
                    part.list("")
            relay.mend()
            assert answer(store.renew, "k", 3.5)

    def test_a_loss_reaches_every_mirror_and_no_old_revision_matches(self, valkey, prefix, opened):
        one, other = opened(), opened()
        one.swap("k", None, b"1", 60)
        one.loose.swap("advice", None, b"", 60)
        before = one.get("k")
        with other.watch(["k"], by_key=True) as changed:
            valkey.cli("del", f"{prefix}:objects")
            assert not one.swap("k", before.revision, b"2", 60)
            heard(changed, "k")
        assert values(other) == {}
        assert other.swap("k", ABSENT, b"1", 60)
        assert not one.swap("k", before.revision, b"2", 60)
        assert values(one) == {"k": b"1"}
        eventually(lambda: other.loose.get("advice"))

    def test_nothing_is_left_behind(self, valkey, prefix, opened, monkeypatch):
        monkeypatch.setattr(upkeep, "ORPHAN_SECONDS", 0.5)
        store = opened()
        store.swap("kept", None, LARGE, 60)
        parts = set(store._backend.list_parts())
        store.swap("expiring", None, LARGE, 0.1)
        store._backend.write("part-of-a-writer-that-died", b"x", 0)
        eventually(lambda: set(store._backend.list_parts()) == parts)
        store.close()
        assert set(valkey.cli("hkeys", f"{prefix}:objects").split()) == {
            "position",
            name_of("kept"),
        }
        assert values(opened()) == {"kept": LARGE}

    def test_a_damaged_record_counts_as_absent(self, valkey, prefix, opened):
        store = opened()
        store.swap("small", None, b"1", 60)
        store.swap("large", None, LARGE, 60)
        store._backend.write(name_of("small"), b"rubbish", None)
        store._backend.write(store._backend.list_parts()[0], None, None)
        assert values(other := opened()) == {}
        for key in ("small", "large"):
            assert other.swap(key, ABSENT, b"2", 60)
        assert values(store) == {"small": b"2", "large": b"2"}

    def test_a_long_life_ends_although_coordinators_restart(self, opened, monkeypatch):
        days, now = 0, RedisBackend.now
        monkeypatch.setattr(RedisBackend, "now", lambda self: now(self) + days * DAY)
        first = opened()
        for key, ttl in (("day", DAY), ("renewed", DAY), ("century", CENTURY)):
            first.swap(key, None, b"", ttl)
        days = 0.9
        assert first.renew("renewed", DAY)
        first.close()
        days = 1.3
        later = opened()
        eventually(lambda: not later.get("day"))
        assert values(later).keys() == {"renewed", "century"}

    def test_a_fault_in_the_client_library_is_told_at_once(self, opened, monkeypatch, caplog):
        monkeypatch.setattr(RedisBackend, "follow", lambda self: self.missing)
        with pytest.raises(Unavailable, match="AttributeError"):
            opened()
        assert "no attribute 'missing'" in caplog.text

    def test_the_limits_are_named(self, opened, monkeypatch):
        monkeypatch.setattr(RedisBackend, "max_packed_bytes", 1 << 20)
        with pytest.raises(InvalidInput, match="store takes 1,048,576"):
            opened().swap("k", None, LARGE, 60)
        with pytest.raises(InvalidInput, match="limited to 262,144 bytes"):
            opened().swap("k" * 300_000, None, b"", 60)
