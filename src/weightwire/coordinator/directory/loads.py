"""Holders' loads. They move with every heartbeat, so they are kept apart from the listings."""

from collections.abc import Iterable

from weightwire.coordinator.directory.memo import Memo
from weightwire.coordinator.keys import below, key_of, load_key
from weightwire.coordinator.stores.base import Store
from weightwire.protocol import coordinator_pb2 as pb

_STEP = 0.02
_UNKNOWN = -1.0
_REWRITE_LEASES = 2  # Another coordinator may have written it, or the store have lost it.
_KEEP_LEASES = _REWRITE_LEASES + 1


class Loads:
    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._seconds = store.loose, _KEEP_LEASES * lease
        self._written: Memo[float | None] = Memo(_REWRITE_LEASES * lease)

    def note(self, name: pb.Name, holder_id: str, load: float | None) -> None:
        """Only a change that could matter is worth a write."""
        key, load = load_key(name, holder_id), _UNKNOWN if load is None else load
        load = load if 0 <= load <= 1 else _UNKNOWN
        if (written := self._written.get(key)) is None or abs(written - load) >= _STEP:
            self._store.swap(key, None, repr(load).encode(), self._seconds)
            self._written.put(key, load)

    def remove(self, name: pb.Name, holder_id: str) -> None:
        self._written.put(key := load_key(name, holder_id), None)
        if self._store.get(key) is not None:
            self._store.swap(key, None, None)

    def apply(self, versions: Iterable[pb.Version], *scope: str) -> None:
        loads = {entry.key: entry.value for entry in self._store.list(key_of("loads", *scope))}
        for version in versions:
            prefix = load_key(version.record.name)
            for holder in version.holders:
                if (value := loads.get(below(prefix, holder.id))) is not None:
                    apply_load(holder, value)


def apply_load(holder: pb.Holder, stored: bytes) -> None:
    if (load := float(stored)) == _UNKNOWN:
        holder.ClearField("load")
    else:
        holder.load = load
