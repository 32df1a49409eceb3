"""What all the services on the coordinator's port share, and their part of `status`."""

import json
import socket
import struct
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import weightwire as ww
from tests.modelexpress.support import refitting as r
from tests.modelexpress.support.servers import ON_THE_SERVER, Calls, code_of, embedded
from tests.support.commands import run
from weightwire.addresses import parse_address
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.sqlite import SqliteStore
from weightwire.integrations.modelexpress import Identity
from weightwire.protocol.directory_client import SERVICE

ROUTES = [(each, call) for each in ON_THE_SERVER for call in each.calls.methods]


def raw(calls, service, call, data=b"", headers=()):
    stream = calls.channel.unary_stream(f"/{service.path}/{call.name}")(data, 20, headers)
    try:
        list(stream)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_health_and_ping(calls):
    health = calls.GetHealth()
    assert (health.status, health.version) == ("ok", ww.__version__) and health.uptime < 60
    for service in "", "model_express.p2p.P2pService":
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(calls.channel).Check(request)
        assert reply.status == reply.SERVING
    pong, other = calls.SendRequest(action="ping"), calls.SendRequest(action="pong")
    assert pong.success and json.loads(pong.data) == {"message": "pong"}
    assert not other.success and "'pong'" in other.error


def test_every_route_but_health_needs_the_token():
    with embedded(token="sesame") as calls:
        for service, call in [*ROUTES, *((SERVICE, call) for call in SERVICE.calls.methods)]:

            def is_refused(*value, service=service, call=call):
                headers = [("authorization", each) for each in value]
                return raw(calls, service, call, b"", headers) == "UNAUTHENTICATED"

            wrong = ["Bearer wrong", "Bearer ", "sesame", "Basic sesame", "Bearer sesame2"]
            refusals = {is_refused(), *map(is_refused, wrong)}
            assert refusals == {call.name != "GetHealth"}, call.name
            assert not (is_refused("Bearer sesame") or is_refused("bEARER sesame"))


def test_with_no_token_any_header_will_do(calls):
    with Calls(calls.address, headers=[("authorization", "Bearer anything")]) as stock:
        assert code_of(stock.ListSources) == "OK"


def test_bytes_that_are_no_message(calls):
    for service, call in ROUTES:
        assert raw(calls, service, call, b"\x0a\xff") == "INVALID_ARGUMENT", call.name


def test_the_sizes_of_messages(calls):
    request = {"identity": {"model_name": "m"}, "worker_id": "w"}
    blob = bytes((100 << 20) - 100)
    source = calls.PublishMetadata(**request, worker={"nixl_metadata": blob}).mx_source_id
    assert calls.GetMetadata(mx_source_id=source, worker_id="w").worker.nixl_metadata == blob
    too_much = {"nixl_metadata": bytes(100 << 20)}
    assert code_of(calls.PublishMetadata, **request, worker=too_much) == "RESOURCE_EXHAUSTED"
    assert r.create(calls, expected_source_slots=[f"{n:04000}" for n in range(2000)]) == "OK"
    assert calls.SendRequest(action="ping", payload=bytes((4 << 20) - 100)).success
    assert code_of(calls.SendRequest, payload=bytes(4 << 20)) == "RESOURCE_EXHAUSTED"


def test_an_idle_client_may_keep_pinging(calls):
    """In bare HTTP/2, for gRPC's client would hide a hang-up. By default the third brings one."""

    def send(kind, flags=0, payload=b""):
        sock.sendall(len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, 0) + payload)

    def next_frame():
        head = stream.read(9)
        return head[3], head[4], stream.read(int.from_bytes(head[:3]))

    settings, ping, goaway = 4, 6, 7
    with socket.create_connection(parse_address(calls.address), 20) as sock:
        stream = sock.makefile("rb")
        sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        send(settings)
        for number in range(6):
            send(ping, payload=number.to_bytes(8))
            while (frame := next_frame()) != (ping, 1, number.to_bytes(8)):
                assert frame[0] != goaway, frame
                if frame[:2] == (settings, 0):
                    send(settings, 1)
            time.sleep(0.6)
        stream.close()


def test_a_store_that_fails_is_an_error_and_never_an_empty_answer(calls, monkeypatch):
    def fail(*_):
        raise StoreError("it has gone")

    r.ready(calls)
    for method in "get", "list", "swap", "renew":
        monkeypatch.setattr(SqliteStore, method, fail)
    ids = {"mx_source_id": "s", "worker_id": "w"}
    codes = {
        code_of(calls.PublishMetadata, identity={"model_name": "m"}, worker_id="w", worker={}),
        code_of(calls.ListSources),
        code_of(calls.GetMetadata, **ids),
        code_of(calls.UpdateStatus, **ids),
        code_of(calls.GetWeightVersion, uid="v"),
        code_of(calls.ListWeightVersionShards, version_id="v"),
        code_of(calls.DeleteVersionLease, version_id="v", lease_id="1", worker_id="g"),
        *(call(calls, "a") for call in (r.register, r.create, r.fill, r.vacate, r.lease, r.delete)),
        r.move(calls, r.READY),
    }
    assert codes == {"UNAVAILABLE"}


def test_status_gives_the_arguments_of_an_identity(calls):
    identity = {"model_name": "M", "backend_framework": 3, "tensor_parallel_size": 2}
    identity |= {"extra_parameters": {"Role": "x"}, "gpu_arch": "sm90"}
    source = calls.PublishMetadata(identity=identity, worker_id="w", worker={}).mx_source_id
    shown = json.loads(run("status", "--server", calls.address, "--json").stdout)["modelexpress"]
    assert Identity(**shown["sources"][0]["identity"]).source_id == source


@pytest.mark.parametrize("name", ["acme/heron", "a\x1b[2J\n[bold]b"])
def test_status_shows_their_sources_and_versions_as_text(calls, name):
    worker = {"worker_rank": 1, "topology": {"rack": "r3", "zone": "z"}, "status": 77}
    identity = {"model_name": name, "mx_source_type": 3}
    source = calls.PublishMetadata(identity=identity, worker_id="w", worker=worker).mx_source_id
    calls.PublishMetadata(identity=identity, worker_id="odd", worker=worker)
    calls.UpdateStatus(
        mx_source_id=source, worker_id="w", worker_rank=1, status=2, source_load=0.25
    )
    r.ready(calls)
    assert r.lease(calls) == r.create(calls, name) == r.fill(calls, "b", uid=name) == "OK"

    lines = run("status", "--server", calls.address).stdout.splitlines()
    assert len(lines) == 7 and "\x1b" not in "".join(lines)
    expected = [source, "torch_compile_cache", "w", "1", "ready", "25%", "zone=z,rack=r3"]
    assert lines[2].split()[-7:] == expected and " 77 " in lines[1]
    assert sorted(" ".join(line.split()[-7:]) for line in lines[5:]) == [
        "full_tensor ready 2 of 2 slots 1",
        "full_tensor staging 1 of 2 slots 0",
    ]
    stock = json.loads(run("status", "--server", calls.address, "--json").stdout)["modelexpress"]
    assert [(s["model"], s["load"]) for s in stock["sources"]] == [(name, None), (name, 0.25)]
    assert {v["uid"]: (v["slots"], v["leases"]) for v in stock["versions"]} == {
        "v": ({"a": ["t"], "b": ["t"]}, ["g"]),
        name: ({"a": [], "b": ["t"]}, []),
    }
