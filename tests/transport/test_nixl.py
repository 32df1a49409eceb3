"""What only `nixl` does, over the real NIXL. The cases for all transports are elsewhere."""

import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import weightwire as ww
from tests.support import layouts, sharding
from tests.support.devices import passing_tensors_on
from tests.support.layouts import assert_same_bytes, blank_like
from tests.support.waiting import eventually, kill
from weightwire.fabric import machine
from weightwire.fabric.rdma.ports import Port
from weightwire.memory import driver
from weightwire.memory.host import allocate
from weightwire.memory.peer_memory import peer_memory
from weightwire.transfer import node
from weightwire.transfer.reading import dialer
from weightwire.transport import nixl, nixl_read
from weightwire.transport.nixl_wiring import Wiring

UCX_TCP = {"UCX_TLS": "tcp"}


def agent_of(client, *, serves):
    agents = client._node.transports["nixl"]._agents
    return next(agent for (_, role), agent in agents.items() if role == serves)


def test_memory_is_registered_once_for_all_its_versions_and_until_it_is_freed(connect, model):
    trainer, worker = connect(transport="nixl"), connect(transport="nixl")
    weights, into = {"w": torch.zeros(100_000)}, {"w": torch.zeros(100_000)}
    for step in range(3):
        weights["w"] += 1
        with trainer.publish(model, str(step), weights):
            assert not worker.pull(model, str(step), into, serve=False).report.fallbacks
    assert torch.equal(into["w"], weights["w"])
    registries = [agent_of(c, serves=c is trainer)._registry for c in (trainer, worker)]
    assert [(len(each.spans), each.generation) for each in registries] == [(1, 1), (1, 1)]
    del weights, into
    eventually(lambda: not any(each.spans for each in registries))


def test_a_tensor_is_read_across_registrations_and_neighbours_as_one(connect, model, monkeypatch):
    flat, into = layouts.noise((400, 1024)), torch.zeros(400, 1024)
    trainer, worker = connect(transport="nixl"), connect(transport="nixl")
    for rows in (slice(100, 200), slice(None)):  # The second adds what lies on either side.
        trainer.publish(model, str(rows), {str(n): row for n, row in enumerate(flat[rows])})
    sizes, transfer = [], nixl_read._transfer
    monkeypatch.setattr(
        nixl_read, "_transfer", lambda *a: sizes.append(a[-1].descCount()) or transfer(*a)
    )
    worker.pull(model, str(rows), {str(n): row for n, row in enumerate(into)}, serve=False)
    assert_same_bytes({"w": into}, {"w": flat})
    assert sizes == [3]


def test_a_holder_with_new_memory_at_every_step_costs_a_bounded_number_of_sockets(connect, model):
    trainer, worker, heap = connect(transport="nixl"), connect(transport="nixl"), allocate(4000)
    descriptors = []
    for step in range(24):
        heap[:] = step  # Each step's tensor has the address of the last, which has been freed.
        with trainer.publish(model, str(step), {"w": torch.from_numpy(heap[:])}):
            holding = worker.pull(model, str(step), serve=False)
        assert holding.tensors["w"].tolist() == [step] * 4000 and not holding.report.fallbacks
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert agent_of(trainer, serves=True)._registry.epoch >= 20
    assert max(descriptors[12:]) <= max(descriptors[:12]) + 12


def test_reads_in_flight_are_bounded_over_all_sources(connect, model, monkeypatch):
    monkeypatch.setattr(nixl, "MAX_READS_IN_FLIGHT", 2)
    whole, reading, most, read = layouts.plain(count=4), set(), [], nixl_read.read

    def counted(*arguments):
        reading.add(threading.current_thread())
        time.sleep(0.05)
        most.append(len(reading))
        try:
            return read(*arguments)
        finally:
            reading.remove(threading.current_thread())

    monkeypatch.setattr(nixl_read, "read", counted)
    trainer = connect(transport="nixl")
    for rank in range(4):
        state = {name: sharding.part(tensor, (0, 4, rank)) for name, tensor in whole.items()}
        trainer.publish(model, "1", state, rank=rank, world_size=4, run="a")
    assert_same_bytes(connect(transport="nixl").pull(model, "1").tensors, whole)
    assert max(most) == 2


def test_a_holder_that_has_gone_is_forgotten(spawn, server, connect, model):
    holder, reader = spawn(server, transport="nixl"), connect(transport="nixl", stall_timeout=1)
    holder.call("publish", model, "plain", count=1)
    connect(transport="nixl").publish(model, "2", layouts.plain(count=1))
    for version in "12":
        reader.pull(model, version, serve=False)
    peers = agent_of(reader, serves=False).peers
    assert len(peers) == 2
    kill(holder)
    eventually(lambda: len(peers) == 1)
    assert_same_bytes(reader.pull(model, "2", serve=False).tensors, layouts.plain(count=1))
    assert agent_of(reader, serves=False).peers is peers, "it cost the agent"


