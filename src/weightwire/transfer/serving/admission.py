"""The start of a connection, on the holder's side: who is asking, and for what."""

import logging
import secrets
import socket

from weightwire.addresses import Address
from weightwire.protocol import auth, greeting
from weightwire.protocol.coordinator_pb2 import Name, Version
from weightwire.protocol.peer_pb2 import Draining, Inventory, Open, Opened, Refusal, Reply, Request
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.serving.session import WAIT_SECONDS, HolderContext, Refuse, Session
from weightwire.transport.channel import Channel, LinkError

log = logging.getLogger(__name__)


def serve_channel(channel: Channel, context: HolderContext) -> None:
    try:
        try:
            _answer(channel, context)
        except Refuse as refuse:
            channel.send(Reply(refusal=refuse.refusal))
    except LinkError as error:
        log.debug("A reader left: %s", error)


def _answer(channel: Channel, context: HolderContext) -> None:
    nonce = secrets.token_bytes(greeting.NONCE_BYTES)
    channel.send_bytes(greeting.GREETING.pack(greeting.MAGIC, greeting.PROTOCOL_VERSION, nonce))
    while _answer_one_pull(channel, context, nonce) and context.idle_places.acquire(blocking=False):
        try:
            if not channel.has_news(greeting.IDLE_SECONDS):
                return
        finally:
            context.idle_places.release()


def _answer_one_pull(channel: Channel, context: HolderContext, nonce: bytes) -> bool:
    """Returns whether the reader may come back for another."""
    while True:
        if not (asked := channel.receive(Request, greeting.MAX_OPEN_BYTES)).ByteSize():  # A knock.
            asked = channel.receive(Request, greeting.MAX_OPEN_BYTES)
        request: Open = asked.open
        key = _shared_key(request, context, nonce)
        channel.mark_known()
        relay = context.relays.get(request.holder_id)
        if relay is None or relay.model != request.model or relay.settled.wait(WAIT_SECONDS):
            break
        channel.send(Reply(not_yet=relay.progress()))

    proof = auth.holder_proof(key, nonce, request.nonce)
    if request.HasField("inquiry"):
        versions = _holdings_named(request.inquiry, context, address := _own_address(channel))
        channel.send(Reply(inventory=Inventory(proof=proof, versions=versions, address=address)))
    elif request.drain:
        channel.send(Reply(draining=Draining(proof=proof, readers=_drain(context))))
    elif not request.holder_id:
        raise Refuse(Refusal.UNSUPPORTED, "it does not know this errand: upgrade weightwire there")
    elif (helper_service := context.helper_services.get(request.holder_id)) is not None:
        helper_service.serve(channel, request, context, proof)
        return True
    else:
        offer = _admit(channel, request, context)
        try:
            _serve(channel, request, context, offer, proof)
        finally:
            offer.leave(channel)
        return True
    return False


def _shared_key(request: Open, context: HolderContext, nonce: bytes) -> str:
    """A reader's grants may be newer than those of our last heartbeat, or come before our first."""
    keyring = context.keyring
    model = request.inquiry.model if request.HasField("inquiry") else request.model
    for is_again in (False, True):
        if is_again and _has(context, model):
            context.renew_grants(model)
        for key in keyring.to_drain() if request.drain else keyring.to_read(model):
            expected = auth.reader_proof(key, nonce, request.nonce)
            if any(auth.matches(proof, expected) for proof in request.proofs):
                return key
    if request.drain:
        raise Refuse(Refusal.UNAUTHORIZED, "it has another token", keyring.owner)
    why = "it has another token" + ", and shares no grant for the model" * keyring.is_granted
    raise Refuse(Refusal.UNAUTHORIZED, why)


def _has(context: HolderContext, model: str) -> bool:
    held = (offer.record.name.model for offer in list(context.offers.values()))
    return model in held or any(relay.model == model for relay in list(context.relays.values()))


def _admit(channel: Channel, request: Open, context: HolderContext) -> Offer:
    offer = context.offers.get(request.holder_id)
    if offer and offer.record.name.model != request.model:
        offer = None
    if offer and offer.relay is not None and not offer.relay.may_feed(request.key):
        raise Refuse(Refusal.NOT_HELD, "it is still reading, and comes after this reader")
    if offer and offer.content == request.content and offer.admit(channel, request):
        return offer
    if offer and offer.spoiled:
        raise Refuse(Refusal.CHANGED, offer.spoiled)
    raise Refuse(Refusal.NOT_HELD, "it no longer holds the version, or is another process now")


def _serve(
    channel: Channel, request: Open, context: HolderContext, offer: Offer, proof: bytes
) -> None:
    if request.transport not in offer.transports:
        raise Refuse(Refusal.UNSUPPORTED, "it does not serve over this transport")
    session = Session(channel, context, offer, context.transports[request.transport])
    opened = Opened(
        proof=proof,
        manifest_digest=offer.memory.manifest.digest,
        catalog_digest=b"" if offer.catalog is None else offer.catalog.digest,
        digest_kind=offer.memory.placement.digest_kind,
        max_piece_bytes=context.pool.slot_bytes,
        takes_long_pieces=session.takes_long_pieces,
        max_gpu_piece_bytes=session.max_gpu_piece_bytes,
        has_patches=offer.patches is not None,
        upload_rate=context.settings.max_upload_rate,
        accepted=offer.relay is None or offer.relay.accepted.is_set(),
        progress=offer.progress(),
    )
    channel.send(Reply(opened=opened))
    limit, patience = greeting.MAX_REQUEST_BYTES, context.settings.timeout
    while not (asked := channel.receive(Request, limit, patience)).leave:
        session.answer(asked)


def _own_address(channel: Channel) -> str:
    if channel.socket.family == socket.AF_UNIX:
        return ""
    ip, port = channel.socket.getsockname()[:2]
    return str(Address(ip.removeprefix("::ffff:") if "." in ip else ip, port))


def _holdings_named(name: Name, context: HolderContext, address: str) -> list[Version]:
    versions = []
    for offer in list(context.offers.values()):
        if offer.listing is not None and offer.admitting and offer.record.name == name:
            holder = offer.listed_with(context.load())
            holder.address = address  # It has just been reached there, whatever it advertises.
            versions.append(Version(record=offer.record, holders=[holder]))
    return versions


def _drain(context: HolderContext) -> int:
    """Admit nobody to what is held or being pulled now. Returns the pulls still being served."""
    for relay in list(context.relays.values()):
        relay.drained = True
    offers = list(context.offers.values())
    if admitting := [offer for offer in offers if offer.admitting]:
        log.info("Draining: no longer taking readers.")
        context.withdraw(admitting)
    return sum(offer.pulls for offer in offers)
