"""Which clients have read a version, and which have yet to.

What a client holds and wants lasts for a lease, so the dead are not waited for. What it has
finished outlasts it, for a reader that has exited still counts. One that has yet to hold or finish
anything is a newcomer. Those come in bursts, and nobody can count on them yet, so they are loose.
"""

from bisect import bisect_left
from collections.abc import Iterator

from weightwire.coordinator.directory.memo import Memo
from weightwire.coordinator.directory.recovery import Recovery
from weightwire.coordinator.directory.watching import SharedLooks
from weightwire.coordinator.keys import key_of
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.protocol import coordinator_pb2 as pb

_RECEIPT_SECONDS = 86400.0
_RECHECK_LEASES = 5  # For a loss that the store did not notice, such as of one key.
_UNHEARD = "any that have yet to report since the coordinator's store was lost"


class Followers:
    def __init__(self, store: Store, lease: float, recovery: Recovery) -> None:
        self._store, self._lease, self._recovery = store, lease, recovery
        self._looks = SharedLooks()
        self._kept: Memo[tuple[int, float]] = Memo(_RECHECK_LEASES * lease)

    def note(self, follower: pb.Follower, at_least: float = 0) -> None:
        who, seconds = (follower.model, follower.client_id), max(self._lease, at_least)
        if not (follower.finished or follower.held):
            return _keep(self._store.loose, key_of("newcomers", *who), follower, seconds)
        key, receipt_key = key_of("followers", *who), key_of("receipts", *who)
        state = follower.revision, self._store.lost_at
        if self._kept.get(key) == state and self._store.renew(key, seconds):
            return
        if follower.finished:
            receipt = pb.Follower(revision=follower.revision, finished=follower.finished)
            _keep(self._store, receipt_key, receipt, _RECEIPT_SECONDS)
        _keep(self._store, key, follower, seconds)
        self._kept.put(key, state)

    def prefixes(self, model: str) -> tuple[str, ...]:
        return tuple(key_of(kind, model) for kind in ("receipts", "followers", "newcomers"))

    def finished(self, model: str, stamp: int) -> int:
        def count() -> int:
            receipts = _all(self._store, "receipts", model)
            return sum(_has_finished(receipt, stamp) for receipt in receipts)

        return self._looks.ask(("finished", model, stamp), count)

    def awaited(self, name: pb.Name, stamp: int, asker: str) -> Iterator[str]:
        """The asker cannot start a pull while it waits, so it counts only if it is in one."""

        def due() -> list[pb.Follower]:
            told = _all(self._store.loose, "newcomers", name.model)
            told += _all(self._store, "followers", name.model)
            latest = {f.client_id: f for f in sorted(told, key=lambda f: f.revision)}
            return [f for f in latest.values() if _is_due(f, name, stamp)]

        for follower in self._looks.ask(("due", name.model, stamp), due):
            if follower.client_id != asker or name in follower.wanted:
                yield follower.name or follower.client_id
        if self._recovery.seconds_left:
            yield _UNHEARD


def _all(store: Store, kind: str, model: str) -> list[pb.Follower]:
    return [pb.Follower.FromString(entry.value) for entry in store.list(key_of(kind, model))]


def _keep(store: Store, key: str, follower: pb.Follower, seconds: float) -> None:
    while True:
        entry = store.get(key)
        if entry and pb.Follower.FromString(entry.value).revision >= follower.revision:
            if store.renew(key, seconds):
                return
        elif store.swap(
            key, entry.revision if entry else ABSENT, follower.SerializeToString(), seconds
        ):
            return


def _has_finished(follower: pb.Follower, stamp: int) -> bool:
    at = bisect_left(follower.finished, stamp)
    return follower.finished[at : at + 1] == [stamp]


def _is_due(follower: pb.Follower, name: pb.Name, stamp: int) -> bool:
    if _has_finished(follower, stamp):
        return False
    if name in follower.wanted:
        return True
    if not name.variant and follower.HasField("waits_after"):
        return follower.waits_after < stamp
    held = [each.stamp for each in follower.held if each.variant == name.variant]
    return max(held, default=stamp) < stamp
