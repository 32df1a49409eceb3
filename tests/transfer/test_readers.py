"""`wait_for_readers`, and trainers that step as soon as it lets them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.support.layouts import assert_same_bytes, plain
from tests.support.sharding import part, published
from tests.support.waiting import after_first_piece, eventually, free_port, kill, pause
from weightwire.telemetry import progress_listener


def weights(value=0.0):
    return {"w": torch.full((4,), float(value))}


def is_waiting_for(holding, name):
    try:
        holding.wait_for_readers(timeout=0)
    except ww.Unavailable as error:
        return f"not by {name}" in str(error)
    return False


def test_a_count_is_of_distinct_clients_whatever_they_read_from(connect, model):
    holding = connect().publish(model, "1", weights())
    connect().publish(model, "1", weights(), variant="other")
    first, second = connect(), connect()
    first.pull(model, "1")
    first.pull(model, "1", serve=False)
    second.describe(model, "1")
    second.pull(model, "1", variant="other")
    with pytest.raises(ww.LayoutMismatch):
        second.pull(model, "1", {"w": torch.zeros(5)})
    holding.wait_for_readers(1, timeout=0)
    with pytest.raises(ww.Unavailable, match="read by 1 of 3 clients"):
        holding.wait_for_readers(3, timeout=0.1)

    holding.release()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(holding.wait_for_readers, 3)
        assert len(list(second.stream(model, "1"))) == 1
        second.close()
        assert not waiting.done()
        connect().pull(model, "1", weights(), staged=True, serve=False)
        waiting.result()


@pytest.mark.parametrize("serve", [True, False])
def test_with_no_count_it_waits_for_those_who_hold_an_earlier_version(connect, model, serve):
    trainer, worker, into = connect(), connect(name="worker"), weights()
    first = trainer.publish(model, "1", weights(1))
    first.wait_for_readers(timeout=0)
    worker.pull(model, "1", into, serve=serve)
    trainer.pull(
        model, trainer.wait(model)
    )  # It cannot read while it waits, so it does not wait for itself.

    trainer.wait(model)
    trainer._node.following.tell(model)
    second = trainer.publish(model, "2", weights(2))
    assert is_waiting_for(second, "worker")
    third = trainer.publish(model, "3", weights(3))
    held = worker.pull(model, "3", into, serve=serve)
    for holding in (first, second, third):  # It has gone past all three.
        holding.wait_for_readers(timeout=0)

    fourth = trainer.publish(model, "4", weights(4))
    assert is_waiting_for(fourth, "worker")
    held.release()
    fourth.wait_for_readers()


def test_with_no_count_it_waits_for_one_who_was_waiting_for_the_version(connect, model):
    worker, go_on = connect(name="worker"), threading.Event()

    def work():
        version = worker.wait(model)
        go_on.wait(20)
        return worker.pull(model, version).tensors

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        eventually(lambda: model in worker._node.following._models)
        holding = connect().publish(model, "1", weights(1))
        eventually(lambda: is_waiting_for(holding, "worker"))
        go_on.set()
        holding.wait_for_readers()
        holding.release()
        assert_same_bytes(working.result(), weights(1))


def test_with_no_count_it_waits_for_a_first_pull_that_is_under_way(connect, model):
    holding = connect().publish(model, "1", plain())
    with after_first_piece(lambda: eventually(lambda: is_waiting_for(holding, "worker"))):
        connect(name="worker").pull(model, "1")
    holding.wait_for_readers(timeout=0)


@pytest.mark.parametrize("fate", [kill, pause, "close"])
def test_a_dead_worker_blocks_nobody(connect, spawn, fate):
    with ww.serve(lease=60 if fate == "close" else 2) as coordinator:
        trainer, worker = connect(coordinator.address), spawn(coordinator.address, name="worker")
        with trainer.publish("m", "1", weights(1)):
            worker.call("pull", "m", "1")
        holding = trainer.publish("m", "2", weights(2))
        eventually(lambda: is_waiting_for(holding, "worker"))
        worker.close() if fate == "close" else fate(worker)
        holding.wait_for_readers()
        with pytest.raises(ww.Unavailable, match="read by 0 of 1"):
            holding.wait_for_readers(1, timeout=0.1)


def test_a_rank_waits_for_the_other_ranks_too(connect, model):
    def publish(rank):
        state = {"w": part(weights()["w"], (0, 2, rank))}
        return connect().publish(model, "1", state, rank=rank, world_size=2, run="a")

    first = publish(0)
    with pytest.raises(ww.Unavailable, match="lacks rank 1"):
        first.wait_for_readers(timeout=0.1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(first.wait_for_readers, 1)
        publish(1)
        connect().pull(model, "1")
        waiting.result()
    first.release()
    first.wait_for_readers(1, timeout=0)


def test_nobody_waits_for_the_readers_of_a_retired_version(connect, model):
    holding = (client := connect()).publish(model, "1", weights())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(holding.wait_for_readers, 1)
        client.retire(model, "1")
        with pytest.raises(ww.Unavailable, match="retired"):
            waiting.result()


def test_readers_are_counted_again_after_the_store_is_lost(connect):
    address = f"127.0.0.1:{free_port()}"
    with ww.serve(address, lease=1):
        holding = connect(address).publish("m", "1", weights())
        connect(address).pull("m", "1", serve=False)
    with ww.serve(address, lease=1):
        holding.wait_for_readers(1)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_restarted_coordinator_waits_for_workers_only_if_it_lost_them(connect, tmp_path, is_kept):
    address = f"127.0.0.1:{free_port()}"
    settings = {"lease": 600, "store": f"sqlite://{tmp_path}/db" if is_kept else "memory://"}
    with ww.serve(address, **settings):
        (trainer := connect(address)).publish("m", "1", weights()).wait_for_readers(timeout=0)
    with ww.serve(address, **settings):
        holding = trainer.publish("m", "2", weights())
        assert is_waiting_for(holding, "any that have yet to report") != is_kept


@pytest.mark.parametrize("count", [-1, 1.5, "2", True])
def test_a_count_that_is_none_is_refused(connect, model, count):
    with pytest.raises(ww.InvalidInput, match="`count` must be an integer"):
        connect().publish(model, "1", weights()).wait_for_readers(count)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("patience", [0, 20])
def test_a_slow_reader_gets_one_whole_version_or_an_error(
    connect, model, transport, patience, copy
):
    whole = {name: torch.ones(1500, 1000) for name in "abcd"}
    states = [{n: part(t, (0, 2, rank)) for n, t in whole.items()} for rank in range(2)]
    trainers = [connect(transport=transport) for _ in states]
    into = {n: part(t * 0, (1 if n in "ab" else 0, 1 + (n in "ab"), 0)) for n, t in whole.items()}
    begun, stepped = threading.Event(), threading.Event()

    def read_slowly():
        progress_listener.set(lambda *_: (begun.set(), stepped.wait(0.05 if patience else 20)))
        connect(transport=transport).pull(model, "1", into, timeout=1 + patience)

    with ThreadPoolExecutor() as pool, published(trainers, model, states, copy=copy) as holdings:
        reading = pool.submit(read_slowly)
        assert begun.wait(20)
        connect().pull(model, "1", serve=False)
        for holding in holdings:
            holding.wait_for_readers(1)
        for holding, state in zip(holdings, states, strict=True):
            holding.release(timeout=patience)
            for shard in state.values():
                shard.tensor.add_(1)
        with published(trainers, model, states, "2", copy=copy):
            stepped.set()
            error = reading.exception()
    if patience:
        assert error is None
        assert all((shard.tensor == 1).all() for shard in into.values())
    else:
        assert isinstance(error, ww.TransferFailed)
        assert error.dirty
