"""The life of a holding: who serves, for how long, and from which memory."""

import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.devices import DEVICES, passing_tensors_on, torch_device
from tests.support.files import write_checkpoint
from tests.support.layouts import assert_same_bytes, blank_like
from tests.support.waiting import after_first_piece, eventually


def holders(client, model):
    return {info.version: info.holders for info in client.versions(model)}


@pytest.mark.parametrize("device", DEVICES)
def test_a_finished_reader_is_a_source(connect, model, transport, device):
    with connect().publish(model, "1", layouts.tied()), passing_tensors_on(device):
        connect().pull(model, "1", blank_like(layouts.tied(), torch_device(device)))
    assert_same_bytes(connect(transport=transport).pull(model, "1").tensors, layouts.tied())


def test_partial_holders_serve_together_and_a_gap_is_refused(connect, model):
    whole = layouts.plain(count=3, size=1000)
    client, into = connect(), blank_like(whole)
    with client.publish(model, "1", whole):
        connect().pull(model, "1", blank_like({"w0": whole["w0"], "w1": whole["w1"]}))
        halves = [ww.Shard(torch.empty(500), (at,), (1000,)) for at in (500, 0)]
        last = connect().pull(model, "1", {"w2": halves})
    assert len(client.describe(model, "1").tensors) == 3
    pulled = client.pull(model, "1", serve=False)
    assert_same_bytes(pulled.tensors, whole)
    assert len(pulled.report.sources) == 2
    last.release()
    with pytest.raises(ww.Unavailable, match="only part"):
        client.pull(model, "1", into, timeout=0.2)
    assert layouts.untouched(into)


def test_published_shards_must_tile_their_tensor(connect, model):
    whole = layouts.noise((6, 4))
    top, bottom = ww.Shard(whole[:2], (0, 0), (6, 4)), ww.Shard(whole[2:], (2, 0), (6, 4))
    again = ww.Shard(whole[2:].clone(), (2, 0), (6, 4))
    for shards, fault in (([top], "gap"), ([top, bottom, again], "overlap")):
        with pytest.raises(ww.InvalidInput, match=rf"'w'\[2:6, 0:4\]: pass shards with no {fault}"):
            connect().publish(model, "1", {"w": shards})
    connect().publish(model, "1", {"w": [bottom, top, bottom]})
    assert_same_bytes(connect().pull(model, "1").tensors, {"w": whole})


def test_serve_false_serves_nothing(connect, model):
    connect().publish(model, "1", layouts.tied())
    reader = connect()
    reader.pull(model, "1", serve=False)
    assert holders(reader, model) == {"1": 1}
    assert reader._node._serving is None


def test_tensors_live_until_release_and_no_longer(connect, model, transport):
    client, tensors = connect(transport=transport), layouts.plain(count=1)
    storage = weakref.ref(tensors["w0"].untyped_storage())
    client.publish(model, "1", tensors)
    tensors["w0"].data = torch.zeros(1)
    del tensors
    gc.collect()
    assert_same_bytes(client.pull(model, "1", serve=False).tensors, layouts.plain(count=1))
    client.close()
    eventually(lambda: gc.collect() is not None and storage() is None)


def test_pulling_over_held_memory_releases_it_in_every_client(connect, model):
    trainer, first, second = connect(), connect(), connect()
    for seed in (1, 2):
        trainer.publish(model, str(seed), layouts.plain(seed, count=2))
    into = blank_like(layouts.plain(count=2))
    first.pull(model, "1", into)
    first.publish(model, "view", {"part": into["w1"][10:20]})
    with pytest.raises(ww.LayoutMismatch):
        second.pull(model, "2", into | {"extra": torch.ones(1)})
    assert holders(trainer, model) == {"1": 2, "2": 1, "view": 1}
    second.pull(model, "2", into)
    assert holders(trainer, model) == {"1": 1, "2": 2, "view": 0}


def test_interleaved_views_do_not_release_each_other(connect, model):
    client, fused = connect(), torch.zeros(8, 6)
    client.publish(model, "left", {"w": fused[:, :3]})
    client.publish(model, "new", {"w": torch.ones(8, 3)})
    client.pull(model, "new", {"w": fused[:, 3:]})
    assert holders(client, model) == {"left": 1, "new": 2}


def test_pulling_what_is_there_moves_only_what_has_changed(connect, model):
    client, into = connect(), blank_like(layouts.plain(count=2))
    with connect().publish(model, "1", layouts.plain(count=2)):
        client.pull(model, "1", into)
        into["w1"].view(torch.int32)[0] ^= 1
        assert client.pull(model, "1", into).report.wire_bytes == 512 << 10
    assert client.pull(model, "1", into).report.wire_bytes == 0
    assert_same_bytes(into, layouts.plain(count=2))
    assert holders(client, model) == {"1": 1}


def test_a_pull_never_reads_from_memory_that_it_overwrites(connect, model):
    client, tensors = connect(), layouts.plain(count=2, size=10)
    client.publish(model, "1", tensors)
    with pytest.raises(ww.Unavailable, match="would overwrite"):
        client.pull(model, "1", {"w0": tensors["w1"], "w1": tensors["w0"]}, timeout=0)
    assert_same_bytes(tensors, layouts.plain(count=2, size=10))


