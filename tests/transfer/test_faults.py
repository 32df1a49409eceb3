"""Sources that lie, die or fall silent, on every transport."""

import gc
import os
import signal
import time
import weakref

import numpy as np
import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.devices import DEVICES, passing_tensors_on, torch_device
from tests.support.files import write_checkpoint
from tests.support.layouts import assert_same_bytes, blank_like, untouched
from tests.support.waiting import (
    after_first_piece,
    eventually,
    free_port,
    is_stopped,
    kill,
    pause,
)

QUICK = {"timeout": 2, "stall_timeout": 1, "buffer_bytes": "2MiB"}


@pytest.fixture
def seeded(spawn, server, transport, tmp_path):
    """Start holders of one version. Its files are gone by the time of any pull."""

    def start(count=1, seed=0, **settings):
        folder = write_checkpoint(tmp_path / "checkpoint", layouts.plain(seed))
        holders = [spawn(server, transport=transport, **settings) for _ in range(count)]
        names = [holder.call("load", str(folder)) for holder in holders]
        (folder / "model.safetensors").unlink()
        return (names[0]["model"], names[0]["version"]), *holders

    return start


@pytest.mark.parametrize("device", DEVICES)
def test_changed_bytes_are_refused_and_their_holder_withdraws(seeded, connect, transport, device):
    name, holder = seeded()
    holder.call("change_a_byte")
    client, into = connect(transport=transport), blank_like(layouts.plain(), torch_device(device))
    with (
        passing_tensors_on(device),
        pytest.raises(ww.TransferFailed, match="'w9' was changed") as caught,
    ):
        client.pull(*name, into)
    assert caught.value.dirty
    assert client.versions(name[0])[0].holders == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sliced", [False, True])
def test_a_change_in_the_publishers_tensor_is_caught(connect, model, transport, device, sliced):
    tensor = layouts.noise((1000, 500), torch.int32).to(torch_device(device))
    into = torch.zeros_like(tensor)
    with passing_tensors_on(device):
        connect().publish(model, "1", {"w": tensor})
        tensor[700, 3] ^= 1
        wanted = ww.Shard(into[:, :100], (0, 0), tensor.shape) if sliced else into
        with pytest.raises(ww.TransferFailed, match="'w' was changed"):
            connect(transport=transport).pull(model, "1", {"w": wanted})


def test_a_bit_flipped_on_the_way_is_refused(seeded, connect, transport):
    name, holder = seeded()
    holder.call("garble_reads", "flip")
    client, into = connect(transport=transport), blank_like(layouts.plain())
    if transport == "tcp":  # The piece is read again.
        assert "failed their check" in client.pull(*name, into, serve=False).report.fallbacks[0]
        assert_same_bytes(into, layouts.plain())
    else:
        with pytest.raises(ww.TransferFailed, match="failed their check"):
            client.pull(*name, into)
    assert client.versions(name[0])[0].holders == 1


def test_short_reads_are_refused(seeded, connect, transport):
    name, holder = seeded()
    holder.call("garble_reads", "short")
    with pytest.raises(ww.TransferFailed, match=r"silent|other lengths"):
        connect(transport=transport, **QUICK).pull(*name, blank_like(layouts.plain()))


@pytest.mark.parametrize("fault", [kill, pause])
def test_a_source_lost_in_mid_pull_is_an_error_that_names_it(seeded, connect, transport, fault):
    name, holder = seeded(name="the-holder")
    client, into = connect(transport=transport, **QUICK), blank_like(layouts.plain())
    with (
        after_first_piece(lambda: fault(holder)),
        pytest.raises(
            ww.TransferFailed, match=r"the-holder at 127\.0\.0\.1.*partly written"
        ) as caught,
    ):
        client.pull(*name, into)
    assert caught.value.dirty


@pytest.mark.parametrize("fault", [kill, pause])
def test_a_source_lost_before_the_pull_leaves_the_destination_alone(
    seeded, connect, transport, fault
):
    name, holder = seeded(name="the-holder")
    fault(holder)
    into = blank_like(layouts.plain())
    with pytest.raises(ww.Unavailable, match="the-holder"):
        connect(transport=transport, **QUICK).pull(*name, into)
    assert untouched(into)


def test_a_source_restarted_on_its_port_with_other_weights_is_a_stranger(
    seeded, connect, transport
):
    port = free_port()
    name, holder = seeded(port=port)
    kill(holder)
    seeded(seed=1, port=port)
    into = blank_like(layouts.plain())
    with pytest.raises(ww.Unavailable, match=r"another process|cannot be dialled"):
        connect(transport=transport, **QUICK).pull(*name, into)
    assert untouched(into)


@pytest.mark.parametrize("fault", [kill, pause])
def test_a_reader_carries_on_from_another_source(seeded, connect, transport, fault):
    name, *holders = seeded(count=2)
    lost, survivor = (holder.call("address") for holder in holders)
    client, into = connect(transport=transport, **QUICK), blank_like(layouts.plain())

    def strike():
        eventually(lambda: all(holder.call("readers") for holder in holders))
        fault(holders[0])

    with after_first_piece(strike):
        report = client.pull(*name, into).report
    assert_same_bytes(into, layouts.plain())
    assert survivor in {source.address for source in report.sources}
    assert report.wire_bytes == report.nbytes, "pieces that were checked were fetched again"
    assert lost in report.fallbacks[0]


