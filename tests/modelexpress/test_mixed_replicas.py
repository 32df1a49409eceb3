"""Inference sources: stock to ours, and ours to stock."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import weightwire as ww
from tests.modelexpress.support.servers import Served
from tests.modelexpress.support.weights import Net, fingerprint, sha256_of
from tests.support.waiting import after_first_piece, eventually, free_port
from weightwire.integrations import modelexpress as mx

FIELDS = {"model_name": "Acme/Heron", "dtype": "float32"}
IDENTITY = mx.Identity(**FIELDS)
MODES = pytest.mark.parametrize("central", [False, True], ids=["from the peer", "central"])


def serving(peer, seed=1, name="source", **fields):
    worker_id = peer.call("serve", name, seed, **FIELDS | fields)
    eventually(lambda: worker_id in peer.call("ready", **FIELDS | fields))
    return worker_id


@MODES
def test_stock_to_ours_and_on_to_ours(stock_peers, server, connect, central):
    (source,) = stock_peers(server, MX_P2P_METADATA=str(int(not central)))
    worker_id, expected = serving(source), fingerprint(Net(1))

    first = mx.pull(connect(name="first"), IDENTITY, net := Net(2))
    assert fingerprint(net) == expected
    assert [(s.name, s.transport) for s in first.report.sources] == [(worker_id, "nixl")]
    assert first.report.wire_bytes == first.report.nbytes
    assert not first.report.checked and "unchecked" in str(first.report)

    second = mx.pull(connect(), IDENTITY, net := Net(3), serve=False)
    assert fingerprint(net) == expected
    assert [s.name for s in second.report.sources] == ["first"]
    assert not second.report.checked

    third = connect().pull(first.model, first.version, serve=False)
    assert sha256_of(third.tensors) == sha256_of(first.tensors)
    assert not third.report.checked
    assert not connect().versions("Acme/Heron")  # Post-processed tensors are no version of it.

    flat = mx.pull(connect(), IDENTITY).tensors
    assert sha256_of(flat) == sha256_of(first.tensors)
    assert flat["embed.weight"].shape == (1500 * 512,)


def test_a_source_that_takes_new_weights_in_place_is_read_again(stock_peers, server, connect):
    (source,) = stock_peers(server)
    serving(source)
    mx.pull(client := connect(), IDENTITY, net := Net(3))
    source.call("refit", "source", 2)
    mx.pull(connect(), IDENTITY, other := Net(3), serve=False)
    mx.pull(client, IDENTITY, net)
    assert fingerprint(net) == fingerprint(other) == fingerprint(Net(2))


def test_what_does_not_match_exactly_is_refused_unwritten(stock_peers, server, connect):
    (source,) = stock_peers(server)
    serving(source)
    client = connect()
    for message, change in {
        "destination lacks 'scale'": lambda named: named.pop("scale"),
        "source lacks 'extra'": lambda named: named.update(extra=torch.ones(1)),
        r"'steps' is int64\[4\]": lambda named: named.update(steps=torch.ones(4).long()),
        "'scale' is float16": lambda named: named.update(scale=named["scale"].half()),
        "lacks 'packed.__storage'": lambda named: named.update(packed=named["packed"].contiguous()),
        "source lacks 'head.weight'": lambda n: n.update({"head.weight": torch.ones(1500, 512)}),
    }.items():
        net = Net(2)
        change(named := {**net.state_dict(), "scale": net.scale})
        before = sha256_of(named)
        with pytest.raises(ww.LayoutMismatch, match=message):
            mx.pull(client, IDENTITY, named)
        assert sha256_of(named) == before
    assert source.call("drain", "source", 1), "a refused pull kept its lease"


def test_a_stock_source_waits_for_our_lease_and_its_end_fails_the_pull(
    stock_peers, server, connect
):
    (source,) = stock_peers(server)
    serving(source)

    def give_up_on_us():
        assert not source.call("drain", "source", 0.05)
        source.call("stop", "source")

    client = connect(buffer_bytes="1MiB")
    with after_first_piece(give_up_on_us), pytest.raises(ww.TransferFailed) as failure:
        mx.pull(client, IDENTITY, Net(2))
    assert failure.value.dirty


def test_the_next_source_is_read_from_the_start(stock_peers, server, connect):
    """They have one identity and different bytes, which must not be mixed."""
    first, second = stock_peers(server, 2)
    gone, left = serving(first, 1, "a"), serving(second, 2, "b")
    with after_first_piece(lambda: first.call("stop", "a")):
        holding = mx.pull(connect(buffer_bytes="1MiB"), IDENTITY, net := Net(3))
    assert fingerprint(net) == fingerprint(Net(2))
    assert [s.name for s in holding.report.sources] == [left]
    assert holding.report.fallbacks[0].startswith(f"{gone} was passed over")


@MODES
def test_ours_to_stock_across_a_restart(stock_peers, connect, central):
    with Served() as served:
        (reader,) = stock_peers(served.address)
        client = connect(served.address, lease=1, stall_timeout=1)
        # In another order, so that the other name of the tie comes first.
        holding = client.publish("heron", "1", dict(reversed(mx.tensors(Net(1)).items())))
        offering = mx.offer(holding, IDENTITY, model=Net(2), central=central)
        assert reader.call("ready", **FIELDS) == [offering.worker_id]
        served.restart()
        eventually(lambda: reader.call("ready", **FIELDS) == [offering.worker_id])
        assert reader.call("load", "reader", **FIELDS) == fingerprint(Net(1))
        reader.call("stop", "reader")
        holding.release()
        assert reader.call("ready", **FIELDS) == []


def test_a_replica_that_moved_over_serves_those_that_have_not(stock_peers, server, connect):
    (peer,) = stock_peers(server)
    serving(peer)
    mx.offer(mx.pull(connect(), IDENTITY, Net(2)), IDENTITY)
    peer.call("stop", "source")
    assert peer.call("load", "reader", **FIELDS) == fingerprint(Net(1))


def test_release_waits_for_a_stock_readers_lease(stock_peers, server, connect):
    (reader,) = stock_peers(server)
    holding = connect().publish("heron", "1", mx.tensors(net := Net(1)))
    offering = mx.offer(holding, IDENTITY, model=net)
    assert reader.call("lease", offering.address, IDENTITY.source_id) == 6
    with ThreadPoolExecutor(1) as pool:
        releasing = pool.submit(holding.release)
        eventually(lambda: reader.call("ready", **FIELDS) == [])
        assert offering._offering.readers == 1 and not releasing.done()
        reader.call("end_lease")
        releasing.result()


def test_a_reader_with_no_lease_never_gets_bytes_that_changed_after_release(
    stock_peers, server, connect
):
    (reader,) = stock_peers(server)
    client, tensors = connect(), {"w": torch.zeros(1 << 18)}
    ports = {"port": free_port(), "metadata_port": free_port()}
    for step in 1, 2:  # The second time it dials the same ports, so it must have seen them close.
        tensors["w"].fill_(step)
        with client.publish("heron", str(step), tensors) as holding:
            offering = mx.offer(holding, IDENTITY, model=tensors, **ports)
            reader.call("meet", offering.address, IDENTITY.source_id)
            assert reader.call("peek") == [step]
            (connection,) = connections_to(ports["metadata_port"])
        tensors["w"].fill_(-1)
        assert reader.call("peek") is None
        eventually(lambda kept=connection: kept not in files_of(reader.process.pid))


def connections_to(port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return [
        f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{port:04X}") and row[3] == "01"
    ]


def files_of(pid):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(str(link.readlink()))
    return found


def test_both_libraries_in_one_process_agree_on_every_field(stock_peers):
    (peer,) = stock_peers(None)
    for theirs, ours in peer.call("both_at_once"):
        assert theirs == ours and ours


def test_with_no_server_in_both_directions(stock_peers, connect, monkeypatch):
    service = f"127.0.0.1:{(port := free_port())}"
    variables = {"MX_METADATA_BACKEND": "k8s-service", "MX_K8S_SERVICE_PATTERN": service}
    (peer,) = stock_peers(None, **variables)
    alone = {"peers": f"127.0.0.1:{free_port()}", "host": "127.0.0.1"}

    holding = connect(None, **alone, stall_timeout=1).publish("heron", "1", mx.tensors(Net(1)))
    with mx.offer(holding, IDENTITY, model=Net(1), serverless=True, port=port):
        assert peer.call("load", "reader", **FIELDS) == fingerprint(Net(1))
        peer.call("stop", "reader")

    peer.call("serve", "source", 2, port, **FIELDS)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    mx.pull(connect(None, **alone), IDENTITY, net := Net(3))
    assert fingerprint(net) == fingerprint(Net(2))
    with pytest.raises(ww.Unavailable, match="FAILED_PRECONDITION"):
        mx.pull(connect(None, **alone), mx.Identity("another"), Net(3), timeout=0.3)