def test_two_pulls_into_one_destination_conflict(connect, model):
    client, into = connect(buffer_bytes="2MiB"), blank_like(layouts.plain())
    for seed in (0, 1):
        client.publish(model, str(seed), layouts.plain(seed))

    def pull_too():
        with pytest.raises(ww.Conflict, match="Another pull"):
            client.pull(model, "1", into)

    with after_first_piece(pull_too):
        client.pull(model, "0", into)
    assert_same_bytes(into, layouts.plain(0))


def test_release_turns_new_readers_away_and_waits_for_those_under_way(connect, model, transport):
    holding = connect(transport=transport).publish(model, "1", layouts.plain())
    reader, releasing = connect(transport=transport, buffer_bytes="2MiB"), []

    def release():
        releasing.append(pool.submit(holding.release))
        eventually(lambda: holders(reader, model) == {"1": 0})
        assert not releasing[0].done()

    with ThreadPoolExecutor() as pool, after_first_piece(release):
        assert_same_bytes(reader.pull(model, "1").tensors, layouts.plain())
        releasing[0].result(10)


def test_a_stuck_reader_delays_release_by_its_timeout_and_gets_no_new_bytes(
    connect, model, transport
):
    tensors = layouts.plain()
    holding = connect(transport=transport).publish(model, "1", tensors)

    def step():
        holding.release(timeout=0.1)
        for tensor in tensors.values():
            tensor.zero_()

    with after_first_piece(step), pytest.raises(ww.TransferFailed):
        connect(transport=transport, buffer_bytes="2MiB").pull(model, "1")


def test_a_process_withdraws_when_it_exits(spawn, server, connect, model):
    holder, client = spawn(server), connect()
    holder.call("publish", model, "tied")
    assert holders(client, model) == {"1": 1}
    holder.close()
    assert holder.process.returncode == 0
    assert holders(client, model) == {"1": 0}


def test_a_forked_child_has_no_client_and_releases_nothing(spawn, server, connect, model):
    holder = spawn(server)
    holder.call("publish", model, "tied")
    assert holder.call("fork").endswith("call connect() in this process [-1, -1]")
    assert_same_bytes(connect().pull(model, "1", timeout=5).tensors, layouts.tied())


def test_many_updates_leave_descriptors_and_threads_flat(connect, model, transport):
    trainer, worker = connect(transport=transport), connect(transport=transport)
    weights, into = {"w": torch.zeros(2_000_000)}, {"w": torch.zeros(2_000_000)}

    def update(step):
        weights["w"] += 1
        with trainer.publish(model, str(step), weights):
            worker.pull(model, str(step), into)

    def in_use():
        ours = [t for t in threading.enumerate() if t.name != "weightwire-call"]
        return len(os.listdir("/proc/self/fd")), len(ours)

    for step in range(5):
        update(step)
    before = in_use()
    for step in range(5, 45):
        update(step)
    assert torch.equal(into["w"], torch.full((2_000_000,), 45.0))
    eventually(lambda: all(now <= then for now, then in zip(in_use(), before, strict=True)))
    assert len(worker._node._offers) == 1


def test_heartbeats_keep_no_released_tensor_alive(connect):
    with ww.serve(lease=0.4) as coordinator, ww.connect(coordinator.address) as client:
        tensors = layouts.plain(count=1)
        storage = weakref.ref(tensors["w0"].untyped_storage())
        with client.publish("m", "1", tensors):
            time.sleep(1.5)
        del tensors
        eventually(lambda: storage() is None)


def test_a_child_of_multiprocessing_withdraws_and_a_thread_may_outlive_main(
    server, connect, tmp_path
):
    script = f"""
import multiprocessing, threading, weightwire as ww
def load():
    print(ww.connect({server!r}).load({str(tmp_path)!r}).report.sources[0].transport, flush=True)
child = multiprocessing.get_context("fork").Process(target=load)
child.start()
child.join()
print(ww.connect({server!r}).versions({str(tmp_path)!r})[0].holders)
threading.Thread(target=lambda: (threading.main_thread().join(), load())).start()
"""
    write_checkpoint(tmp_path, layouts.plain())
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["storage", "0", "storage"], "")


@pytest.mark.parametrize("differ", [False, True])
def test_a_tie_here_compares_tensors_that_are_cut_differently(connect, model, differ):
    a, b = layouts.noise((6, 4)), layouts.noise((6, 4), seed=differ * 1)
    cut = [ww.Shard(b[:2], (0, 0), (6, 4)), ww.Shard(b[2:], (2, 0), (6, 4))]
    connect().publish(model, "1", {"a": a, "b": cut})
    into = dict.fromkeys("ab", torch.zeros(6, 4))
    with pytest.raises(ww.LayoutMismatch) if differ else nullcontext():
        connect().pull(model, "1", into)
    assert layouts.raw(into["b"]) == layouts.raw(torch.zeros(6, 4) if differ else a)


def test_a_tie_here_is_not_fooled_by_equal_shards_in_other_places(connect, model):
    x, y = layouts.noise((4, 8), seed=1), layouts.noise((4, 8), seed=2)
    a, b = (
        [ww.Shard(t.clone(), (at, 0), (8, 8)) for t, at in zip((x, y), places, strict=True)]
        for places in ((0, 4), (4, 0))
    )
    connect().publish(model, "1", {"a": a, "b": b})
    with pytest.raises(ww.LayoutMismatch, match="share memory"):
        connect().pull(model, "1", dict.fromkeys("ab", torch.zeros(8, 8)))
