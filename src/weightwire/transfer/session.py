"""The holder's side of one connection: admit the reader, then answer until it hangs up.

This runs beside a trainer or an engine that keeps the GIL busy, where each release of the GIL costs
5 ms. So answering for whole blocks of plain tensors only slices tables that already exist.
"""

import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.plan import Selection, Slices
from weightwire.memory.buffers import BufferPool, NoFreeBuffer
from weightwire.memory.digests import SUM64, Digests
from weightwire.memory.window import Window, digest_blocks, open_window
from weightwire.protocol import auth, greeting, selections
from weightwire.protocol.names import show
from weightwire.protocol.peer_pb2 import Data, Open, Opened, Refusal, Reply, Request
from weightwire.settings import Settings
from weightwire.transfer.offer import Offer
from weightwire.transport.base import Transport
from weightwire.transport.channel import Channel, LinkError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shop:
    """What all the sessions of one holder share."""

    settings: Settings
    offers: Mapping[str, Offer]
    transports: Mapping[str, Transport]
    pool: BufferPool
    withdraw: Callable[[Offer], None]


class _Refuse(Exception):
    def __init__(self, reason: Refusal.Reason, detail: str) -> None:
        self.refusal = Refusal(reason=reason, detail=detail)


def serve_channel(channel: Channel, shop: Shop) -> None:
    try:
        try:
            _admit_and_answer(channel, shop)
        except _Refuse as refuse:
            channel.send(Reply(refusal=refuse.refusal))
    except LinkError as error:
        log.debug("A reader left: %s", error)  # Also how every finished pull ends.


def _admit_and_answer(channel: Channel, shop: Shop) -> None:
    nonce = secrets.token_bytes(greeting.NONCE_BYTES)
    channel.send_bytes(greeting.GREETING.pack(greeting.MAGIC, greeting.PROTOCOL_VERSION, nonce))
    request: Open = channel.receive(Request, greeting.MAX_OPEN_BYTES).open
    token = shop.settings.token
    if not auth.matches(request.proof, auth.reader_proof(token, nonce, request.nonce)):
        raise _Refuse(Refusal.UNAUTHORIZED, "it has another token")
    offer = shop.offers.get(request.holder_id)
    if not (offer and offer.record.content == request.content and offer.admit(channel, request)):
        if offer and offer.spoiled:
            raise _Refuse(Refusal.CHANGED, offer.spoiled)
        raise _Refuse(Refusal.NOT_HELD, "it no longer holds the version, or is another process now")
    try:
        if request.transport not in offer.transports:
            raise _Refuse(Refusal.UNSUPPORTED, "it does not serve over this transport")
        opened = Opened(
            proof=auth.holder_proof(token, nonce, request.nonce),
            manifest_digest=offer.memory.manifest.digest,
            catalog_digest=offer.catalog.digest,
            digest_kind=offer.memory.placement.digest_kind,
            max_piece_bytes=shop.pool.slot_bytes,
        )
        channel.send(Reply(opened=opened))
        session = _Session(channel, shop, offer, shop.transports[request.transport])
        while True:
            session.answer(
                channel.receive(Request, greeting.MAX_REQUEST_BYTES, shop.settings.timeout)
            )
    finally:
        offer.leave(channel)


@dataclass
class _Session:
    channel: Channel
    shop: Shop
    offer: Offer
    transport: Transport

    def answer(self, request: Request) -> None:
        kind = request.WhichOneof("kind")
        try:
            if kind == "manifest":
                self._send_manifest(request.manifest)
            elif kind in ("read", "digest", "verify"):
                selection = selections.decode(getattr(request, kind), self.offer.memory.manifest)
                getattr(self, f"_{kind}")(selection)
            else:
                raise ValueError("it is of a kind that this holder does not know")
        except NoFreeBuffer:
            self.channel.send(Reply(not_yet=True))
        except ValueError as error:
            raise _Refuse(
                Refusal.UNSUPPORTED, f"it cannot answer the request, as {error}"
            ) from None

    def _send_manifest(self, digest: bytes) -> None:
        for manifest in (self.offer.memory.manifest, self.offer.catalog):
            if manifest.digest == digest:
                return self.channel.send(Reply(manifest=manifest.encoded))
        raise ValueError("it names an unknown manifest")

    def _read(self, selection: Selection) -> None:
        memory = self.offer.memory
        reach = self.transport.reaches_devices and memory.placement.digest_kind == SUM64
        if isinstance(selection, Slices) or not memory.placement.regions.plain:
            self._require_allocated(selection)
        with open_window(memory, selection, self.shop.pool, reach_devices=reach) as window:
            window.gather()
            lent = self.transport.one_sided and window.buffer is not None
            data = Data(digests=self._digests(selection, window).tobytes(), lent=lent)
            try:
                self.transport.send(self.channel, data, window)
            except LinkError as error:
                if error.lasting:
                    raise _Refuse(Refusal.UNSUPPORTED, f"on its side {error}") from None
                self._require_allocated(selection)  # The kernel refuses to send freed memory.
                raise
            if lent:
                self.channel.receive(Request, greeting.MAX_OPEN_BYTES)

    def _digest(self, selection: Selection) -> None:
        if isinstance(selection, Slices):
            self._require_allocated(selection)
            with open_window(self.offer.memory, selection, self.shop.pool) as window:
                window.gather()
                digests = self._digests(selection, window)
        else:
            digests = self.offer.digests[selection]
        self.channel.send(Reply(data=Data(digests=digests.tobytes())))

    def _verify(self, selection: Selection) -> None:
        self._require_allocated(selection)
        self._require_unchanged(selection)
        self.channel.send(Reply(intact=True))

    def _digests(self, selection: Selection, window: Window) -> Digests:
        if not isinstance(selection, Slices):
            return self.offer.digests[selection]
        # In this order, a change at any moment fails either this check or the reader's.
        digests = window.digests(self.offer.memory.placement.digest_kind)
        self._require_unchanged(selection)
        return digests

    def _require_allocated(self, selection: Selection) -> None:
        """Touching freed memory from here would kill the whole process."""
        memory = self.offer.memory
        if not memory.still_allocated(memory.placement.extents(selection).shard):
            raise self._withdraw("a tensor's storage was freed")

    def _require_unchanged(self, selection: Selection) -> None:
        memory, manifest = self.offer.memory, self.offer.memory.manifest
        if isinstance(selection, Slices):
            blocks = selection.blocks_cut_from(manifest)
        else:
            blocks = np.r_[selection]
        # A buffer of its own, because the caller may be holding the pool's last.
        scratch = BufferPool(BLOCK_BYTES, patience=0)
        now = digest_blocks(memory, memory.placement.digest_kind, scratch, blocks)
        if len(changed := blocks[now != self.offer.digests[blocks]]):
            raise self._withdraw(f"{manifest.names[manifest.blocks.row[changed[0]]]!r} was changed")

    def _withdraw(self, what: str) -> _Refuse:
        self.offer.spoiled = f"{what} while it was held"
        if self.offer.admitting:
            log.error(
                "Withdrawing %s: %s while it was held. Call release() before changing tensors.",
                show(self.offer.record.name),
                what,
            )
            self.shop.withdraw(self.offer)
        return _Refuse(Refusal.CHANGED, self.offer.spoiled)
