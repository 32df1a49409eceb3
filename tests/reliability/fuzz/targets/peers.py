"""Frames, and both sides of the conversation between a reader and a holder."""

import secrets
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import torch

import weightwire as ww
from tests.reliability.fuzz.base import Target, target
from tests.reliability.fuzz.targets.layouts import SLICES
from tests.support.canned import answering, framed, saying
from weightwire.cli.pair.link import Link, PairError
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import open_window
from weightwire.protocol import greeting
from weightwire.protocol.peer_pb2 import Open, Reply, Request
from weightwire.transfer.reading.handshake import hear_greeting
from weightwire.transfer.reading.peer_source import PeerSource
from weightwire.transfer.reading.source import NotYet
from weightwire.transfer.serving.admission import serve_channel
from weightwire.transport.channel import Channel, LinkError, frame
from weightwire.transport.nixl_exchange import fetch_metadata
from weightwire.transport.nixl_library import agent_name_in

_PATIENCE = 20
_GREETING = greeting.GREETING.pack(greeting.MAGIC, greeting.PROTOCOL_VERSION, b"")


@target
def frames():
    def check(to_reader, from_nixl, to_command):
        with answering(from_nixl), suppress(LinkError):
            agent_name_in(fetch_metadata("nixl:1", _PATIENCE))
        with (
            saying(to_command) as (sock, _),
            suppress(PairError),
            Link(Channel(sock, _PATIENCE), _PATIENCE) as link,
        ):
            assert isinstance(link.receive(_PATIENCE), list)
        with saying(to_reader) as (sock, _):
            hear_greeting(channel := Channel(sock, _PATIENCE))
            channel.receive(Reply, greeting.MAX_REPLY_BYTES)

    metadata = b"NIXLCOMM:LOADnixlSerDes|Agent" + framed(b"trainer", 8)
    reply = _GREETING + frame(Reply(manifest=b"manifest").SerializeToString())
    seed = reply, framed(metadata, 8), framed(b'["pulse"]') + framed(b'["stopped", "why"]')
    return Target(check, [seed], (LinkError,))


class _Pair:
    """A real holder of a delta version, and a recording of a real reader's pull from it."""

    def __init__(self):
        settings = {"peers": "127.0.0.1:9", "host": "127.0.0.1", "token": "secret", "name": "n"}
        self.reader = ww.connect(transport="tcp", **settings)._node
        client = ww.connect(transport="tcp", **settings)
        self.tensors = {"a": torch.arange(48.0).view(8, 6), "b": torch.arange(24).view(2, 3, 4)}
        client.publish("m", "0", self.tensors, delta=True).release()
        self.tensors["a"][1, 3] += 1
        with mock.patch("uuid.uuid4", lambda: SimpleNamespace(hex="holder")):
            self.offer = client.publish("m", "1", self.tensors, delta=True)._offer
        self.context = client._node.listen()[0]._answer.keywords["context"]
        self.requests, self.replies = [], []
        secrets.token_bytes = bytes  # With the same nonces, a recorded proof stays good.
        ours, theirs = socket.socketpair()
        channel = _Recording(theirs, self.replies)
        (serving := threading.Thread(target=serve_channel, args=(channel, self.context))).start()
        with ours:
            self.pull(_Recording(ours, self.requests))
        serving.join()

    def pull(self, channel):
        """Into views, whose surroundings must stay as they are."""
        room = {"a": torch.zeros(10, 6), "b": torch.zeros(4, 3, 4, dtype=torch.int64)}
        memory = memory_of({name: tensor[1:-1] for name, tensor in room.items()})
        node, offer = self.reader, self.offer
        node._manifests.clear()
        tcp = node.transports["tcp"]
        tcp.dial = lambda *_: channel
        source = PeerSource(node, offer.listing, tcp, "m", offer.content, _PATIENCE)
        try:
            source.open(_PATIENCE, lambda catalog: None)
            for selection in (SLICES, slice(0, 2)):
                source.digests(selection, "sum64")
                with open_window(memory, selection, node.pool, to_digest=True) as window:
                    source.read(selection, window, lambda: None)
            assert all(torch.equal(room[name][1:-1], self.tensors[name]) for name in room)
            for selection in (SLICES, slice(0, 2)):
                assert len(source.patches(selection, None).patches) == 2
        finally:
            assert not any(tensor[0].any() or tensor[-1].any() for tensor in room.values())


class _Recording(Channel):
    def __init__(self, sock, heard):
        super().__init__(sock, _PATIENCE)
        self._heard = heard

    def send(self, message, payload=None):
        runs = [] if payload is None else payload.tolist()
        body = b"".join(ADDRESS_SPACE[start : start + length] for start, length in runs)
        self._heard.append((message.SerializeToString(), body))
        super().send(message, payload)


@target
def holder():
    pair = _Pair()

    def check(*requests):
        answer = []
        with saying(b"".join(map(frame, requests))) as (ours, theirs):
            listener = threading.Thread(target=lambda: answer.append(theirs.makefile("rb").read()))
            listener.start()
            try:
                serve_channel(Channel(ours, _PATIENCE), pair.context)
            finally:
                ours.shutdown(socket.SHUT_WR)
                listener.join()
        assert not pair.offer.spoiled and not pair.offer.pulls
        if pair.offer.memory.manifest.digest not in answer[0]:
            raise LinkError("it was not opened")

    object.__setattr__(pair.context, "withdraw", lambda offers: None)  # Whoever has the token may.
    opening, *rest = [request for request, _ in pair.requests]
    patches = [Request.FromString(request) for request in rest[-2:]]
    for request in patches:
        request.densest = 0.5
    others = [Request(verify=patches[0].patch), Request(expect=patches[1].patch)]
    others += [Request(vouch=True), Request(leave=True), Request.FromString(opening)]
    others[-1].open.MergeFrom(Open(inquiry=pair.offer.record.name))
    more = [request.SerializeToString() for request in (*patches, *others)]
    seeds = [[opening, request] for request in rest[:-2]] + [[b"", opening, *more]]
    return Target(check, seeds, (LinkError,), is_sequence=True)


@target
def reader():
    pair = _Pair()

    def check(*parts):
        said = b"".join(part if n % 2 else frame(part) for n, part in enumerate(parts))
        with saying(_GREETING + said) as (sock, _):
            pair.pull(Channel(sock, _PATIENCE))

    return Target(check, [[part for reply in pair.replies for part in reply]], (LinkError, NotYet))
