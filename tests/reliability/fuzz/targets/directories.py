"""What clients say to a coordinator, and what a coordinator finds in its store."""

import json
import os
from contextlib import suppress

import zstandard
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from tests.reliability.fuzz.base import Target, each, fresh_folder, target
from tests.support.canned import saying
from weightwire.cli import status
from weightwire.coordinator.access import rules, token_reviews
from weightwire.coordinator.access.callers import ALMIGHTY
from weightwire.coordinator.directory.service import Directory
from weightwire.coordinator.stores import redis_url
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.memory import MemoryStore
from weightwire.coordinator.stores.mirrored.formats import Form, LooseWrite, Pulse, Stored
from weightwire.coordinator.stores.mirrored.values import Values
from weightwire.coordinator.web.state import State
from weightwire.errors import InvalidInput
from weightwire.modelexpress.protocol import model_pb2, p2p_pb2, refit_pb2, services
from weightwire.modelexpress.protocol.identity import source_id
from weightwire.modelexpress.server.models.asked import Asked
from weightwire.modelexpress.server.refit import Refit
from weightwire.modelexpress.server.sources import Sources
from weightwire.modelexpress.server.versions import Versions
from weightwire.protocol import auth
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.keyring import is_jwt
from weightwire.protocol.routes import Status, _snake_case
from weightwire.rotating import parse_tokens
from weightwire.settings import LEVELS
from weightwire.transfer.results import version_info
from weightwire.transport import http

_REFUSALS = (InvalidInput, Status, DecodeError)


def _calls(*services):
    return [call for service in services for call in service.calls.methods]


def _asked(calls, *requests):
    """A part is a message whose one field has the call's number, and holds its request."""
    numbers = {call.input_type.name: number for number, call in enumerate(calls, 1)}
    parts = []
    for request in requests:
        wrapped = pb.PostRequest(text=request.SerializeToString(deterministic=True))
        number = numbers[request.DESCRIPTOR.name]
        parts.append(bytes([number << 3 | 2]) + wrapped.SerializeToString()[1:])
    return parts


def _answer(calls, servers, parts):
    """Goes on after a refusal, as a server does, and raises the last."""
    refusal = None
    for part in filter(None, parts):
        call = calls[((part[0] >> 3) - 1) % len(calls)]
        name = _snake_case(call.name)
        try:
            body = pb.PostRequest.FromString(b"\x22" + part[1:]).text
            request = GetMessageClass(call.input_type).FromString(body)
            if getattr(request, "wait_seconds", 0) > 0:
                request.wait_seconds = 0
            rule = next(getattr(server, name) for server in servers if hasattr(server, name))
            rule(request).SerializeToString()
        except _REFUSALS as error:
            refusal = error
    return refusal


