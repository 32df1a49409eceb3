"""Stock versions in a store that changes one key at a time.

A version's shards and leases are in its own record, so every change is one compare-and-swap.

Making one takes two keys. The idempotency key is written first, with the whole proposed record.
Whoever finds it so, on any coordinator, tries to write that record. The uid's key then decides: the
proposal stands if the record there is that very one, and is void if it is another.
"""

import threading
import uuid
from collections.abc import Callable
from typing import TypeVar

from weightwire.coordinator.stores.base import ABSENT, Entry, Store
from weightwire.modelexpress.protocol.records_pb2 import Creation, VersionRecord
from weightwire.modelexpress.protocol.refit_pb2 import WEIGHT_VERSION_STATE_RELEASING as RELEASING
from weightwire.modelexpress.server.keeping import key, now_ms

_UNTIL_RELEASED = 100 * 365 * 86400.0  # Every key expires, and a base version may last for good.
_STRIPES = 64
_T = TypeVar("_T")


class Versions:
    def __init__(self, store: Store, forget_after: float) -> None:
        self._store, self._forget_after = store, forget_after
        # Only to save work: a thousand ranks that raced would each try a thousand times.
        self._turns = [threading.Lock() for _ in range(_STRIPES)]

    def get(self, uid: str) -> VersionRecord | None:
        return _record_in(self._store.get(key("versions", uid)))

    def all(self) -> list[VersionRecord]:
        records = filter(None, map(_record_in, self._store.list(key("versions"))))
        return sorted(records, key=lambda r: (r.version.model_name, r.version.created_at_unix_ms))

    def create(self, proposed: VersionRecord) -> VersionRecord | None:
        """What its idempotency key stands for, old or new. `None` if its uid is taken."""
        place, proposed.nonce = _creation_key(proposed), uuid.uuid4().hex
        while True:
            entry = self._store.get(place)
            if entry is not None and (record := self._settle(entry)) is not None:
                return record
            if (taken := self.get(proposed.version.uid)) is not None:
                if _creation_key(taken) == place and self._store.get(place) != entry:
                    continue  # A twin of this call has only just made it.
                return None
            intent = Creation(record=proposed).SerializeToString()
            self._store.swap(place, entry.revision if entry else ABSENT, intent, _UNTIL_RELEASED)

    def change(self, uid: str, edit: Callable[[VersionRecord | None], _T]) -> _T:
        """`edit` changes the record in place or raises. It may be called several times."""
        place = key("versions", uid)
        with self._turns[hash(uid) % _STRIPES]:
            while True:
                entry = self._store.get(place)
                result = edit(record := _record_in(entry))
                if entry is None or record is None:
                    return result
                if (value := record.SerializeToString()) == entry.value:
                    return result
                life = self._life_of(record)
                is_released = record.version.state == RELEASING
                if is_released and (creation := self._store.get(_creation_key(record))):
                    self._settle(creation)  # Or a proposal could outlast it, and be written again.
                if self._store.swap(place, entry.revision, value, life):
                    if is_released:
                        self._store.renew(_creation_key(record), life)
                    return result

    def _settle(self, entry: Entry) -> VersionRecord | None:
        """The record that an idempotency key stands for. One that is void is deleted."""
        creation = Creation.FromString(entry.value)
        proposed, uid = creation.record, creation.record.version.uid
        if not creation.done:
            value = proposed.SerializeToString()
            self._store.swap(key("versions", uid), ABSENT, value, _UNTIL_RELEASED)
        if (record := self.get(uid)) is None or record.nonce != proposed.nonce:
            self._store.swap(entry.key, entry.revision, None)
            return None
        if not creation.done:
            done = Creation(done=True)
            done.record.nonce, done.record.version.uid = record.nonce, uid
            life = self._life_of(record)
            self._store.swap(entry.key, entry.revision, done.SerializeToString(), life)
        return record

    def _life_of(self, record: VersionRecord) -> float:
        if record.version.state != RELEASING:
            return _UNTIL_RELEASED
        leased_until = max((lease.expires_at_unix_ms for lease in record.leases), default=0)
        return max(leased_until - now_ms(), 0) / 1000 + self._forget_after


def _record_in(entry: Entry | None) -> VersionRecord | None:
    if entry is None:
        return None
    record, now = VersionRecord.FromString(entry.value), now_ms()
    for place in reversed(range(len(record.leases))):
        if record.leases[place].expires_at_unix_ms <= now:
            del record.leases[place]
    return record


def _creation_key(record: VersionRecord) -> str:
    return key("creations", record.version.model_name, record.version.idempotency_key)
