"""NIXL's real LIBFABRIC backend, over its TCP provider. Run it through with_libfabric.sh."""

import signal
import time

import pytest
import torch

import weightwire as ww
from tests.support import layouts, sharding
from tests.support.devices import failures
from tests.support.layouts import assert_same_bytes, blank_like
from tests.support.waiting import after_first_piece, kill
from weightwire.memory.host import allocate
from weightwire.transport import nixl_wiring

SETTINGS = {"transport": "nixl", "nixl_backend": "LIBFABRIC", "insecure": True}
QUICK = SETTINGS | {"timeout": 2, "stall_timeout": 1, "buffer_bytes": "2MiB"}


@pytest.mark.parametrize("case", ["plain", "experts", "strided_values"])
def test_bytes_arrive_and_its_use_of_tcp_is_told(connect, model, case):
    connect(**SETTINGS).publish(model, "1", expected := layouts.build(case, "cpu"))
    holding = connect(**SETTINGS).pull(model, "1", into := blank_like(expected))
    assert_same_bytes(into, expected)
    assert len(holding.report.fallbacks) == 1 and not failures(holding.report)


def test_a_holder_with_new_memory_at_every_step_is_met_by_a_new_agent(connect, model):
    trainer, worker, heap = connect(**SETTINGS), connect(**SETTINGS), allocate(4000)
    for step in range(3):
        heap[:] = step
        with trainer.publish(model, str(step), {"w": torch.from_numpy(heap[:])}):
            holding = worker.pull(model, str(step), serve=False)
        assert holding.tensors["w"].tolist() == [step] * 4000 and not failures(holding.report)


def test_a_holder_replaces_its_agent_before_that_has_met_too_many(connect, model, monkeypatch):
    monkeypatch.setitem(nixl_wiring.MAX_PEERS, "LIBFABRIC", 2)
    holder, names = connect(**SETTINGS), []
    holder.publish(model, "1", expected := layouts.plain(count=1))
    for _ in range(3):
        holding = connect(**SETTINGS).pull(model, "1", serve=False)
        assert_same_bytes(holding.tensors, expected)
        names += [agent.name for agent in holder._node.transports["nixl"]._all()]
    assert names[0] == names[1] != names[2]


def test_too_many_holders_at_once_are_refused_by_name(connect, model, monkeypatch):
    monkeypatch.setitem(nixl_wiring.MAX_PEERS, "LIBFABRIC", 2)
    for rank in range(3):
        state = {"w": sharding.part(torch.ones(3000), (0, 3, rank))}
        connect(**SETTINGS).publish(model, "1", state, rank=rank, world_size=3, run="a")
    with pytest.raises(ww.TransferFailed, match="LIBFABRIC reads from at most 2 holders"):
        connect(**SETTINGS).pull(model, "1", serve=False)


def test_ends_with_different_backends_are_told_so(connect, model):
    connect(**SETTINGS).publish(model, "1", layouts.plain(count=1))
    with pytest.raises(ww.TransferFailed, match="give both the same `nixl_backend`"):
        connect(transport="nixl").pull(model, "1", serve=False)


def test_a_source_that_dies_is_an_error_that_names_it(spawn, server, connect, model):
    holder = spawn(server, name="the-holder", **SETTINGS)
    holder.call("publish", model, "plain")
    with (
        after_first_piece(lambda: kill(holder)),
        pytest.raises(ww.TransferFailed, match="the-holder"),
    ):
        connect(**QUICK).pull(model, "1", blank_like(layouts.plain()))


def test_nothing_writes_after_a_stalled_read_has_failed(spawn_many, server, model):
    holder, reader = spawn_many(server, [QUICK, QUICK])
    holder.call("publish", model, "plain", count=1)
    assert "0 of 1 sources answered" in reader.call(
        "pull_while_pausing", model, "1", holder.process.pid
    )
    holder.process.send_signal(signal.SIGCONT)
    time.sleep(1)
    assert reader.call("destination_is_untouched")