@target
def coordinator():
    calls = _calls(SERVICE)

    def check(*parts):
        directory = Directory(store := MemoryStore(), 24)
        try:
            refusal = _answer(calls, [directory], parts)
            # Nothing that was let in may spoil the answers to others.
            versions = directory.list(pb.ListRequest()).versions
            for version in versions:
                assert isinstance(version_info(version).metadata, dict)
                json.dumps(status.as_json(version), allow_nan=False)
            json.loads(State(directory, LEVELS).seen_by(ALMIGHTY).body, parse_constant=int)
            directory.join(pb.JoinRequest(name=name, reader=reader("last")))
        finally:
            store.close()
        if refusal is not None:
            raise refusal

    def member(who, **fields):
        ways = {"address": "10.0.0.1:9", "transports": ["tcp"], "place": {"rack": "r"}}
        return pb.Holder(id=who, name=who, nbytes=64, manifest=b"m", load=0.5, **ways, **fields)

    def reader(who, **fields):
        return member(who, reading=pb.Reading(content="c", levels=["rack"], **fields))

    def rank(number):
        return pb.Rank(number=number, world_size=2, run="run", content=f"c{number}")

    name = pb.Name(model="m", version="1")
    record = pb.Record(name=name, content="c", nbytes=64, metadata_json='{"step": [1]}')
    stamped = pb.Record(stamp=7)
    stamped.MergeFrom(record)
    held = pb.AnnounceRequest(record=stamped, holder=member("h", whole=True))
    claim = pb.Claim(name=name, holder_id="h", stamp=7)
    follower = pb.Follower(client_id="c", model="m", revision=1, wanted=[name], finished=[7])
    seated = reader("r", key=[5], sources={"h": 4}, revision=1, verified_bytes=8, selector="random")
    ranks = [pb.AnnounceRequest(record=record, holder=member(f"{n}", rank=rank(n))) for n in (0, 1)]
    conversations = [
        [held, pb.HeartbeatRequest(claims=[claim], load=0.25, followers=[follower])],
        [held, pb.JoinRequest(name=name, reader=reader("r"), wants_members=True)],
        [held, pb.JoinRequest(name=name, reader=seated), pb.Claim(name=name, holder_id="q")],
        [*ranks, pb.FindRequest(name=name, follower=follower), pb.NextRequest(model="m")],
        [ranks[0], pb.TallyRequest(claim=pb.Claim(name=name, holder_id="0", rank=rank(0)))],
        [held, pb.FollowRequest(followers=[follower]), pb.TallyRequest(claim=claim, count=1)],
        [held, pb.WithdrawRequest(claims=[claim]), pb.RetireRequest(model="m", version="1")],
        [
            pb.ConsultRequest(topic=["t"], asker_id="a", since=1),
            pb.PostRequest(topic=["t"], asker_id="a", began=2, text=b"{}"),
            pb.GrantRequest(model="m"),
        ],
    ]
    return Target(check, [_asked(calls, *c) for c in conversations], _REFUSALS, is_sequence=True)


@target
def stock_server():
    calls = _calls(services.P2P, services.REFIT)

    def check(*parts):
        sources, versions = Sources(store := MemoryStore(), 90, 3600), Versions(store, 3600)
        try:
            refusal = _answer(calls, [sources, Refit(store, versions)], parts)
            sources.all(), versions.all()
        finally:
            store.close()
        if refusal is not None:
            raise refusal

    identity = p2p_pb2.SourceIdentity(model_name="m", extra_parameters={"training_step": "7"})
    place = {"mx_source_id": source_id(identity), "worker_id": "w"}
    tensor = p2p_pb2.TensorDescriptor(name="a", addr=64, size=8, dtype="torch.uint8")
    worker = p2p_pb2.WorkerMetadata(tensors=[tensor], status=2, updated_at=5)
    sources = [
        p2p_pb2.PublishMetadataRequest(identity=identity, worker=worker, worker_id="w"),
        p2p_pb2.UpdateStatusRequest(**place, status=2, source_load=0.5),
        p2p_pb2.ListSourcesRequest(model_name_filter="m", limit=3, status_filter=2),
        p2p_pb2.GetMetadataRequest(**place),
    ]
    r, slot = refit_pb2, {"version_id": "v", "source_slot_id": "s", "worker_id": "t"}
    shard = {"tensor_count": 1, "total_bytes": 8, "manifest_digest": "d", "manifest_endpoint": "e"}
    version = {"idempotency_key": "k", "payload_format": 1, "state": 1, "uid": "v"}
    refit = [
        *(
            r.RegisterWorkerRequest(
                worker=r.WorkerRegistration(worker_id=who, role=role, model_name="m"), ttl_seconds=9
            )
            for role, who in enumerate("tg", 1)
        ),
        r.CreateWeightVersionRequest(model_name="m", expected_source_slots=["s"], **version),
        r.CreateWeightVersionShardRequest(shard=r.WeightVersionShard(**slot, **shard)),
        r.RegisterVersionLeaseRequest(version_id="v", worker_id="g", ttl_seconds=9),
        r.ListWeightVersionShardsRequest(version_id="v"),
        r.DeleteWeightVersionRequest(uid="v"),
    ]
    return Target(check, [_asked(calls, *sources), _asked(calls, *refit)], _REFUSALS, True)


