"""Every route of `weightwire serve`, from its own lists, against every kind of wrong token."""

from functools import partial

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from tests.support.rules import ADMIN, RIGHTS, replace, write_rules
from tests.support.waiting import eventually
from tests.support.web import basic, get
from weightwire.coordinator.server import Coordinator
from weightwire.modelexpress.protocol import p2p_pb2, refit_pb2
from weightwire.modelexpress.server import StockServer
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.routes import stubs
from weightwire.settings import Settings

MODEL = "policy/secret"
OPEN = {"GetHealth"}
OPEN_PATHS = {"/healthz", "/readyz"}
OF_NO_MODEL = {"Survey", "SendRequest"}
FOR_READERS = {
    *("Heartbeat", "Withdraw", "Find", "Join", "Leave", "Next", "List", "Follow", "Tally"),
    *("Consult", "Grant", "ListSources", "GetMetadata", "GetWeightVersion"),
    *("ListWeightVersionShards", "RegisterVersionLease", "DeleteVersionLease"),
    *("EnsureModelDownloaded", "ListModelFiles", "StreamModelFiles"),
}


class Port:
    def __init__(self, coordinator, channel):
        self.coordinator, self.values = coordinator, {}
        services = [mount.service for mount in coordinator._mounts]
        self.stubs = {name: stub for s in services for name, stub in stubs(channel, s).items()}
        self.calls = {call.name: call for service in services for call in service.calls.methods}

    def ask(self, name, request, token):
        headers = [("authorization", f"Bearer {token}")] if token else []
        reply = self.stubs[name](request, metadata=headers, timeout=20)
        return list(reply) if self.calls[name].server_streaming else reply

    def verdict(self, name, token):
        """For a request that names the model, in every place that it has for that."""
        request = GetMessageClass(self.calls[name].input_type)()
        self._fill(request)
        try:
            self.ask(name, request, token)
        except grpc.RpcError as error:
            if error.code().name == "UNAUTHENTICATED":
                return "unknown"
            if error.code().name == "PERMISSION_DENIED" and "`origins`" not in error.details():
                return "denied"
        return "admitted"

    def verdicts(self, token):
        return {name: self.verdict(name, token) for name in self.calls}

    def pages(self, token, method="GET"):
        """What each HTTP route answers to each way of showing the token."""
        address = self.coordinator.http_address
        ways = [{"Authorization": f"Bearer {token}"}, basic(token)] + [{}] * (not token)
        return [
            (path, get(address, path, method=method, headers=headers))
            for path in self.coordinator._site.routes
            for headers in ways
        ]

    def _fill(self, message):
        for field in message.DESCRIPTOR.fields:
            held = getattr(message, field.name)
            if field.name == "topic":
                held[:] = ["hub-branch", MODEL]
            elif field.type == FieldDescriptor.TYPE_STRING and field.name in self.values:
                setattr(message, field.name, self.values[field.name])
            elif field.message_type and not field.message_type.GetOptions().map_entry:
                self._fill(held.add() if hasattr(held, "add") else held)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    ours = write_rules(folder, RIGHTS | {"former": {"publish": "*"}})
    settings = Settings.gather({**ours, "cache_dir": folder / "cache", "http": "127.0.0.1:0"})
    with (
        Coordinator("127.0.0.1:0", settings, partial(StockServer, settings)) as coordinator,
        grpc.insecure_channel(coordinator.address) as channel,
    ):
        port = Port(coordinator, channel)
        stock = p2p_pb2.PublishMetadataRequest(identity={"model_name": MODEL}, worker_id="w")
        stock.worker.SetInParent()
        source = port.ask("PublishMetadata", stock, "former").mx_source_id
        version = refit_pb2.CreateWeightVersionRequest(
            uid="u",
            model_name=MODEL,
            idempotency_key="k",
            payload_format=refit_pb2.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR,
            expected_source_slots=["s"],
            state=refit_pb2.WEIGHT_VERSION_STATE_STAGING,
        )
        port.ask("CreateWeightVersion", version, "former")
        record = pb.Record(name={"model": MODEL, "version": "1"}, content="x")
        port.ask("Announce", pb.AnnounceRequest(record=record), "former")
        port.values = dict.fromkeys(["model", "model_name", "model_name_filter"], MODEL)
        port.values |= {"uid": "u", "version_id": "u", "mx_source_id": source, "worker_id": "w"}
        replace(folder / "former", "its successor")
        eventually(lambda: port.verdict("List", "former") == "unknown")
        yield port


def those(verdicts, verdict):
    return {name for name in verdicts if verdicts[name] == verdict}


@pytest.mark.parametrize("token", ["", "wrong", "former", "eyJh.eyJi.c"])
def test_a_token_that_is_missing_wrong_or_over_opens_only_health(port, token):
    verdicts = port.verdicts(token)
    assert those(verdicts, "unknown") == verdicts.keys() - OPEN
    for path, reply in port.pages(token) + port.pages(token, "HEAD"):
        assert (path, reply.status) == (path, 200 if path in OPEN_PATHS else 401)
        assert MODEL.encode() not in reply.body


def test_a_token_for_another_model_opens_nothing_of_this_one(port):
    verdicts = port.verdicts("neighbour")
    assert those(verdicts, "denied") == verdicts.keys() - OPEN - OF_NO_MODEL


@pytest.mark.parametrize("name", ["List", "ListSources", "Survey"])
def test_a_list_of_everything_has_only_what_the_caller_may_read(port, name):
    request = GetMessageClass(port.calls[name].input_type)()
    assert MODEL in str(port.ask(name, request, "worker"))
    assert MODEL not in str(port.ask(name, request, "neighbour"))


def test_http_routes_show_a_model_only_to_those_who_may_read_it(port):
    def naming_it(token):
        pages = port.pages(token)
        assert {reply.status for _, reply in pages} == {200}
        return {path for path, reply in pages if MODEL.encode() in reply.body}

    # In turns, since answers are shared between callers.
    for token in (ADMIN, "worker", "trainer"):
        assert naming_it(token) == {"/state.json", "/metrics"}
        assert naming_it("neighbour") == set()


def test_no_http_route_takes_a_write(port):
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert {reply.status for _, reply in port.pages(ADMIN, method)} == {405}


def test_a_reader_opens_only_what_reads(port):
    assert those(port.verdicts("worker"), "admitted") == FOR_READERS | OPEN | OF_NO_MODEL


@pytest.mark.parametrize("token", ["trainer", ADMIN])
def test_a_publisher_opens_all(port, token):
    assert set(port.verdicts(token).values()) == {"admitted"}


def test_it_downloads_nothing_that_its_operator_has_not_allowed(port):
    for name in ("EnsureModelDownloaded", "ListModelFiles", "StreamModelFiles"):
        request = GetMessageClass(port.calls[name].input_type)(model_name=MODEL)
        with pytest.raises(grpc.RpcError, match=f"may not fetch 'hf://{MODEL}'"):
            port.ask(name, request, ADMIN)


def test_a_stream_counts_as_a_wait(port, monkeypatch):
    monkeypatch.setattr("weightwire.coordinator.rpc.calls.MAX_WAITS", 0)
    streams = [name for name, call in port.calls.items() if call.server_streaming]
    assert streams
    for name in streams:
        with pytest.raises(grpc.RpcError, match="limit of 0 calls that wait"):
            port.ask(name, GetMessageClass(port.calls[name].input_type)(), ADMIN)
