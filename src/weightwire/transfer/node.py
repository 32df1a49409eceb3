"""What one client owns: its way to the coordinator, its transports and buffers, and its offers."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from cachetools import LRUCache, TTLCache

from weightwire.errors import InvalidInput, Unauthorized, Unavailable, client_closed
from weightwire.fabric.load import LoadSampler
from weightwire.fabric.machine import machine_id, may_use_rdma, network_id
from weightwire.fabric.rdma.nics import ports_for
from weightwire.fabric.topology import find_place
from weightwire.layout.manifest import MAX_SHARDS, Manifest
from weightwire.memory.base import Memory
from weightwire.memory.buffers import BufferPool
from weightwire.memory.device_buffers import DevicePools
from weightwire.protocol import certificates
from weightwire.protocol.coordinator_pb2 import Holder, Name, Rank, Record
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.protocol.link import Link
from weightwire.protocol.names import show
from weightwire.protocol.routes import Service
from weightwire.settings import Settings
from weightwire.storage import Reach
from weightwire.storage.archive.versions import Archive
from weightwire.storage.fetching.cache import Cache
from weightwire.storage.reading.cells import Cells
from weightwire.transfer.contents import claims
from weightwire.transfer.contents.staging import Staging
from weightwire.transfer.deltas.history import History
from weightwire.transfer.discovery.following import Following
from weightwire.transfer.discovery.heartbeat import Heartbeat
from weightwire.transfer.discovery.peer_directory import PeerDirectory
from weightwire.transfer.origins.helper_service import HelperService
from weightwire.transfer.reading.connections import Connections
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.serving.relay import Relay
from weightwire.transfer.serving.server import HolderServer
from weightwire.transfer.serving.session import WAIT_SECONDS, HolderContext
from weightwire.transport import make_transports
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl import NixlTransport

log = logging.getLogger(__name__)

_MANIFEST_ROWS = 2 * MAX_SHARDS  # Counted in rows, as a reader of many ranks has one for each.
_LEAST_ROWS = 200
_REMINDER_SECONDS = 600


class Node:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        certificates.check(settings)
        self.archive = Archive(settings.archive) if settings.archive else None
        self.transports = make_transports(settings, ports_for)
        if (chosen := self.transports.get(settings.transport)) and (why := chosen.why_unusable()):
            raise InvalidInput(f"The transport {chosen.name!r} cannot be used, because {why}")
        self.nixl = cast(NixlTransport, self.transports["nixl"])
        self._offers: dict[str, Offer] = {}
        self.coordinator = None if settings.peers else DirectoryClient(settings)
        self.directory = self.coordinator or PeerDirectory(settings, self._offers)
        # Two halves, so that clients that read from each other cannot starve each other.
        self.pool = BufferPool(settings.buffer_bytes // 2, settings.timeout)
        self.serving_pool = BufferPool(settings.buffer_bytes // 2, WAIT_SECONDS)
        self._gpu_pools = DevicePools(settings.buffer_bytes // 2, WAIT_SECONDS)
        self.cells = Cells(self.serving_pool, settings.stall_timeout)
        self.helper_services: dict[str, HelperService] = {}
        self.connections = Connections()
        self.staging = Staging(settings.staging_device)
        self.history = History()
        self.following = Following(self.coordinator, settings.name)
        self.closed = False
        self._lock = threading.Lock()
        self._place = find_place(settings)
        self._links: dict[str, Link] = {}
        self._relays: dict[str, Relay] = {}
        self._serving: tuple[HolderServer, Heartbeat] | None = None
        self._manifests: LRUCache[bytes, Manifest] = LRUCache(
            _MANIFEST_ROWS, lambda manifest: max(len(manifest), _LEAST_ROWS)
        )
        self._stamps: LRUCache[tuple[str, str], int] = LRUCache(4096)
        self._attempts: LRUCache[object, tuple[str, int, int]] = LRUCache(4096)
        self._warnings: TTLCache[str, None] = TTLCache(256, _REMINDER_SECONDS)

    def require_open(self) -> None:
        if self.closed:
            raise client_closed()

    def reach(self, timeout: float) -> Reach:
        return Reach(
            timeout, self.settings.stall_timeout, self.coordinator, Cache(self.settings).root
        )

    def link_to(self, service: Service) -> Link:
        """For another service on the coordinator's port."""
        with self._lock:
            self.require_open()
            if service.path not in self._links:
                self._links[service.path] = Link(self.settings, service)
            return self._links[service.path]

    def listen(self) -> tuple[HolderServer, Heartbeat]:
        """Start serving. A client that only reads never does."""
        with self._lock:
            self.require_open()
            if self._serving is None:
                context = HolderContext(
                    self.settings,
                    self.directory.keyring,
                    self.directory.renew_grants,
                    self._offers,
                    self._relays,
                    self.helper_services,
                    self.transports,
                    self.serving_pool,
                    self._gpu_pools,
                    self._withdraw,
                    self.load,
                )
                server = HolderServer(context)
                ports = self.nixl.ports_in_use
                sampler = LoadSampler(server.ip, self.settings.load_metrics_url, ports=ports)
                self._serving = server, Heartbeat(self.directory, sampler, self.following)
            return self._serving

    def listing(self, holder_id: str) -> Holder:
        """Who and where we are, as the directory lists it."""
        return Holder(
            id=holder_id,
            name=self.settings.name,
            machine=machine_id(),
            network=network_id(),
            place=self._place,
        )

    def way_in(self, memory: Memory | None, *, to_relay: bool) -> Holder:
        """The rest of the listing of one that serves. Prepares the transports for this memory."""
        server, _ = self.listen()
        transports = self._transports_for(memory, to_relay)
        return Holder(
            address=server.address, local_socket=server.local_socket, transports=transports
        )

    @contextmanager
    def relaying(self, relay: Relay) -> Iterator[None]:
        """Around a pull that serves. If it fails, its readers are cut off before anyone writes."""
        self._relays[relay.id] = relay
        try:
            yield
        except BaseException:
            if (offer := self._offers.get(relay.id)) is not None:
                self._cut_off([offer])
            raise
        finally:
            del self._relays[relay.id]
            relay.settled.set()

    def admit_followers(self, offer: Offer) -> None:
        """Serve the verified part of an offer that is still being filled."""
        assert offer.relay is not None
        offer.memory.placement.warm()
        with self._lock:
            self.require_open()
            self._offers[offer.id] = offer
        if offer.relay.drained:
            offer.admitting = False
        offer.relay.settled.set()

    def admit_readers(self, offer: Offer) -> None:
        """Serve a complete offer. It is then ready to be announced."""
        listing, manifest = self.listing(offer.id), offer.memory.manifest
        listing.MergeFrom(self.way_in(offer.memory, to_relay=False))
        listing.nbytes, listing.manifest = manifest.nbytes, manifest.digest
        listing.whole, listing.has_delta = offer.whole, offer.patches is not None
        offer.memory.placement.warm()
        offer.transports, offer.listing = tuple(listing.transports), listing
        with self._lock:
            self.require_open()
            self._offers[offer.id] = offer
            claims.add(offer, self.release)

    def list_pulled(self, offer: Offer, *, now: bool) -> None:
        """For a complete copy, whose weights are right whatever the coordinator says."""
        self.admit_readers(offer)
        _, heartbeat = self.listen()
        heartbeat.keep_listed(offer)
        try:
            if now and offer.admitting:
                heartbeat.announce_or_give_up(offer)
        except (Unavailable, Unauthorized) as error:
            log.warning("%s. Announcing %s later.", error, show(offer.record.name))

    def release_soon(self, offer: Offer, then: Callable[[], None]) -> None:
        """For memory of our own, whose readers the caller need not wait for."""

        def release() -> None:
            self.release([offer], self.settings.timeout)
            then()

        offer.admitting = False
        if offer.pulls:
            threading.Thread(target=release, name="weightwire-release", daemon=True).start()
        else:
            release()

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
            self._cut_off(offers)

    def stop_serving(self, timeout: float) -> None:
        try:
            self.release(list(self._offers.values()), timeout)
        finally:
            with self._lock:
                serving, self._serving = self._serving, None
            if serving is not None:
                serving[1].stop()
                serving[0].close()
            self.following.stop()

    def close(self, timeout: float) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
        try:
            self.stop_serving(timeout)
        finally:
            for link in (self.directory, *self._links.values()):
                link.close()
            self.connections.close()
            if self.archive is not None:
                self.archive.vault.close()
            self.staging.close()
            for transport in self.transports.values():
                transport.close()
            self.pool.clear()
            self.serving_pool.clear()
            self._gpu_pools.clear()

    def let_go_of_memory(self) -> None:
        """Before weights that nobody reads any more are freed. A registration may pin them."""
        for transport in self.transports.values():
            for serving in (True, False):
                transport.start_afresh(serving=serving)
        self._gpu_pools.clear()

    def offers(self) -> list[Offer]:
        return list(self._offers.values())

    def load(self) -> float | None:
        return serving[1].load if (serving := self._serving) is not None else None

    def is_news(self, warning: str) -> bool:
        """Every pull's report says what slowed it, but the log need not say so at every step."""
        with self._lock:
            if is_news := warning not in self._warnings:
                self._warnings[warning] = None
            return is_news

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
            key = record.name.model, record.name.version
            with self._lock:  # The archive may have the same bytes under a later stamp.
                self._stamps[key] = max(record.stamp, self._stamps.get(key, 0))

    def count_attempt(self, name: Name, rank: Rank) -> tuple[int, int]:
        """Of the times that this rank has published the name: since which with these bytes, and
        which this is."""
        key = name.model, name.version, name.variant, rank.run, rank.number
        with self._lock:
            content, first, last = self._attempts.get(key, ("", 0, 0))
            span = first if content == rank.content else last + 1, last + 1
            self._attempts[key] = rank.content, *span
            return span

    def _cut_off(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            for name in offer.cut_off() & set(offer.transports):
                self.transports[name].revoke()
            self._offers.pop(offer.id, None)
            claims.remove(offer)
            if (patches := offer.take_patches()) is not None:
                patches.close()
            offer.on_release()
            self.following.drop(offer.record.name.model, offer.id)
        for transport in self.transports.values():
            transport.expect_frees()

    def _withdraw(self, offers: Sequence[Offer]) -> None:
        if (serving := self._serving) is not None:
            serving[1].withdraw(offers, self.settings.stall_timeout)

    def _transports_for(self, memory: Memory | None, to_relay: bool) -> tuple[str, ...]:
        setting, offered = self.settings.transport, []
        for name, transport in self.transports.items():
            if (setting not in ("auto", name) and name != "tcp") or transport.why_unusable():
                continue
            # Where no reader would choose it by itself, the first that insists pays for it.
            if setting == name or may_use_rdma(self.settings):
                try:
                    transport.prepare(memory, to_relay=to_relay)
                except LinkError as error:
                    log.warning("Not serving over %s: %s", name, error)
                    continue
            offered.append(name)
        return tuple(offered)