@target
def stock_model_names():
    def check(data):
        asked = Asked.checked(model_pb2.ModelDownloadRequest.FromString(data))
        assert asked.uri.startswith(("hf://", "s3://", "gs://")) and "/../" not in f"{asked.uri}/"

    requests = [
        model_pb2.ModelDownloadRequest(model_name="org/name", revision="refs/pr/1"),
        model_pb2.ModelDownloadRequest(model_name="s3://bucket/a/b", provider=model_pb2.S3),
    ]
    return Target(check, each(*(request.SerializeToString() for request in requests)), _REFUSALS)


@target
def stored_entries():
    def check(entry, packed_pulse, plain_pulse):
        for packed in (packed_pulse, zstandard.compress(plain_pulse)):
            with suppress(ValueError):
                pulse = Pulse.decode(packed)
                assert Pulse.decode(pulse.encode()).encode() == pulse.encode()
        stored = Stored.decode(entry)
        assert stored.encode() == entry
        if stored.form is not Form.PARTS:
            Values(None).unpack(stored.form, stored.body)

    writes = [LooseWrite("loads/m/", b"value", 24), LooseWrite("readers/m/", None, 0)]
    pulse = Pulse(1.5, 7, 1, False, [3, 4], writes).encode()
    packings = [Values(None).pack(value) for value in (b"value", b"value" * 60_000)]
    entries = [Stored("records/m/", 3, 4, 24, 9.5, form, body) for form, body, _ in packings]
    seeds = [(entry.encode(), pulse, zstandard.decompress(pulse)) for entry in entries]
    return Target(check, seeds, (ValueError, StoreError))


@target
def store_url():
    def check(data):
        if (url := os.fsdecode(data)).partition("://")[0] in redis_url.SCHEMES:
            parsed = redis_url.parse_url(url)
            assert parsed.address.host and 0 < parsed.address.port < 65536
            (parsed.user + parsed.password).encode()  # As the client is about to.

    urls = ["redis://user:p%40ss@host:6380/2?prefix=fleet", "rediss://[::1]?password_file=secret"]
    return Target(check, each(*urls))


@target
def access_rules():
    def check(text, tokens):
        with suppress(ValueError):
            assert all(auth.coordinator_proof(token) for token in parse_tokens(tokens))
        for rule in rules.parse(str(fresh_folder("rules", {"token": tokens})), text).rules:
            rule.rights.may_read("org/model")

    text = b"""audiences = ["weightwire"]
grant_seconds = 300
review_seconds = 1.5
[[rules]]
token_file = "token"
publish = ["org/*"]
[[rules]]
service_accounts = ["serving:*"]
read = "*"
"""
    return Target(check, [(text, b"# Rotated.\nold\r\nnew\n")], (ValueError,))


@target
def http_request():
    def check(data):
        with saying(data) as (sock, _):
            request = http._parse(http._read_head(sock))
        http._is_local(request.headers.get("host", ""))
        if is_jwt(token := auth.token_in(given := request.headers.get("authorization", ""))):
            token_reviews._expiry(token)
        auth.bears_one_of(given, ["secret"])
        head = http._encode(http.Response(bytes(1024)), request).partition(b"\r\n\r\n")[0]
        assert head.count(b"\n") == head.count(b": ")

    start = "GET /metrics?x=1 HTTP/1.1\r\nHost: [::1]:80\r\nAccept-Encoding: gzip;q=0.5\r\n"
    tokens = ("Basic dXNlcjpzZWNyZXQ=", "Bearer eyJhIjoxfQ.eyJleHAiOjE3MDB9.c2ln")
    seeds = each(*(f"{start}Authorization: {token}\r\n\r\n" for token in tokens))
    return Target(check, seeds, (http.Refusal, ConnectionAbortedError))
