"""What one client owns: its way to the coordinator, its transports and buffers, and its offers."""

import logging
import threading
import time
from collections.abc import Sequence

from cachetools import LRUCache

from weightwire.errors import InvalidInput
from weightwire.fabric.place import has_rdma, machine_id, network_id
from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory
from weightwire.memory.buffers import BufferPool
from weightwire.protocol.coordinator_pb2 import Holder, Record
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.settings import Settings
from weightwire.transfer import claims
from weightwire.transfer.holder import HolderServer
from weightwire.transfer.offer import Offer
from weightwire.transfer.presence import Presence
from weightwire.transfer.session import Shop
from weightwire.transport import make_transports
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

_BUFFER_WAIT_SECONDS = 0.1  # After this a reader hears "not yet", and so knows that we are alive.


class Node:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.transports = make_transports(loopback_only=not (settings.token or settings.insecure))
        if (chosen := self.transports.get(settings.transport)) and (why := chosen.why_unusable()):
            raise InvalidInput(f"The transport {chosen.name!r} cannot be used, because {why}")
        self.directory = DirectoryClient(settings)
        # Two halves, so that clients that read from each other cannot starve each other.
        self.pool = BufferPool(settings.buffer_bytes // 2, settings.timeout)
        self._serving_pool = BufferPool(settings.buffer_bytes // 2, _BUFFER_WAIT_SECONDS)
        self.closed = False
        self._lock = threading.Lock()
        self._offers: dict[str, Offer] = {}
        self._serving: tuple[HolderServer, Presence] | None = None
        self._manifests: LRUCache[bytes, Manifest] = LRUCache(16)
        self._stamps: LRUCache[tuple[str, str], int] = LRUCache(4096)

    def require_open(self) -> None:
        if self.closed:
            raise InvalidInput("This client is closed: make another with connect()")

    def listen(self) -> tuple[HolderServer, Presence]:
        """Start serving. A client that only reads never does."""
        with self._lock:
            self.require_open()
            if self._serving is None:
                shop = Shop(
                    self.settings, self._offers, self.transports, self._serving_pool, self._spoil
                )
                self._serving = HolderServer(shop), Presence(self.directory)
            return self._serving

    def admit_readers(self, offer: Offer) -> Holder:
        """Serve an offer, and return the entry that the coordinator should list for it."""
        server, _ = self.listen()
        offer.transports = self._transports_for(offer.memory)
        offer.memory.placement.warm()
        with self._lock:
            self.require_open()
            self._offers[offer.id] = offer
            claims.add(offer, self.release)
        return Holder(
            id=offer.id,
            name=self.settings.name,
            address=server.address,
            machine=machine_id(),
            network=network_id(),
            local_socket=server.local_socket,
            transports=offer.transports,
            nbytes=offer.memory.manifest.nbytes,
        )

    def release(self, offers: Sequence[Offer], timeout: float) -> None:
        offers = [offer for offer in offers if offer.id in self._offers]
        if not offers or (serving := self._serving) is None:
            return
        try:
            serving[1].withdraw(offers, timeout)
            deadline = time.monotonic() + timeout
            for offer in offers:
                offer.wait_for_pulls(deadline - time.monotonic())
        finally:
            for offer in offers:
                for name in offer.cut_off() & set(offer.transports):
                    self.transports[name].revoke()
                self._offers.pop(offer.id, None)
                claims.remove(offer)

    def stop_serving(self, timeout: float) -> None:
        try:
            self.release(list(self._offers.values()), timeout)
        finally:
            with self._lock:
                serving, self._serving = self._serving, None
            if serving is not None:
                serving[1].stop()
                serving[0].close()

    def close(self, timeout: float) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
        try:
            self.stop_serving(timeout)
        finally:
            self.directory.close()
            for transport in self.transports.values():
                transport.close()
            self.pool.clear()
            self._serving_pool.clear()

    def known_manifest(self, digest: bytes) -> Manifest | None:
        with self._lock:
            return self._manifests.get(digest)

    def remember_manifest(self, manifest: Manifest) -> None:
        with self._lock:
            self._manifests[manifest.digest] = manifest

    def known_stamp(self, model: str, version: str) -> int:
        """Where a version that this client has met stands in its model's order, or 0."""
        with self._lock:
            return self._stamps.get((model, version), 0)

    def remember_stamp(self, record: Record) -> None:
        if not record.name.variant:
            with self._lock:
                self._stamps[record.name.model, record.name.version] = record.stamp

    def _spoil(self, offer: Offer) -> None:
        if (serving := self._serving) is not None:
            serving[1].withdraw([offer], self.settings.stall_timeout)

    def _transports_for(self, memory: Memory) -> tuple[str, ...]:
        setting, offered = self.settings.transport, []
        for name, transport in self.transports.items():
            if (setting not in ("auto", name) and name != "tcp") or transport.why_unusable():
                continue
            # Where no reader would choose it by itself, the first that insists pays for it.
            if setting == name or has_rdma() or len(memory.placement.device_rows):
                try:
                    transport.prepare(memory)
                except LinkError as error:
                    log.warning("Not serving over %s: %s", name, error)
                    continue
            offered.append(name)
        return tuple(offered)
