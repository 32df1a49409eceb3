"""Readers that relay to each other, each in a process of its own."""

import os
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.files import sha256_of
from tests.support.gate import Gate
from tests.support.waiting import eventually, free_port, kill, pause

WEIGHTS = layouts.plain()
NBYTES = sum(tensor.nbytes for tensor in WEIGHTS.values())
SHA256 = sha256_of(WEIGHTS)
# Small buffers mean small pieces, so that a gate stops everybody at the same block.
SETTINGS = {"timeout": 90, "stall_timeout": 2, "buffer_bytes": "4MiB"}
SETTINGS["transport"] = os.environ.get("WEIGHTWIRE_TRANSPORT", "tcp")


def bytes_by_source(report):
    """Once the result has been found exact, and to have travelled only once."""
    assert report["sha256"] == SHA256
    assert report["wire_bytes"] == NBYTES
    return sum((Counter({s["name"]: s["nbytes"]}) for s in report["sources"]), Counter())


def main_source(reader):
    return bytes_by_source(reader.call("finish_pull")).most_common(1)[0][0]


@pytest.fixture
def readers(spawn_many, server):
    def start(*names, at=server, **settings):
        each = [{"name": name, **SETTINGS, **settings} for name in names]
        return dict(zip(names, spawn_many(at, each), strict=True))

    return start


@pytest.fixture
def gated(connect, server, model, monkeypatch):
    def publish(at=server, share=0.5, **settings):
        own = {"name": "source", "transport": "auto", "max_upload_rate": "64MB"}
        client = connect(at, **SETTINGS | own | settings)
        return Gate(monkeypatch, client.publish(model, "1", WEIGHTS), share)

    return publish


