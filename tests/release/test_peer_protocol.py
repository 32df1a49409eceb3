"""Today's reader against the replies of 0.1.0's holder, and today's holder against its reader."""

import ctypes
import io
import secrets
import socket
import struct
from contextlib import contextmanager
from itertools import zip_longest

import numpy as np
import pytest
import torch
import xxhash
import zstandard

import weightwire as ww
from tests.release.recorded import peers
from tests.release.recorded.common import (
    GREETING,
    MODEL,
    blurred,
    fields_of,
    framed,
    frames_in,
    load,
    next_frame,
    proof,
    released,
    step,
)
from tests.release.recorded.sockets import answering
from weightwire.addresses import parse_address
from weightwire.fabric.machine import machine_id, network_id
from weightwire.layout.manifest import Manifest
from weightwire.protocol import peer_pb2

CASES = load("peers")
Request, Reply = released("Request"), released("Reply")
LATER_FIELD = b"\xfa\x3f\x03new"  # Number 1023, of three bytes.


def sent(body):
    return framed(body) + xxhash.xxh3_64_digest(body)


def received(stream):
    """`None` at the end. It passes over a knock."""
    while (body := next_frame(stream)) == b"":
        pass
    assert body is None or stream.read(8) == xxhash.xxh3_64_digest(body)
    return body


def exchanges(conversation):
    """The greeting, and then (request, reply or `None`, the bytes after the reply) for each."""
    greeting, *turns = (io.BytesIO(bytes.fromhex(data)) for _, data in conversation)
    found = []
    for asked, answer in zip_longest(turns[::2], turns[1::2]):
        while body := received(asked):
            found.append((Request.FromString(body), None, b""))
        if answer:
            found[-1] = found[-1][0], Reply.FromString(received(answer)), answer.read()
    return greeting.read(), found


def recorded(case):
    return [exchange for each in CASES[case] for exchange in exchanges(each)[1]]


def question(request):
    any_value = ("nonce", "proofs", "pull_id", "densest", "reader")
    return blurred(fields_of(request), any_value=any_value)


def proving(reply):
    """The part of it that has the holder's proof, if any has."""
    kind = reply.WhichOneof("kind")
    return getattr(reply, kind) if kind in ("opened", "inventory", "draining") else None


BYTES_OF_STEP_1 = next(payload for _, reply, payload in recorded("tcp") if payload)


@contextmanager
def released_holder(case, greeting=None, change=lambda reply: reply.SerializeToString()):
    """Yields its address. Only its proofs, its addresses and its machine are not as recorded."""
    tcp, local = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
    address, name = f"127.0.0.1:{tcp.getsockname()[1]}", f"weightwire-{secrets.token_hex(12)}"
    local.bind(f"\0{name}")
    local.listen()
    memory = np.frombuffer(BYTES_OF_STEP_1, np.uint8)
    greeting, known, holder_id = greeting or exchanges(CASES[case][0])[0], [], ""
    for request, reply, payload in recorded(case):
        holder_id = request.open.holder_id if request.HasField("open") else holder_id
        known.append(((holder_id, question(request)), reply, payload))

    def answer(sock, stream):
        sock.sendall(greeting)
        nonce, opened = greeting[8:], ""
        while body := received(stream):
            request = Request.FromString(body)
            opened = request.open.holder_id if request.HasField("open") else opened
            found = [answer for asked, *answer in known if asked == (opened, question(request))]
            assert found, f"0.1.0's reader never asked this: {request}"
            if found[0][0] is None:
                continue
            (reply := Reply()).CopyFrom(found[0][0])
            if (part := proving(reply)) is not None:
                assert proof(b"reader", nonce, request.open.nonce) in request.open.proofs
                part.proof = proof(b"holder", nonce, request.open.nonce)
            if reply.HasField("inventory"):
                reply.inventory.address = address
            for holder in (h for version in reply.inventory.versions for h in version.holders):
                holder.address, holder.local_socket = address, name
                holder.machine, holder.network = machine_id(), network_id()
            if reply.data.runs:
                runs = np.frombuffer(reply.data.runs, np.int64).reshape(-1, 2).copy()
                runs[:, 0] = memory.ctypes.data + runs[:, 1].cumsum() - runs[:, 1]
                reply.data.runs = runs.tobytes()
            sock.sendall(sent(change(reply)) + found[0][1])

    with answering(tcp, answer), answering(local, answer):
        yield address