# UCX's TCP aborts a holder that answers the read of a dead reader: see "Limits" in transports.md.
@pytest.mark.parametrize(
    ("env", "in_mid_read"),
    [({}, True), (UCX_TCP, False)],
    ids=["in mid-read over shared memory", "between reads over tcp"],
)
def test_readers_that_die_leave_their_holder_as_it_was(
    spawn, spawn_many, server, model, env, in_mid_read
):
    holder = spawn(server, env=env, transport="nixl")
    *doomed, survivor = spawn_many(server, [{"transport": "nixl"}] * 4, env=env)
    holder.call("publish", model, "plain", size=2_000_000)
    expected = survivor.call("pull", model, "1")["sha256"]
    survivor.call("release")
    descriptors = len(os.listdir(folder := Path(f"/proc/{holder.process.pid}/fd")))
    for reader in doomed:
        reader.begin("pull_and_die", model, "1", in_mid_read)
    assert [reader.process.wait() for reader in doomed] == [-9] * 3
    assert survivor.call("pull", model, "1")["sha256"] == expected
    eventually(lambda: not holder.call("readers") and len(os.listdir(folder)) <= descriptors + 2)


def test_ucx_falling_back_to_tcp_is_never_silent(spawn, server, model, capfd):
    holder, insisting = (spawn(server, env=UCX_TCP, transport="nixl") for _ in range(2))
    holder.call("publish", model, "plain")
    pulled = insisting.call("pull", model, "1")
    insisting.call("release")
    assert [source["transport"] for source in pulled["sources"]] == ["nixl"]
    assert len(pulled["fallbacks"]) == 1 and "UCX fell back to TCP" in pulled["fallbacks"][0]
    assert "UCX fell back to TCP" in capfd.readouterr().err

    automatic = spawn(server, env=UCX_TCP)
    automatic.call("believe_in_rdma")
    again = automatic.call("pull", model, "1")
    assert again["sha256"] == pulled["sha256"]
    assert [source["transport"] for source in again["sources"]] == ["tcp"]
    assert "UCX fell back to TCP" in again["fallbacks"][0]
    assert "over TCP and not RDMA" in capfd.readouterr().err


def test_a_backend_that_cannot_start_says_how_to_mend_that(connect, model):
    connect(transport="nixl").publish(model, "1", layouts.plain(count=1))
    into = blank_like(layouts.plain(count=1))
    with pytest.raises(
        ww.TransferFailed, match="LIBFABRIC cannot be kept to loopback: set `token`"
    ):
        connect(transport="nixl", nixl_backend="libfabric").pull(model, "1", into, serve=False)


def test_the_backend_and_its_devices_follow_the_ports():
    near, efa = [Port("mlx5_3", 1), Port("mlx5_4", 1)], [Port("rdmap0", 1, link_layer="EFA")]

    def wired(ports, backend="auto", loopback_only=False):
        wiring = Wiring.over(ports, backend, loopback_only=loopback_only)
        return wiring.backend, *list(wiring.options(1).values())[1:]

    assert wired([]) == ("UCX",)
    assert wired(near) == ("UCX", "mlx5_3, mlx5_4")
    assert wired([Port("mlx4_0", 2)]) == ("UCX", "NET_DEVICES=mlx4_0:2")
    assert Wiring.over([Port("a", 2), Port("b", 2)], "UCX", loopback_only=False).ports == ("a:2",)
    assert wired([Port("mlx4_0", 2), *near]) == wired(near)
    assert wired(efa) == wired(near, "LIBFABRIC") == ("LIBFABRIC",)
    assert wired(efa, "UCX") == ("UCX", "rdmap0")
    assert wired(efa, loopback_only=True) == ("UCX", "NET_DEVICES=lo")


def test_ucx_is_given_the_ports_of_the_tensors_gpu_and_the_sampler_too():
    script = """
import torch, weightwire as ww
from tests.support.devices import passing_tensors_on
from weightwire.fabric import machine
from weightwire.fabric.rdma.ports import Port
from weightwire.memory import driver
from weightwire.transfer import node
driver.bus_ids = lambda: [f"0000:{n:02x}:00.0" for n in range(100)]
driver.supports_dma_buf = lambda gpu: True
node.ports_for = lambda gpus: [Port(f"near_{gpu[5:7]}_{n}", 1) for gpu in gpus for n in "ab"]
with ww.serve() as coordinator, passing_tensors_on("staged"):
    client = ww.connect(coordinator.address, transport="nixl", insecure=True)
    client.publish("m", "1", {"w": torch.ones(9)})
    print("in use:", sorted(client._node.transports["nixl"].ports_in_use()))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "in use: ['near_63_a:1', 'near_63_b:1']" in run.stdout
    assert "devices 'near_63_a:1','near_63_b:1' are not available" in run.stdout + run.stderr


def test_using_nixl_leaves_logging_alone_and_its_package_importable(tmp_path):
    script = f"""
