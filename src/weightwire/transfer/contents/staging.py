"""A client's slots: the idle ones, and each model's last snapshot, from which a delta starts."""

import threading
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from cachetools import LRUCache

from weightwire.memory.base import Memory
from weightwire.memory.digests import Digests
from weightwire.protocol.coordinator_pb2 import Name

if TYPE_CHECKING:
    from weightwire.memory.slots import Slot

_MAX_IDLE = 4
_Key = tuple[str, str, str]


class Snapshot(NamedTuple):
    version: str
    memory: Memory
    digests: Digests


class Staging:
    """Keeps one for each model, variant and verb, which is enough for two versions to alternate."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._idle: LRUCache[_Key, Slot] | None = LRUCache(_MAX_IDLE)
        self._loans: WeakKeyDictionary[Slot, int] = WeakKeyDictionary()
        self._given_away: WeakSet[Slot] = WeakSet()
        self._latest: WeakValueDictionary[_Key, Slot] = WeakValueDictionary()
        self._snapshots: WeakKeyDictionary[Slot, Snapshot] = WeakKeyDictionary()
        self._bases: dict[_Key, Loan] = {}

    def borrow(self, name: Name, verb: str) -> "Loan":
        """To write to."""
        from weightwire.memory.slots import Slot

        with self._lock:
            key = name.model, name.variant, verb
            slot = None if self._idle is None else self._idle.pop(key, None)
            if slot is not None:
                self._snapshots.pop(slot, None)
            return self._lend(key, slot or Slot(self._device))

    def borrow_latest(self, name: Name) -> "tuple[Snapshot, Loan] | None":
        """The model's last snapshot, to read, unless its slot has been reused or freed."""
        with self._lock:
            slot = self._latest.get(key := (name.model, name.variant, "publish"))
            if slot is None or slot not in self._snapshots:
                return None
            if self._idle is not None and self._idle.get(key) is slot:
                del self._idle[key]
            return self._snapshots[slot], self._lend(key, slot)

    def note_latest(self, loan: "Loan", snapshot: Snapshot, *, as_base: bool) -> None:
        """One that is noted `as_base` is kept until the next, even after its release."""
        with self._lock:
            self._latest[loan.key], self._snapshots[loan.slot] = loan.slot, snapshot
            if (former := self._bases.pop(loan.key, None)) is not None:
                former.give_back()
            if as_base and self._idle is not None:
                self._bases[loan.key] = self._lend(loan.key, loan.slot)

    def take_back(self, key: _Key, slot: "Slot", *, for_good: bool) -> None:
        with self._lock:
            if for_good:
                self._given_away.add(slot)
            self._loans[slot] -= 1
            if not self._loans[slot]:
                del self._loans[slot]
                if self._idle is not None and slot not in self._given_away:
                    self._idle[key] = slot

    def close(self) -> None:
        with self._lock:
            self._idle = None
            while self._bases:
                self._bases.popitem()[1].give_back()

    def _lend(self, key: _Key, slot: "Slot") -> "Loan":
        self._loans[slot] = self._loans.get(slot, 0) + 1
        return Loan(self, key, slot)


class Loan:
    """A slot is reused once all its loans are given back."""

    def __init__(self, staging: Staging, key: _Key, slot: "Slot") -> None:
        self._staging, self.key, self._slot = staging, key, [slot]

    @property
    def slot(self) -> "Slot":
        return self._slot[0]

    def give_back(self) -> None:
        """Once nobody is served from it. Safe to repeat."""
        self._end(for_good=False)

    def keep(self) -> "Slot | None":
        """Take the slot for good, unless it has been given back."""
        return self._end(for_good=True)

    def _end(self, *, for_good: bool) -> "Slot | None":
        try:
            slot = self._slot.pop()
        except IndexError:
            return None
        self._staging.take_back(self.key, slot, for_good=for_good)
        return slot
