"""What clients count. Each has a process of its own, since a process counts for all its clients."""

import pytest
import torch

import weightwire as ww
from tests.conftest import NOBODY
from tests.support import layouts
from tests.support.files import sha256_of, write_checkpoint
from tests.support.load import metrics_server
from tests.support.metrics import HOSTILE, Page, scrape
from tests.support.waiting import eventually, free_port, kill
from weightwire.transfer.metrics_port import render

SMALL = {"count": 4, "size": 50_000}


@pytest.fixture
def watched(spawn, server):
    def start(address=server, **settings):
        peer = spawn(address, metrics_port=(port := free_port()), **settings)
        peer.scrape = lambda: scrape(f"127.0.0.1:{port}")
        return peer

    return start


def test_both_ends_count_the_bytes_and_the_time_of_a_pull(watched, model, transport):
    with metrics_server() as engine:
        holder = watched(transport=transport, load_metrics_url=engine.url)
        reader, tensors = watched(transport=transport), layouts.plain(**SMALL)
        holder.call("publish", model, "plain", **SMALL)
        report = reader.call("pull", model, "1")
        eventually(lambda: ("weightwire_load_ratio",) in holder.scrape().series)
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    assert report["sha256"] == sha256_of(tensors)
    eventually(lambda: holder.scrape().by("served_bytes_total", "transport") == {transport: nbytes})
    eventually(lambda: holder.scrape()("readers") == 0)

    held, read = holder.scrape(), reader.scrape()
    assert read.by("received_bytes_total", "transport") == {transport: nbytes}
    assert held("received_bytes_total") == read("served_bytes_total") == 0
    assert held.by("operations_total", "operation") == {"publish": 1}
    assert read("operations_total") == read("operations_total", operation="pull", outcome="ok") == 1
    for stage, seconds in report["stages"].items():
        assert read("stage_seconds_total", operation="pull", stage=stage) == seconds
    assert read("operation_duration_seconds_sum") == pytest.approx(report["seconds"])
    for bound in (0.1, 1.0, 1000.0):
        assert read("operation_duration_seconds_bucket", le=str(bound)) == (
            report["seconds"] <= bound
        )
    assert len(read.samples) < 130  # The manual gives the number.
    assert read("fallbacks_total") == read("digest_failures_total") == 0
    assert (held("holdings"), held("held_bytes"), held("load_ratio")) == (1, nbytes, 0.25)
    holder.call("release")
    assert holder.scrape()("holdings") == holder.scrape()("held_bytes") == 0


def test_slices_and_deltas_count_as_what_crossed(connect, watched, model):
    """The holder is this process, so its counts are differences."""
    before = Page(render())("served_bytes_total")
    tensor = layouts.noise((600, 1000), torch.int32)
    trainer, reader = connect(), watched(transport="tcp")
    trainer.publish(model, "1", {"w": tensor}, delta=True)
    into, client = torch.zeros(600, 100, dtype=torch.int32), connect(transport="tcp")
    moved = reader.call("pull", model, "1", serve=False)["wire_bytes"]
    received = Page(render())("received_bytes_total")
    wanted = {"w": ww.Shard(into, (0, 0), tensor.shape)}
    first = client.pull(model, "1", wanted).report.wire_bytes
    tensor[5, 5] ^= 1
    trainer.publish(model, "2", {"w": tensor}, delta=True)
    second = client.pull(model, "2", wanted).report.wire_bytes
    assert torch.equal(into, tensor[:, :100])
    assert (moved, first) == (tensor.nbytes, into.nbytes)
    assert 0 < second < first / 10
    assert Page(render())("received_bytes_total") - received == first + second
    eventually(lambda: Page(render())("served_bytes_total") - before == moved + first + second)


def test_a_changed_tensor_counts_at_both_ends_and_a_garbled_read_at_one(watched, model):
    holder, reader = watched(), watched(transport="tcp")
    holder.call("publish", model, "plain", **SMALL)
    holder.call("change_a_byte")
    with pytest.raises(ww.WeightwireError, match="was changed"):
        reader.call("pull", model, "1")
    assert reader.scrape().by("digest_failures_total", "transport") == {"tcp": 1}
    assert reader.scrape().by("operations_total", "outcome") == {"failed": 1}
    assert (holder.scrape()("spoiled_holdings_total"), holder.scrape()("holdings")) == (1, 0)

    holder.call("publish", model, "plain", version="2", **SMALL)
    holder.call("garble_reads", "flip")
    assert "failed their check" in reader.call("pull", model, "2")["fallbacks"][0]
    assert reader.scrape()("digest_failures_total") == 2
    assert (holder.scrape()("spoiled_holdings_total"), holder.scrape()("holdings")) == (1, 1)


def test_a_damaged_archive_is_a_digest_failure(connect, watched, model, tmp_path):
    with connect(archive=tmp_path).publish(model, "1", layouts.plain(**SMALL)) as holding:
        holding.save()
    data = bytearray((path := next(tmp_path.rglob("*.safetensors"))).read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(ww.WeightwireError, match="are wrong"):
        (reader := watched(archive=str(tmp_path))).call("pull", model, "1")
    assert reader.scrape().by("digest_failures_total", "transport") == {"storage": 1}


@pytest.mark.own_transport
def test_each_fallback_has_its_reason(watched, model, tmp_path):
    def reasons(reader, *call):
        report = reader.call(*call, serve=False)
        counted = reader.scrape().by("fallbacks_total", "reason")
        assert bool(counted) == bool(report["fallbacks"])
        assert reader.scrape()("received_bytes_total") == report["wire_bytes"] > 0
        return counted

    folder = str(write_checkpoint(tmp_path, layouts.plain(**SMALL)))
    assert reasons(watched(), "load", folder) == {}  # Somebody has to be the first.
    assert reasons(watched(NOBODY), "load", folder) == {"no_coordinator": 1, "to_storage": 1}
    (holder := watched(transport="tcp")).call("load", folder)
    assert reasons(watched(), "load", folder) == {"to_tcp": 1}
    kill(holder)
    assert reasons(watched(), "load", folder) == {"source_failed": 1, "to_storage": 1}


def test_no_series_comes_of_a_model_a_version_or_a_peer(connect, server, model):
    def step(number):
        name = f"{model}{HOSTILE}{number}"
        connect(name=f"holder-{number}").publish(name, name, {name: torch.ones(3)})
        connect(name=f"reader-{number}").pull(name, name)
        with pytest.raises(ww.NotFound):
            connect().pull(name, "absent", timeout=0)

    step(0)
    known = Page(render()).series | {("weightwire_load_ratio",)}
    for number in range(1, 3):
        step(number)
    assert Page(render()).series <= known
    assert model.encode() not in render()