# NIXL's recorded metadata leads to an agent that has gone, so no reader could follow it.
@pytest.mark.parametrize("case", [case for case in CASES if case != "nixl"])
def test_todays_reader_reads_from_the_released_holder(case):
    with released_holder(case) as address:
        peers.CASES[case](address)


def answer_in(reply, payload):
    """All that a reader takes from it. zstd may compress the same bytes in another way."""
    any_value = ("proof", "id", "holder_id", "address", "local_socket", "machine", "network")
    any_value += ("stamp", "runs", "lengths", "max_piece_bytes", "detail", "name", "metadata")
    optional = ("load", "tcp_ports", "edges", "generation", "epoch")
    fields = blurred(fields_of(reply), any_value=any_value, optional=optional)
    if reply.HasField("patches"):
        ends = np.frombuffer(reply.patches.lengths, np.int64).clip(0).cumsum().tolist()
        patches = (payload[start:end] for start, end in zip([0, *ends], ends, strict=False))
        payload = [[f and zstandard.decompress(f) for f in frames_in(each)] for each in patches]
    return fields, np.frombuffer(reply.data.runs, np.int64)[1::2].tolist(), payload


def replay(case, address, change=lambda request: request.SerializeToString()):
    """Yields each recorded answer, and today's."""
    listings = {}  # Today's, by the recorded id. So the inquiries come first.
    talks = sorted(map(exchanges, CASES[case]), key=lambda t: bool(t[1][0][0].open.holder_id))
    for greeting, found in talks:
        yield from replay_one(greeting, found, address, listings, change)


def replay_one(greeting, found, address, listings, change):
    if (first := found[0][0].open).transport == "local":
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(f"\0{listings[first.holder_id].local_socket}")
    else:
        sock = socket.create_connection(parse_address(address))
    sock.settimeout(30)
    with sock, sock.makefile("rb") as stream:
        *announced, nonce = GREETING.unpack(stream.read(GREETING.size))
        assert announced == [b"WWIR", 1] == list(GREETING.unpack(greeting)[:2])
        for request, expected, payload in found:
            if proof(b"reader", greeting[8:], request.open.nonce) in request.open.proofs:
                request.open.proofs[:] = [proof(b"reader", nonce, request.open.nonce)]
            if request.open.holder_id:
                request.open.holder_id = listings[request.open.holder_id].id
            sock.sendall(sent(change(request)))
            if expected is None:
                continue
            reply = Reply.FromString(received(stream))
            if (part := proving(reply)) is not None:
                assert part.proof == proof(b"holder", nonce, request.open.nonce)
            for was, now in zip(
                expected.inventory.versions, reply.inventory.versions, strict=False
            ):
                listings[was.holders[0].id] = now.holders[0]
            if runs := list(struct.iter_unpack("<qq", reply.data.runs)):
                assert b"".join(ctypes.string_at(*run) for run in runs) == BYTES_OF_STEP_1
            count = len(payload) if reply.HasField("data") else 0
            count += np.frombuffer(reply.patches.lengths, np.int64).clip(0).sum()
            yield answer_in(expected, payload), answer_in(reply, stream.read(count))


@pytest.mark.own_transport
@pytest.mark.parametrize("case", CASES)
def test_todays_holder_answers_the_released_reader(case):
    with peers.holder() as address:
        pairs = list(replay(case, address))
    assert [today for _, today in pairs] == [expected for expected, _ in pairs] != []


def test_every_kind_of_request_that_needs_no_relay_or_buffer_is_recorded():
    kinds = {request.WhichOneof("kind") for case in CASES for request, *_ in recorded(case)}
    all_kinds = {field.name for field in Request.DESCRIPTOR.oneofs_by_name["kind"].fields}
    assert all_kinds - kinds <= {"done"}


