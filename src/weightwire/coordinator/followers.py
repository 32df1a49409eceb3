"""Which clients have read a version, and which have yet to.

What a client holds and wants lasts for a lease, so the dead are not waited for. What it has
finished outlasts it, for a reader that has exited still counts.
"""

from bisect import bisect_left
from collections.abc import Iterator

from weightwire.coordinator.keys import key_of
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.coordinator.watching import SharedLooks
from weightwire.errors import InvalidInput
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import check_text

_RECEIPT_SECONDS = 86400.0
_MAX_FOLLOWER_BYTES = 1 << 20


class Followers:
    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._lease = store, lease
        self._looks = SharedLooks()

    def note(self, follower: pb.Follower) -> None:
        who = check_text("model", follower.model), check_text("client's id", follower.client_id)
        if follower.ByteSize() > _MAX_FOLLOWER_BYTES:
            raise InvalidInput("The list of what a client holds and wants is too long")
        if follower.finished:
            receipt = pb.Follower(revision=follower.revision, finished=follower.finished)
            self._keep(key_of("receipts", *who), receipt, _RECEIPT_SECONDS)
        self._keep(key_of("followers", *who), follower, self._lease)

    def prefixes(self, model: str) -> tuple[str, ...]:
        return key_of("receipts", model), key_of("followers", model)

    def finished(self, model: str, stamp: int) -> int:
        def count() -> int:
            return sum(_has_finished(receipt, stamp) for receipt in self._all("receipts", model))

        return self._looks.ask(("finished", model, stamp), count)

    def awaited(self, name: pb.Name, stamp: int, asker: str) -> Iterator[str]:
        """The asker cannot start a pull while it waits, so it counts only if it is in one."""

        def due() -> list[pb.Follower]:
            return [f for f in self._all("followers", name.model) if _is_due(f, name, stamp)]

        followers = self._looks.ask(("due", name.model, stamp), due)
        return (
            f.name or f.client_id for f in followers if f.client_id != asker or name in f.wanted
        )

    def _all(self, kind: str, model: str) -> list[pb.Follower]:
        return [pb.Follower.FromString(e.value) for e in self._store.list(key_of(kind, model))]

    def _keep(self, key: str, follower: pb.Follower, seconds: float) -> None:
        while True:
            entry = self._store.get(key)
            if entry and pb.Follower.FromString(entry.value).revision >= follower.revision:
                if self._store.renew(key, seconds):
                    return
            elif self._store.swap(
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