@pytest.mark.own_transport
def test_nothing_writes_after_a_stalled_nixl_read_has_failed(spawn, server, tmp_path):
    """Over UCX's TCP a read needs its source to run, so one that wakes up late would land late."""
    folder = write_checkpoint(tmp_path, layouts.plain(count=1))
    env = {"UCX_TLS": "tcp"}
    holder, reader = (spawn(server, env=env, transport="nixl", **QUICK) for _ in range(2))
    loaded = holder.call("load", str(folder))
    (folder / "model.safetensors").unlink()
    error = reader.call(
        "pull_while_pausing", loaded["model"], loaded["version"], holder.process.pid
    )
    assert "0 of 1 sources answered" in error
    holder.process.send_signal(signal.SIGCONT)
    time.sleep(1)
    assert reader.call("destination_is_untouched")


def test_ctrl_c_stops_every_lane_before_it_surfaces(seeded, connect, transport):
    name, holder = seeded()
    into = blank_like(layouts.plain())

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)

    client = connect(transport=transport, **QUICK)
    with after_first_piece(interrupt), pytest.raises(KeyboardInterrupt):
        client.pull(*name, into)
    as_it_was = {name: tensor.clone() for name, tensor in into.items()}
    eventually(lambda: not holder.call("readers"))
    assert_same_bytes(into, as_it_was)
    client.pull(*name, into)
    assert_same_bytes(into, layouts.plain())


def test_a_freed_storage_withdraws_its_holder_and_kills_nobody(connect, model):
    tensor = torch.ones(2000, 5000)
    into = {"w": torch.empty(5000, 2000)}  # Now, or it might get the very memory that is freed.
    connect().publish(model, "1", {"w": tensor.T})
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ww.TransferFailed, match="storage was freed") as caught:
        connect().pull(model, "1", into)
    assert not caught.value.dirty


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_holder_of_freed_contiguous_memory_withdraws_too(connect, model, transport):
    tensor, client = torch.ones(20_000_000), connect(transport=transport, timeout=300)
    client.publish(model, "1", {"w": tensor})
    into = {"w": torch.empty_like(tensor)}
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ww.TransferFailed, match="storage was freed"):
        client.pull(model, "1", into)
    eventually(lambda: client.versions(model)[0].holders == 0)


@pytest.mark.own_transport
def test_blocks_that_a_failed_slice_overwrote_are_fetched_again(connect, model):
    whole = layouts.noise((4000, 500), torch.int32)
    halves = [ww.Shard(whole[:, at : at + 250].clone(), (0, at), whole.shape) for at in (0, 250)]
    client, into = connect(buffer_bytes="2MiB"), torch.zeros_like(whole)
    with connect().publish(model, "1", {"w": whole.clone()}):
        client.pull(model, "1", {"w": into})
        spare = connect().pull(model, "1", {"w": torch.empty_like(whole)}, serve=False).tensors
        sliced = connect()
        sliced.pull(model, "1", {"w": halves})
    into[-1, -1] ^= 1  # So that all but the last block count as done.
    local = sliced._node.transports["local"]

    def send_wrong_bytes(channel, data, window, send=local.send):
        window.runs = np.add(window.runs, (4, 0))
        send(channel, data, window)
        connect().publish(model, "1", spare)

    local.send = send_wrong_bytes
    sliced._node.transports["tcp"].send = lambda channel, *rest: channel.abort()
    report = client.pull(model, "1", {"w": into}).report
    assert "failed their check" in report.fallbacks[0]
    assert torch.equal(into, whole)


@pytest.mark.own_transport
def test_a_reader_that_was_cut_off_cannot_crash_its_holder(spawn, server, model):
    """Over UCX's TCP the holder's own thread does the read, from memory that may have gone."""
    holder, reader = (spawn(server, env={"UCX_TLS": "tcp"}, transport="nixl") for _ in range(2))
    holder.call("publish", model, "plain", count=1, size=10_000_000)
    reader.begin("pull_after_pausing_itself", model, "1")
    eventually(lambda: is_stopped(reader))
    holder.call("release", timeout=0)
    reader.process.send_signal(signal.SIGCONT)
    with pytest.raises(ww.TransferFailed):
        reader.result()
    assert holder.call("address")


def test_a_failover_leaves_nothing_for_the_garbage_collector(spawn, server, connect, model):
    """A model's memory must go when its owner lets go, not some time later."""
    holder = spawn(server)
    holder.call("publish", model, "plain")

    def replace_the_holder():
        connect().publish(model, "1", layouts.plain())
        kill(holder)

    gc.disable()
    try:
        with after_first_piece(replace_the_holder):
            holding = connect(**QUICK | {"timeout": 20}).pull(model, "1")
        assert holding.report.fallbacks
        memory = weakref.ref(holding._offer.memory)
        holding.release()
        del holding
        eventually(lambda: memory() is None)
    finally:
        gc.enable()