def test_a_reader_passes_over_later_fields_and_transports():
    def change(reply):
        for version in reply.inventory.versions:
            version.holders[0].transports.insert(0, "quic")
            version.holders[0].MergeFromString(LATER_FIELD)
            version.record.MergeFromString(LATER_FIELD)
        return reply.SerializeToString() + LATER_FIELD

    with released_holder("delta", change=change) as address:
        peers.delta(address)


def test_a_holder_passes_over_later_fields():
    def change(request):
        if request.HasField("open"):
            request.open.MergeFromString(LATER_FIELD)
        return request.SerializeToString() + LATER_FIELD

    with peers.holder() as address:
        pairs = list(replay("tcp", address, change))
    assert [today for _, today in pairs] == [expected for expected, _ in pairs]


def later_digests(reply):
    if reply.HasField("opened"):
        reply.opened.digest_kind = "blake3"
    return reply.SerializeToString()


def later_manifest(at, value):
    def change(reply):
        if reply.HasField("manifest"):
            reply.manifest = reply.manifest[:at] + bytes([value]) + reply.manifest[at + 1 :]
        return reply.SerializeToString()

    return change


def later_reason(reply):
    if reply.HasField("opened"):
        reply.refusal.reason, reply.refusal.detail = 99, "it needs weightwire 9: upgrade"
    return reply.SerializeToString()


def later_kind(reply):
    return LATER_FIELD if reply.HasField("opened") else reply.SerializeToString()


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ({"greeting": GREETING.pack(b"WWIR", 2, bytes(16))}, "protocol 2"),
        ({"change": later_digests}, "digests"),
        ({"change": later_manifest(0, 2)}, "version 2"),
        ({"change": later_manifest(16, 200)}, "dtype"),
        ({"change": later_reason}, "weightwire 9"),
        ({"change": later_kind}, "answer"),
    ],
    ids=["protocol", "digests", "manifest", "dtype", "reason", "reply"],
)
def test_a_later_holder_is_refused_before_anything_is_written(later, cause):
    part = torch.zeros_like(step(1)["layers.0.up"])  # With all, it would know the manifest already.
    # A refusal takes no time, but a busy machine may, and then the error is of that.
    for timeout in (0, 5):
        with (
            released_holder("tcp", **later) as address,
            peers.reader(address) as client,
            pytest.raises(ww.Unavailable) as refusal,
        ):
            client.pull(MODEL, "step 1", {"layers.0.up": part}, timeout=timeout)
        if cause in str(refusal.value):
            break
    assert refusal.match(f"{cause}.*upgrade")
    assert not part.view(torch.uint8).any()


@pytest.mark.parametrize("what", ["errand", "transport", "request", "digests"])
def test_a_later_reader_is_told_what_the_holder_lacks(what):
    def change(request):
        if what == "errand" and request.open.holder_id:
            request.open.holder_id = ""
            request.open.MergeFromString(LATER_FIELD)
        if what == "transport" and request.open.transport:
            request.open.transport = "quic"
        if what == "digests" and request.digest_kind:
            request.digest_kind = "blake3"
        return LATER_FIELD if what == "request" and request.vouch else request.SerializeToString()

    with peers.holder() as address:
        answers = (today[0] for _, today in replay("seldom asked", address, change))
        assert next(a for a in answers if "refusal" in a)["refusal"]["reason"] == "UNSUPPORTED"
        peers.whole(address)


def test_the_recorded_manifest_and_nixl_metadata_mean_what_they_did():
    replies = [reply for _, reply, _ in recorded("nixl") if reply]
    manifest = Manifest.decode(next(reply.manifest for reply in replies if reply.manifest))
    assert {name: manifest.tensor(row) for name, row in manifest.row_of.items()} == {
        "layers.0.up": ((24, 20), "bfloat16"),
        "layers.0.échelle": ((2, 20), "float32"),
    }
    body = next(reply for reply in replies if reply.HasField("data")).SerializeToString()
    data = peer_pb2.Reply.FromString(body).data
    assert data.nixl_agent.backend == "UCX"
    assert data.nixl_agent.name.encode() in data.nixl_agent.metadata
    assert np.frombuffer(data.devices, np.int64).tolist() == [-1, -1]
