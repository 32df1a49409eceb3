"""The dialling side of a connection's first exchange, whatever it then asks of the holder."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import closing

from weightwire.protocol import auth, greeting, tls_verdicts
from weightwire.protocol.peer_pb2 import Open, Progress, Refusal, Reply, Request
from weightwire.settings import Settings
from weightwire.telemetry import printable
from weightwire.transport.channel import Channel, LinkError
from weightwire.transport.tcp import dial_tcp
from weightwire.transport.tls import Distrusted

_MAX_FIRST_REPLY_BYTES = 16 << 20  # An inventory has a record, with its metadata, for each holding.


class Refused(LinkError):
    def __init__(self, reason: Refusal.Reason, detail: str, owner: str = "") -> None:
        super().__init__(printable(detail[:500]), lasting=True)
        self.reason, self.owner = reason, owner


def is_about_token(error: LinkError) -> bool:
    return isinstance(error, Refused) and error.reason == Refusal.UNAUTHORIZED


def ask(
    channel: Channel,
    request: Request,
    kind: str,
    not_yet: Callable[[Progress], None],
    limit: int = greeting.MAX_REPLY_BYTES,
) -> Reply:
    """Repeat the request until it is answered, or `not_yet` raises."""
    while True:
        channel.send(request)
        reply = channel.receive(Reply, limit)
        if (answer := reply.WhichOneof("kind")) == kind:
            return reply
        if answer == "refusal":
            raise Refused(reply.refusal.reason, reply.refusal.detail, reply.refusal.owner)
        if answer is None:
            raise LinkError(
                "its answer is of an unknown kind: upgrade weightwire here", lasting=True
            )
        if answer != "not_yet":
            raise LinkError("it answered another question than was asked")
        not_yet(reply.not_yet)


def hear_greeting(channel: Channel) -> bytes:
    """Returns the holder's nonce."""
    wait = min(greeting.KNOCK_AFTER_SECONDS, channel.patience / 10)
    if not channel.is_encrypted and not channel.has_news(wait):
        channel.send_bytes(greeting.KNOCK)
    if (heard := channel.receive_bytes(greeting.GREETING.size)) == greeting.NEEDS_TLS:
        raise Distrusted(tls_verdicts.PLAIN_HERE)
    magic, version, nonce = greeting.GREETING.unpack(heard)
    if magic != greeting.MAGIC:
        raise LinkError("what answers there is not a weightwire holder", lasting=True)
    if version != greeting.PROTOCOL_VERSION:
        raise LinkError(f"it speaks protocol {version}: upgrade weightwire here", lasting=True)
    return bytes(nonce)


def shake_hands(
    channel: Channel,
    theirs: bytes,
    keys: Sequence[str],
    opening: Open,
    kind: str,
    not_yet: Callable[[Progress], None],
) -> Reply:
    request, ours = Request(open=opening), secrets.token_bytes(greeting.NONCE_BYTES)
    request.open.nonce = ours
    request.open.proofs[:] = [auth.reader_proof(key, theirs, ours) for key in keys]
    reply = ask(channel, request, kind, not_yet, _MAX_FIRST_REPLY_BYTES)
    proof = getattr(reply, kind).proof
    if not any(auth.matches(proof, auth.holder_proof(key, theirs, ours)) for key in keys):
        raise Refused(Refusal.UNAUTHORIZED, "it cannot prove that it has the token")
    return reply


def run_errand(
    settings: Settings, address: str, keys: Sequence[str], errand: Open, seconds: float
) -> Reply:
    """One question, on a connection of its own."""

    def not_yet(_: Progress) -> None:
        raise LinkError("it answered another question than was asked")

    kind = "draining" if errand.drain else "inventory"
    with closing(dial_tcp(address, seconds, settings)) as channel:
        return shake_hands(channel, hear_greeting(channel), keys, errand, kind, not_yet)
