"""What relays and stripes do with every kind of destination. The readers here are threads."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.devices import DEVICE_PAIRS, DEVICES, passing_tensors_on, torch_device
from tests.support.files import write_checkpoint
from tests.support.gate import Gate
from tests.support.layouts import assert_same_bytes, blank_like
from tests.support.waiting import eventually
from weightwire.protocol.peer_pb2 import Open
from weightwire.telemetry import progress_listener
from weightwire.transfer.origins.storage_source import StorageSource
from weightwire.transfer.serving.session import Session

SMALL = {"buffer_bytes": "4MiB", "timeout": 90}


@pytest.fixture
def start():
    """Start a verb on a thread, and return once it has received something."""

    def submit(verb, *arguments, device="cpu", wait=True):
        arrived = threading.Event()

        def run():
            progress_listener.set(lambda done, total: arrived.set())
            return verb(*arguments)

        with passing_tensors_on(device):
            pulling = pool.submit(run)
            eventually(lambda: not wait or arrived.is_set() or pulling.done(), 60)
        return pulling

    with ThreadPoolExecutor(8) as pool:
        yield submit


def shares(holding):
    report = holding.report
    parts = (Counter({s.name: s.nbytes / report.wire_bytes}) for s in report.sources)
    return sum(parts, Counter())


@pytest.mark.parametrize(("first", "second"), DEVICE_PAIRS)
def test_a_relay_passes_on_slices_that_it_is_still_gathering(
    connect, model, monkeypatch, start, transport, first, second
):
    whole = {name: layouts.noise((1500, 700), torch.int32, n) for n, name in enumerate("abc")}
    columns = {
        name: [ww.Shard(t[:, at : at + 350], (0, at), t.shape) for at in (0, 350)]
        for name, t in whole.items()
    }
    gate = Gate(monkeypatch, connect(**SMALL).publish(model, "1", columns), share=0.7)
    pulls, filled = [], []
    for name, device in (("relay", first), ("leaf", second)):
        into = blank_like(whole, torch_device(device))
        into["b"] = into["b"].view(700, 1500).T
        client = connect(name=name, transport=transport, **SMALL)
        pulls.append(start(client.pull, model, "1", into, device=device))
        filled.append(into)
    assert not pulls[0].done()
    gate.open()
    assert shares(pulls[1].result())["relay"] > 0.3
    pulls[0].result()
    for into in filled:
        assert_same_bytes(into, whole)


@pytest.mark.parametrize("device", DEVICES)
def test_one_reader_draws_on_several_sources(connect, model, monkeypatch, start, transport, device):
    """Each source keeps back its pieces until all have been asked for one."""
    weights, everyone = layouts.plain(), threading.Barrier(3, timeout=60)
    for name in "abc":
        client = connect(name=name)
        client.publish(model, "1", weights)
        way, first = client._node.transports[transport], threading.Lock()

        def send(*arguments, send=way.send, first=first):
            if first.acquire(blocking=False):
                everyone.wait()
            send(*arguments)

        way.send = send
    into = blank_like(weights, torch_device(device))
    with passing_tensors_on(device):
        holding = connect(transport=transport, stall_timeout=60).pull(model, "1", into)
    assert_same_bytes(into, weights)
    assert shares(holding).keys() == set("abc")
    assert holding.report.wire_bytes == holding.report.nbytes


@pytest.mark.own_transport
def test_a_source_with_a_limited_upload_does_less(connect, model):
    connect(name="limited", max_upload_rate="1MB/s").publish(model, "1", layouts.plain())
    connect(name="free").publish(model, "1", layouts.plain())
    holding = connect(transport="tcp").pull(model, "1")
    assert_same_bytes(holding.tensors, layouts.plain())
    assert shares(holding)["limited"] < 0.25


@pytest.mark.parametrize("differ", [False, True])
def test_a_relay_vouches_for_a_tie_only_once_it_has_checked_it(
    connect, model, monkeypatch, start, differ
):
    """Both tie two tensors that the version does not. The first is slow to compare them."""
    weights = layouts.plain(count=4)
    weights["w1"] = weights["w1" if differ else "w0"].clone()
    connect().publish(model, "1", weights)
    go_on, asked = threading.Event(), threading.Event()

    def digest(*arguments, digest=Session._digest):
        asked.set()
        assert go_on.wait(60)
        digest(*arguments)

    monkeypatch.setattr(Session, "_digest", digest)
    clients, pulls = [connect(stall_timeout=60) for _ in range(2)], []
    for client in clients:
        into = blank_like(weights)
        into["w1"] = into["w0"]
        pulls.append(start(client.pull, model, "1", into, wait=False))
        assert asked.wait(60)
    eventually(lambda: any(offer.pulls for offer in clients[0]._node._offers.values()))
    go_on.set()
    for pulling in pulls:
        with pytest.raises(ww.LayoutMismatch, match="share memory") if differ else nullcontext():
            assert_same_bytes(pulling.result().tensors, weights)


def test_nothing_is_written_on_the_word_of_a_relay_that_has_no_source(connect, model, start):
    weights = layouts.plain(count=2)
    with connect().publish(model, "1", weights):
        connect().pull(model, "1", blank_like({"w0": weights["w0"]}))
    relay, into = connect(), blank_like(weights)
    waiting = start(relay.pull, model, "1", blank_like(weights), wait=False)
    eventually(lambda: relay._node._offers)
    with pytest.raises(ww.Unavailable, match="only part"):
        connect(stall_timeout=0.2, timeout=1).pull(model, "1", into)
    assert layouts.untouched(into)
    connect().publish(model, "1", weights)
    assert_same_bytes(waiting.result().tensors, weights)


def test_a_follower_waits_without_the_buffers_that_its_relay_needs(
    connect, model, monkeypatch, start
):
    gate = Gate(monkeypatch, connect(**SMALL).publish(model, "1", layouts.plain()))
    clients, pulls, waits = [connect(**SMALL) for _ in range(2)], [], []
    for client in clients:
        into = {name: torch.empty(len(t), 2)[:, 0] for name, t in layouts.plain().items()}
        pulls.append(start(client.pull, model, "1", into))
    (offer,) = clients[0]._node._offers.values()

    def wait_for(*arguments, wait_for=offer.relay.wait_for):
        if not (verified := wait_for(*arguments)):
            waits.append(len(clients[1]._node.pool._lent))
        return verified

    offer.relay.wait_for = wait_for
    eventually(lambda: waits[-4:] == 4 * [0])
    gate.open()
    assert_same_bytes(pulls[1].result().tensors, layouts.plain())


def test_a_relay_whose_pull_fails_stops_serving_before_it_returns(
    connect, model, monkeypatch, start
):
    gate = Gate(monkeypatch, connect(name="source", **SMALL).publish(model, "1", layouts.plain()))
    relay, fail = connect(name="relay", **SMALL), threading.Event()

    def pull_until_told():
        tell = progress_listener.get()

        def listener(done, total):
            tell(done, total)
            if fail.is_set():
                raise OSError("the disk is on fire")

        progress_listener.set(listener)
        relay.pull(model, "1", blank_like(layouts.plain()))

    failing = start(pull_until_told)
    leaf = start(connect(**SMALL).pull, model, "1", blank_like(layouts.plain()))
    fail.set()
    gate.open()
    with pytest.raises(ww.TransferFailed, match="on fire"):
        failing.result()
    assert not relay._node._offers
    assert_same_bytes(leaf.result().tensors, layouts.plain())
    assert shares(leaf.result()).keys() == {"relay", "source"}
    assert not relay._node.directory.list(model, 5)[0].readers


def test_a_relay_with_nothing_to_send_is_dropped_after_stall_timeout(connect, model, start):
    """It cannot start, for it must first release what it held, and a reader of that is stuck."""
    trainer, relay, into = (
        connect(name="source"),
        connect(name="relay"),
        blank_like(layouts.plain()),
    )
    for seed in (0, 1):
        trainer.publish(model, str(seed), layouts.plain(seed))
    relay.pull(model, "0", into)._offer._pulls[stuck := object()] = Open()
    (old,) = relay._node._offers.values()
    waiting = start(relay.pull, model, "1", into, wait=False)
    eventually(lambda: not old.admitting)
    holding = connect(stall_timeout=1, timeout=600).pull(model, "1", blank_like(into))
    assert_same_bytes(holding.tensors, layouts.plain(1))
    assert "had nothing to send for 1 s" in holding.report.fallbacks[0]
    old.leave(stuck)
    assert_same_bytes(waiting.result().tensors, layouts.plain(1))


@pytest.mark.parametrize(
    ("fault", "why"), [("hangs", "silent"), ("has no buffer", "nothing to send")]
)
def test_a_source_that_heartbeats_but_sends_nothing_is_dropped(
    connect, model, transport, fault, why
):
    weights, go_on = {"w": layouts.noise((2000, 1000)).T}, threading.Event()
    borrowed = ExitStack()
    for name in ("near", "far"):
        (client := connect(name=name, topology=f"rack={name}")).publish(model, "1", weights)
        if name == "near" and fault == "hangs":
            client._node.transports[transport].send = lambda *arguments: go_on.wait(120)
        elif name == "near":
            pool = client._node.serving_pool
            for _ in range(pool.slots):
                borrowed.enter_context(pool.borrow(pinned=False))
    reader = connect(topology="rack=near", transport=transport, stall_timeout=0.5, timeout=600)
    holding = reader.pull(model, "1")
    go_on.set()
    borrowed.close()
    assert_same_bytes(holding.tensors, weights)
    assert shares(holding).keys() == {"far"}
    assert f"{why} for 0.5 s" in holding.report.fallbacks[0]


def test_replicas_that_load_together_read_storage_once(connect, tmp_path, monkeypatch, start):
    folder, go_on = write_checkpoint(tmp_path, layouts.plain()), threading.Event()

    def read(source, blocks, *rest, read=StorageSource.read):
        assert blocks.stop <= 32 or go_on.wait(60)
        return read(source, blocks, *rest)

    monkeypatch.setattr(StorageSource, "read", read)
    loads = [start(connect(name=name, **SMALL).load, folder) for name in "abc"]
    go_on.set()
    assert [shares(load.result()).most_common(1)[0][0] for load in loads] == ["storage", "a", "b"]
    assert not any("storage" in shares(load.result()) for load in loads[1:])
    assert_same_bytes(loads[-1].result().tensors, layouts.plain())
