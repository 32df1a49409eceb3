"""The holders and readers of the versions that are being asked about, ready to choose from.

A view of a few members is read afresh for every question. A larger one follows the store's watch,
so it has this coordinator's writes at once, and those of others soon after.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from weightwire.coordinator.directory.loads import apply_load
from weightwire.coordinator.directory.prefix_copy import LONG_AGO, PrefixCopy
from weightwire.coordinator.keys import holder_key, load_key, reader_key
from weightwire.coordinator.stores.base import Store, StoreError
from weightwire.fabric.swarm import Swarm
from weightwire.fabric.swarm_excerpts import FEW_MEMBERS
from weightwire.fabric.swarm_index import code_of
from weightwire.protocol import coordinator_pb2 as pb

_MAX_VIEWS = 256
_IDLE_SECONDS = 60.0
_ADVICE_SECONDS = 0.1  # A large view takes in loads and readers' own news only this often.


class View:
    """Of one content under one name. Whoever uses it, or its members, holds `lock`."""

    def __init__(self, store: Store, name: pb.Name, content: str) -> None:
        self.lock, self.used_at = threading.Lock(), 0.0
        self._content, self._life = content, ExitStack()
        self._of_holders = PrefixCopy(store, holder_key(name), self._life)
        self._of_readers = PrefixCopy(store.loose, reader_key(name), self._life)
        self._of_loads = PrefixCopy(store.loose, load_key(name), self._life)
        self._stamp = 0
        self.start_again()

    def start_again(self) -> None:
        self.swarm = Swarm(())
        self.holders: dict[str, pb.Holder] = {}
        self.readers: dict[str, pb.Holder] = {}
        self.tag = 0  # Of the holders' ids and addresses.
        self._loads: dict[str, bytes] = {}
        self._advised_at = LONG_AGO
        for mirror in (self._of_holders, self._of_readers, self._of_loads):
            mirror.start_again()

    def update(self, record: pb.Record | None, asked: float) -> None:
        stamp = record.stamp if record is not None and record.content == self._content else 0
        if stamp != self._stamp:
            self._stamp = stamp
            self.start_again()
        since = asked if len(self.swarm.members) <= FEW_MEMBERS else LONG_AGO
        # Readers first: one that finishes meanwhile is then seen twice, rather than not at all.
        if self._advised_at < max(since, asked - _ADVICE_SECONDS):
            began = time.monotonic()
            for reader_id, value in self._of_readers.changes(since).items():
                self._set_reader(reader_id, pb.Holder.FromString(value or b""))
            for holder_id, value in self._of_loads.changes().items():
                self._set_load(holder_id, value)
            self._advised_at = began
        for holder_id, value in self._of_holders.changes(since if self.holders else asked).items():
            holder = pb.Holder.FromString(value or b"")
            self._set_holder(holder_id, holder if holder.stamp == stamp != 0 else None)

    def note_written(self, reader: pb.Holder, value: bytes) -> None:
        """Its swarm has it already."""
        self.readers[reader.id] = reader
        self._of_readers.knows(reader.id, value)

    def close(self) -> None:
        self._life.close()

    def _set_reader(self, reader_id: str, reader: pb.Holder) -> None:
        if reader.reading.content == self._content:
            self.readers[reader_id] = reader
        else:
            self.readers.pop(reader_id, None)
        self._show(reader_id)

    def _set_holder(self, holder_id: str, holder: pb.Holder | None) -> None:
        for each in filter(None, (self.holders.pop(holder_id, None), holder)):
            self.tag ^= code_of(f"{each.id} {each.address}")
        if holder is not None:
            self.holders[holder_id] = holder
            if (load := self._loads.get(holder_id)) is not None:
                apply_load(holder, load)
        self._show(holder_id)

    def _set_load(self, holder_id: str, load: bytes | None) -> None:
        if load is None:
            self._loads.pop(holder_id, None)
            return
        self._loads[holder_id] = load
        if (holder := self.holders.get(holder_id)) is not None:
            apply_load(holder, load)
            self.swarm.note_load(holder)

    def _show(self, member_id: str) -> None:
        if (member := self.holders.get(member_id) or self.readers.get(member_id)) is None:
            self.swarm.remove(member_id)
        else:
            self.swarm.put(member)


class Views:
    def __init__(self, store: Store, record_named: Callable[[pb.Name], pb.Record | None]) -> None:
        self._store, self._record_named, self._lock = store, record_named, threading.Lock()
        self._views: OrderedDict[tuple[str, ...], View] = OrderedDict()

    @contextmanager
    def of(self, name: pb.Name, content: str, record: pb.Record | None = None) -> Iterator[View]:
        """`record` is the name's, from one who has just read it."""
        key, now = (name.model, name.version, name.variant, content), time.monotonic()
        record = record or self._record_named(name)
        with self._lock:
            if (view := self._views.get(key)) is None:
                view = self._views[key] = View(self._store, name, content)
            view.used_at = now
            self._views.move_to_end(key)
            while (
                len(self._views) > _MAX_VIEWS
                or next(iter(self._views.values())).used_at < now - _IDLE_SECONDS
            ):
                self._views.popitem(last=False)[1].close()
        with view.lock:
            view.update(record, now)
            try:
                yield view
            except StoreError:  # It may have a seat that the store has not.
                view.start_again()
                raise

    def count_readers(self, name: pb.Name, content: str) -> int:
        """As of the last question. It waits for none."""
        view = self._views.get((name.model, name.version, name.variant, content))
        return 0 if view is None else len(view.readers)