import importlib, logging
from weightwire.transport.nixl_library import bindings, installed_package
logging.basicConfig(filename={str(tmp_path / "log")!r}, filemode="w")
ours = bindings()
logging.warning("still here")
assert importlib.import_module(installed_package() + "._api").nixlBind is ours
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "still here" in (tmp_path / "log").read_text()


def test_a_failed_check_makes_both_ends_register_afresh(connect, model):
    """Pages can be replaced under an address unseen, and a NIC then goes on using the old ones."""
    trainer, worker = connect(transport="nixl"), connect(transport="nixl")
    stale, into = torch.zeros(2, 5000), {"w": torch.zeros(5000)}
    trainer.publish(model, "0", {"w": stale[0]})
    worker.pull(model, "0", into, serve=False)
    stale[1] = 1
    trainer.publish(model, "1", {"w": stale[1]})
    agents = agent_of(trainer, serves=True), agent_of(worker, serves=False)
    names, way = [agent.name for agent in agents], trainer._node.transports["nixl"]

    def send_old_pages(channel, data, window, send=way.send):
        if agents[0].name == names[0]:
            window.runs = np.subtract(window.runs, (stale[0].nbytes, 0))
        send(channel, data, window)

    way.send = send_old_pages
    with pytest.raises(ww.TransferFailed, match="failed their check"):
        worker.pull(model, "1", into, serve=False)
    assert not {agent.name for agent in agents} & set(names)
    assert worker.pull(model, "1", into, serve=False).tensors["w"].all()


def test_ports_that_do_not_work_are_named_when_a_pull_goes_over_tcp(connect, model, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setattr(machine, "rdma_ports", lambda: [Port("mlx5_0", 1, left_out="it is down")])
    monkeypatch.setattr(machine, "_why_no_port_works", machine._why_no_port_works.__wrapped__)
    monkeypatch.setattr(dialer, "machine_id", lambda: "another")
    connect(transport="tcp").publish(model, "1", layouts.plain(count=1))
    (fallback,) = connect().pull(model, "1", serve=False).report.fallbacks
    assert "RDMA is not used, as no port works here (mlx5_0:1: it is down)" in fallback
    assert not connect(transport="tcp").pull(model, "1", serve=False).report.fallbacks


def test_without_a_token_auto_does_not_try_a_nixl_that_is_kept_to_loopback(
    connect, model, monkeypatch
):
    connect().publish(model, "1", layouts.plain(count=1))
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setattr(machine, "has_rdma", lambda: True)
    monkeypatch.setattr(dialer, "machine_id", lambda: "another")
    report = (reader := connect()).pull(model, "1").report
    assert [source.transport for source in report.sources] == ["tcp"]
    assert "RDMA is not used, as NIXL is kept to loopback: set `token`" in report.fallbacks[0]
    assert not reader._node.transports["nixl"]._all()


@pytest.mark.parametrize(("setting", "used"), [("auto", "tcp"), ("nixl", "nixl")])
def test_nics_that_cannot_reach_the_gpu_are_never_silent(
    connect, model, monkeypatch, setting, used
):
    connect(transport="nixl").publish(model, "1", expected := layouts.plain(count=1))
    monkeypatch.setattr(driver, "bus_ids", lambda: [f"0000:{n:02x}:00.0" for n in range(100)])
    monkeypatch.setattr(driver, "supports_dma_buf", lambda gpu: False)
    monkeypatch.setattr(nixl, "peer_memory", partial(peer_memory, sysfs=Path(os.devnull)))
    monkeypatch.setattr(node, "ports_for", lambda gpus: [Port("mlx5_0", 1)])
    monkeypatch.setattr(dialer, "may_use_rdma", lambda _: True)
    monkeypatch.setattr(dialer, "machine_id", lambda: "another")
    with passing_tensors_on("staged"):
        into = blank_like(expected)
        report = connect(transport=setting).pull(model, "1", into, serve=False).report
    assert_same_bytes(into, expected)
    assert [source.transport for source in report.sources] == [used]
    assert "the NICs cannot reach GPU memory" in report.fallbacks[0]
