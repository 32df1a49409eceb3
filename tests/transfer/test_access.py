"""The token, on every channel, and what listens where."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

import weightwire as ww
from tests.support.waiting import free_port
from weightwire.addresses import parse_address
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol import greeting
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.peer_pb2 import Opened, Refusal, Reply, Request, Selection
from weightwire.transfer.reading.handshake import Refused
from weightwire.transfer.reading.peer_source import PeerSource
from weightwire.transport.channel import Channel

TOKEN = "correct horse é"
WEIGHTS = {"w": torch.arange(1000)}


def listed(client, model):
    (version,) = client._node.directory.list(model, 5)
    return version


def advertise_instead(client, model, address):
    """List the model's only holder at another address."""
    version, directory = listed(client, model), client._node.directory
    version.holders[0].address = address
    directory.announce(version.record, version.holders[0], 5)


@pytest.mark.parametrize("method", [method.name for method in SERVICE.calls.methods])
@pytest.mark.parametrize("metadata", [(), (("weightwire-proof", "0" * 64),)])
def test_every_call_of_the_coordinator_needs_the_token(method, metadata):
    with (
        ww.serve(token=TOKEN) as coordinator,
        grpc.insecure_channel(coordinator.address) as channel,
    ):
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(f"/{SERVICE.path}/{method}")(b"", metadata=metadata)
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_the_health_check_needs_none():
    with (
        ww.serve(token=TOKEN) as coordinator,
        grpc.insecure_channel(coordinator.address) as channel,
    ):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("token", "message"), [(None, "needs a token"), ("x", "refused the token")]
)
def test_a_client_is_told_at_once_that_its_token_is_wrong(connect, token, message):
    with ww.serve(token=TOKEN) as coordinator, pytest.raises(ww.Unauthorized, match=message):
        connect(coordinator.address, token=token, timeout=300).versions("m")


@pytest.mark.parametrize(("theirs", "ours"), [(TOKEN, None), (TOKEN, "other"), (None, TOKEN)])
def test_holder_and_reader_need_the_same_token(connect, model, transport, theirs, ours):
    connect(token=theirs).publish(model, "1", WEIGHTS)
    with pytest.raises(ww.Unauthorized, match="WEIGHTWIRE_TOKEN"):
        connect(token=ours, transport=transport, timeout=300).pull(model, "1")


def test_a_holder_that_cannot_prove_the_token_is_not_believed(connect, model):
    client = connect(token=TOKEN, transport="tcp")
    client.publish(model, "1", WEIGHTS)

    def admit_anyone():
        with closing(Channel(listener.accept()[0], 5)) as channel:
            channel.send_bytes(greeting.GREETING.pack(greeting.MAGIC, 1, bytes(16)))
            replayed = channel.receive(Request, 1000).open.proofs[0]
            channel.send(Reply(opened=Opened(proof=replayed, digest_kind="xxh3")))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(admit_anyone)
        advertise_instead(client, model, f"127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(ww.Unauthorized, match="cannot prove"):
            client.pull(model, "1")


class Tap:
    """Forwards connections to an address, and keeps every byte."""

    def __init__(self, address):
        self.heard = bytearray()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(parse_address(address),), daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, target):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(target)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with suppress(OSError), sink:
            while data := source.recv(65536):
                self.heard += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def test_the_token_is_never_sent_or_logged(caplog, model):
    caplog.set_level(logging.DEBUG)
    with (
        ww.serve(token=TOKEN) as coordinator,
        closing(Tap(coordinator.address)) as directory,
        ww.connect(directory.address, token=TOKEN + "\n", transport="tcp") as client,
    ):
        client.publish(model, "1", WEIGHTS)
        with closing(Tap(listed(client, model).holders[0].address)) as peer:
            advertise_instead(client, model, peer.address)
            assert torch.equal(client.pull(model, "1").tensors["w"], WEIGHTS["w"])
        assert WEIGHTS["w"].numpy().tobytes() in peer.heard
        assert model.encode() in directory.heard
        assert b"horse" not in peer.heard + directory.heard
        assert "horse" not in caplog.text + repr(client._settings)


def test_nothing_listens_beyond_loopback_without_a_token(connect, model):
    with pytest.raises(ww.InvalidInput, match=r"0\.0\.0\.0 with no token.*insecure"):
        ww.serve("0.0.0.0:0")
    with pytest.raises(ww.InvalidInput, match="with no token"):
        connect(host="0.0.0.0").publish(model, "1", WEIGHTS)


def test_a_port_range_gives_each_holder_its_own_and_a_full_one_is_an_error(connect, model):
    port = free_port()
    connect(port=port).publish(model, "1", WEIGHTS)
    with pytest.raises(ww.InvalidInput, match=f"port {port} .*in use.*`port` setting"):
        connect(port=port).pull(model, "1")
    connect(port=f"{port}-{min(port + 50, 65535)}").pull(model, "1")
    ports = {parse_address(h.address).port for h in listed(connect(), model).holders}
    assert len(ports) == 2
    assert min(ports) == port


def test_ipv6(connect, model, transport):
    with ww.serve("[::1]:0") as coordinator:
        port = parse_address(coordinator.address).port
        with (
            ww.connect(f"::1:{port}") as holder,
            ww.connect(f"[::1]:{port}", transport=transport) as reader,
        ):
            holder.publish(model, "1", WEIGHTS)
            holding = reader.pull(model, "1")
    assert holding.report.sources[0].address.startswith("[::1]:")
    assert torch.equal(holding.tensors["w"], WEIGHTS["w"])


def test_a_wildcard_is_never_listed(connect, model):
    request = pb.Record(name=pb.Name(model=model, version="1"), content="x")
    with pytest.raises(ww.InvalidInput, match="`host` setting"):
        connect()._node.directory.announce(request, pb.Holder(id="a", address="0.0.0.0:1"), 5)


@pytest.mark.parametrize(
    "selection",
    [
        Selection(),
        Selection(block_ranges=b"odd"),
        Selection(block_ranges=torch.tensor([0, 2]).numpy().tobytes()),
        Selection(block_ranges=torch.tensor([-1, 1]).numpy().tobytes()),
        Selection(slices=torch.tensor([0, 999, 2]).numpy().tobytes()),
        Selection(slices=torch.tensor([0, -8, 8]).numpy().tobytes()),
        Selection(slices=torch.tensor([1, 0, 1]).numpy().tobytes()),
        Selection(slices=torch.tensor([0, 2**63 - 1, 2**63 - 1]).numpy().tobytes()),
    ],
)
def test_a_holder_sends_nothing_outside_its_shards(connect, model, selection):
    client = connect()
    client.publish(model, "1", WEIGHTS)
    version, node = listed(client, model), client._node
    tcp = node.transports["tcp"]
    source = PeerSource(node, version.holders[0], tcp, model, version.record.content, 5)
    with closing(source), pytest.raises(Refused) as caught:
        source._ask(source._dial(5)[0], Request(read=selection), "data")
    assert caught.value.reason == Refusal.UNSUPPORTED


def test_strangers_at_the_port_disturb_nobody(connect, model):
    client = connect(transport="tcp")
    client.publish(model, "1", WEIGHTS)
    address = parse_address(listed(client, model).holders[0].address)
    with socket.create_connection(address) as _silent, socket.create_connection(address) as http:
        http.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert torch.equal(client.pull(model, "1").tensors["w"], WEIGHTS["w"])
