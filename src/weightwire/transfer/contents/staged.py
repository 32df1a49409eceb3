"""A staged pull: fetched into a buffer while the model keeps running, and applied in one copy."""

from weightwire.errors import InvalidInput, LayoutMismatch
from weightwire.memory.base import Memory
from weightwire.memory.window import digest_blocks
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.telemetry import Stopwatch
from weightwire.transfer.contents import claims
from weightwire.transfer.contents.aliasing import require_survival
from weightwire.transfer.contents.given import Given, inspect
from weightwire.transfer.node import Node
from weightwire.transfer.results import failing_loudly
from weightwire.transfer.serving.offer import Offer


class Staged:
    def __init__(self, node: Node, name: Name, into: object, given: Given, timeout: float) -> None:
        self._node, self._into, self._given, self._timeout = node, into, given, timeout
        self._loan = node.staging.borrow(name, "pull")
        slot = self._loan.slot
        self._had, slot.holds = slot.holds, None
        self.buffer = slot.mirror(given.rows, given.memory.manifest)

    def seed(self, last_content: str, *, may_read: bool) -> None:
        """For a delta, the buffer needs the base. It usually still has that from the last step."""
        if not may_read or self._had == (last_content, self.buffer.manifest):
            return
        try:  # It may have been offloaded while the pull waited.
            given = inspect(self._into, writable=True)
        except InvalidInput:
            return
        if given.memory.manifest == self._given.memory.manifest:
            self._loan.slot.copy_from(given.rows, given.memory, self.buffer)

    def note_full(self, content: str) -> None:
        self._loan.slot.holds = content, self.buffer.manifest

    def require_fit(self) -> None:
        """Once the buffer is full. It keeps apart what may overlap in the destination."""
        memory = self._given.memory
        if len(tangled := memory.placement.tangled_rows):
            require_survival(self._node, memory, self.buffer, tangled)

    def apply(self, offer: Offer | None, clock: Stopwatch) -> tuple[Given, Offer | None]:
        """Returns the destination as it is now, and the offer that takes over from `offer`."""
        before, given = self._given, inspect(self._into, writable=True)
        if given.memory.manifest != before.memory.manifest:
            raise LayoutMismatch(
                "The destination's names, shapes, dtypes or ties have changed since the pull: "
                "release this holding, and pull again"
            )
        if given.memory.placement.key != before.memory.placement.key:
            self._given = given
            self.require_fit()
        with claims.filling(given.memory):
            clock.switch("publication")
            claims.release_offers_over(given.memory, self._timeout)
            clock.switch("apply")
            with failing_loudly(lambda: True):
                self._loan.slot.copy_to(given.rows, given.memory, self.buffer)
            heir = self._serve(given.memory, offer, clock) if offer and offer.admitting else None
        if offer is None:
            self.discard()
        else:
            self._node.release_soon(offer, self.discard)
        return given, heir

    def discard(self) -> None:
        self._loan.give_back()

    def _serve(self, memory: Memory, offer: Offer, clock: Stopwatch) -> Offer:
        digests, kind = offer.digests, memory.placement.digest_kind
        if kind != self.buffer.placement.digest_kind:
            clock.switch("digests")
            digests = digest_blocks(memory, kind, self._node.pool)
        clock.switch("publication")
        heir = Offer(offer.record, offer.catalog, memory, digests, whole=offer.whole)
        heir.patches = offer.take_patches()
        self._node.list_pulled(heir, now=True)
        return heir