def join_in_turn(model, *readers):
    """Each is left at the gate, with half of the model."""
    for reader in readers:
        reader.call("start_pull", model, "1")
        eventually(lambda reader=reader: reader.call("progress") == NBYTES // 2, 60)


def test_readers_serve_while_they_read(readers, gated, model, transport):
    gate, chain = gated(), readers("a", "b", "c", transport=transport)
    join_in_turn(model, *chain.values())
    gate.open()
    for reader, relay in zip(chain.values(), ("source", "a", "b"), strict=True):
        report = reader.call("finish_pull")
        assert bytes_by_source(report)[relay] >= NBYTES / 4
        assert {source["transport"] for source in report["sources"]} == {transport}


@pytest.mark.parametrize("fault", [kill, pause])
@pytest.mark.parametrize(
    ("victim", "way"),
    [
        *((victim, SETTINGS["transport"]) for victim in ("head", "middle", "leaf")),
        pytest.param("middle", "local", marks=pytest.mark.own_transport),
    ],
)
def test_the_survivors_finish_exact_and_keep_what_they_had(
    readers, gated, model, way, victim, fault
):
    gate, chain = gated(), readers("head", "middle", "leaf", transport=way)
    join_in_turn(model, *chain.values())
    fault(lost := chain.pop(victim))
    gate.open()
    for reader, heir in zip(chain.values(), ("source", *chain), strict=False):
        report = reader.call("finish_pull")
        # One that is paused just after trying the source has shown its readers that way round.
        went_round = fault is pause and any("lagged" in why for why in report["fallbacks"])
        assert bytes_by_source(report).keys() & ({heir, "source"} if went_round else {heir})
    kill(lost)


@pytest.mark.parametrize("fate", ["killed", "paused", "restarted empty"])
def test_a_swarm_outlives_its_coordinator_even_through_a_death(spawn, readers, gated, model, fate):
    address = f"127.0.0.1:{free_port()}"
    coordinator = spawn(address)
    coordinator.call("serve", address, lease=2)
    gate, chain = gated(address), readers("a", "b", "c", "late", at=address, stall_timeout=1)
    late = chain.pop("late")
    join_in_turn(model, *chain.values())
    (pause if fate == "paused" else kill)(coordinator)
    kill(chain.pop("b"))
    if fate == "restarted empty":
        with ww.serve(address, lease=2), ww.connect(address) as client:
            listed = client._node.directory.list
            eventually(lambda: [len(v.readers) for v in listed(model, 5)] == [2])
            join_in_turn(model, late)
            gate.open()
            assert "c" in bytes_by_source(late.call("finish_pull"))
    gate.open()
    assert main_source(chain["a"]) == "source"
    assert "a" in bytes_by_source(chain["c"].call("finish_pull"))
    kill(coordinator)


@pytest.mark.own_transport
def test_when_the_only_source_dies_everybody_is_told(spawn, server, readers, model):
    source = spawn(server, name="source", max_upload_rate="4MB")
    source.call("publish", model, "plain")
    chain = readers("a", "b", timeout=3)
    for reader in chain.values():
        reader.call("start_pull", model, "1")
        eventually(lambda reader=reader: reader.call("progress"))
    kill(source)
    for reader in chain.values():
        with pytest.raises(ww.TransferFailed, match=r"source at 127\.0\.0\.1.*partly written"):
            reader.call("finish_pull")


def test_a_relay_that_heartbeats_but_sends_nothing_is_dropped(readers, gated, connect, model):
    gate, chain = gated(), readers("wedged", "b", stall_timeout=1)
    chain["wedged"].call("start_pull", model, "1", seconds_per_piece=600)
    eventually(lambda: chain["wedged"].call("progress"))
    chain["b"].call("start_pull", model, "1")
    eventually(lambda: chain["b"].call("progress") == NBYTES // 2)
    (version,) = connect()._node.directory.list(model, 5)
    assert "wedged" in {reader.name for reader in version.readers}
    gate.open()
    assert main_source(chain["b"]) == "source"
    chain["wedged"].call("hurry")
    assert main_source(chain["wedged"]) == "source"


def test_a_corrupting_relay_poisons_nobody_and_is_told(readers, gated, model, transport):
    gate, chain = gated(), readers("bad", "b", "c", transport=transport)
    join_in_turn(model, chain["bad"])
    chain["bad"].call("spoil_first_block")
    join_in_turn(model, chain["b"], chain["c"])
    gate.open()
    report = chain["b"].call("finish_pull")
    assert bytes_by_source(report)["source"] >= NBYTES / 2
    assert "'w0' was changed" in report["fallbacks"][0]
    assert "b" in bytes_by_source(chain["c"].call("finish_pull"))
    with pytest.raises(ww.TransferFailed, match="'w0' was changed"):
        chain["bad"].call("finish_pull")


@pytest.mark.parametrize("slow_at", ["reading", "serving"])
@pytest.mark.own_transport
def test_one_very_slow_reader_holds_up_nobody(readers, connect, model, slow_at):
    """Alone, the slow one would take half a minute. No timeout may be what helps."""
    patient = {"stall_timeout": 90, "timeout": 90}
    connect(name="source", **patient).publish(model, "1", WEIGHTS)
    (slow,) = readers("slow", max_upload_rate="1MB", **patient).values()
    rest = readers("b", "c", **patient)
    slow.call("start_pull", model, "1", seconds_per_piece=0.5 if slow_at == "reading" else 600)
    eventually(lambda: slow.call("progress"))
    for reader in rest.values():
        reader.call("start_pull", model, "1")
    for reader in rest.values():
        report = reader.call("finish_pull")
        assert bytes_by_source(report)["slow"] < NBYTES / 2
        assert all("lagged" in why for why in report["fallbacks"])
    assert slow.call("progress") < NBYTES
    slow.call("hurry")
    assert main_source(slow) == "source"


@pytest.mark.own_transport
def test_sixteen_readers_at_once_on_default_ports_and_a_late_one(
    spawn_many, server, connect, model
):
    connect(name="source", max_upload_rate="16MB").publish(model, "1", WEIGHTS)
    *burst, late = spawn_many(server, 17 * [{"transport": "tcp", "timeout": 90}])
    for reader in burst:
        reader.begin("start_pull", model, "1")
    for reader in burst:
        reader.result()
    eventually(lambda: max(reader.call("progress") for reader in burst) > NBYTES / 2, 60)
    late.call("start_pull", model, "1")
    served = sum((bytes_by_source(r.call("finish_pull")) for r in (*burst, late)), Counter())
    assert served["source"] < 3 * NBYTES


# Only `tcp` obeys `max_upload_rate`. With no such limit, a relay that waits for a core is bypassed.
@pytest.mark.own_transport
def test_one_copy_enters_the_other_rack_though_its_readers_came_first(
    spawn_many, server, connect, gated, model
):
    gate, source = gated(share=0, name="a0", topology="rack=a", max_upload_rate="32MB"), connect()
    names = ["b1", "a1", "b2", "a2"]
    each = [{"name": name, "topology": f"rack={name[0]}", **SETTINGS} for name in names]
    fleet = dict(zip(names, spawn_many(server, each), strict=True))

    def listed():
        return source._node.directory.list(model, 5)[0].readers

    for count, reader in enumerate(fleet.values(), 1):
        reader.call("start_pull", model, "1")
        eventually(lambda count=count: len(listed()) == count)
    eventually(lambda: [fleet[name].call("followers") for name in names] == [1, 1, 0, 1])
    gate.open()
    sources = {name: main_source(reader) for name, reader in fleet.items()}
    assert sources == {"a1": "a0", "a2": "a1", "b1": "a2", "b2": "b1"}


@pytest.fixture
def metrics():
    """URLs of engines whose KV caches are as full as their paths say."""

    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"vllm:kv_cache_usage_perc {self.path[1:]}\n".encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as engine:
        threading.Thread(target=engine.serve_forever, args=(0.05,)).start()
        yield lambda load: f"http://127.0.0.1:{engine.server_port}/{load}"
        engine.shutdown()


def test_a_reader_prefers_an_idle_source_and_its_own_rack(spawn_many, connect, model, metrics):
    places = {"busy": ("r1", 0.9), "idle": ("r1", 0), "far": ("r2", 0)}
    with ww.serve(lease=2) as coordinator, ww.connect(coordinator.address) as client:
        each = [
            {"name": name, "topology": {"rack": rack, "host": name}, "load_metrics_url": metrics(x)}
            for name, (rack, x) in places.items()
        ]
        holders = dict(zip(places, spawn_many(coordinator.address, each), strict=True))
        with client.publish(model, "1", WEIGHTS):
            for holder in holders.values():
                holder.call("pull", model, "1")

        def loads():
            (version,) = client._node.directory.list(model, 5)
            return {h.name: h.load for h in version.holders if h.HasField("load")}

        def chosen(rack, selector="balanced"):
            reader = connect(coordinator.address, topology=f"rack={rack},host=x", selector=selector)
            return {source.name for source in reader.pull(model, "1", serve=False).report.sources}

        eventually(lambda: loads() == {name: load for name, (_, load) in places.items()})
        assert (chosen("r1"), chosen("r2")) == ({"idle"}, {"far"})
        holders["idle"].call("release")
        assert (chosen("r1"), chosen("r1", "topology_aware")) == ({"far"}, {"busy"})
        for holder in holders.values():
            holder.close()
