import os
import shutil
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.machines import NO_GID, Machine, eight_by_eight, flat, link, on_switch, write
from weightwire.fabric.rdma import nics
from weightwire.fabric.rdma.affinity import assign
from weightwire.fabric.rdma.nics import Port, rdma_ports
from weightwire.fabric.rdma.pci import PciDevice
from weightwire.fabric.rdma.ucx_devices import ucx_net_devices

EIGHT = [f"mlx5_{index}" for index in range(8)]


@pytest.fixture(autouse=True)
def no_wishes(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_eight_gpus_get_the_eight_nics_beside_them_and_no_other(tmp_path):
    node = eight_by_eight(tmp_path)
    node.nic("mlx5_bond_0", on_switch(0, 4), 0, layer="Ethernet")
    node.nic("mlx5_9", on_switch(1, 4), 0, rate=100)
    node.nic("mlx5_10", on_switch(2, 4), 1, layer="Ethernet")
    node.nic("mlx5_11", on_switch(3, 4), 1, state="2: INIT")
    assert node.each() == node.chosen() == EIGHT
    assert node.chosen(node.gpus[6], node.gpus[1]) == ["mlx5_1", "mlx5_6"]
    assert node.left_out() == {
        "mlx5_bond_0": nics.BONDED,
        "mlx5_9": nics.SLOW,
        "mlx5_10": nics.OTHER_FABRIC,
        "mlx5_11": nics.DOWN,
    }


def test_a_port_describes_itself(machine):
    machine.nic("mlx4_0", on_switch(0, 1), rate=2.5)
    (port,) = rdma_ports(machine.sysfs, machine.dev)
    assert (str(port), port.gigabits, port.link_layer) == ("mlx4_0:1", 2.5, "InfiniBand")
    assert (port.pci.address, port.is_efa) == ("0000:14:00.0", False)


def test_gpus_without_a_nic_borrow_the_nearest_and_disturb_nobody(tmp_path):
    down = {"state": "1: DOWN"}
    node = eight_by_eight(tmp_path, mlx5_0=down, mlx5_4=down, mlx5_5={"rate": 200})
    assert node.each() == [f"mlx5_{index}" for index in (1, 1, 2, 3, 6, 7, 6, 7)]


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([(on_switch(1, 2), 1), (on_switch(0, 2), 0)], "1100"),
        ([(on_switch(2, 0), 0), (on_switch(3, 0), 1)], "0011"),
        ([(on_switch(0, 2), 0), (on_switch(2, 0), 0)], "0011"),
        ([(on_switch(2, 0), 0), (on_switch(3, 0), 0)], "0101"),
    ],
    ids=["under switches", "by socket", "one under a switch", "both on one socket"],
)
def test_four_gpus_share_two_nics_evenly(machine, places, expected):
    for index in range(4):
        machine.gpu(on_switch(index // 2, index % 2), numa=index // 2)
    for index, (place, numa) in enumerate(places):
        machine.nic(f"mlx5_{index}", place, numa)
    assert machine.each() == [f"mlx5_{index}" for index in expected]


def test_the_inner_of_two_switches_is_nearer(machine):
    inner = on_switch(0, 0)
    machine.gpu(f"{inner}/0000:20:00.0/0000:21:00.0")
    machine.nic("outer", on_switch(0, 1))
    machine.nic("inner", f"{inner}/0000:20:01.0/0000:22:00.0")
    assert machine.each() == ["inner"]


def sriov_pod(machine, gpus, functions, privileged=False):
    """It sees the whole host, whose NICs have two virtual functions each."""
    for index in range(8):
        machine.gpu(on_switch(index, 0), index // 4, given=privileged or index in gpus)
        for function in range(3):
            name = f"vf{index}_{function}" if function else f"pf{index}"
            machine.nic(
                name,
                on_switch(index, 1, function),
                index // 4,
                layer="Ethernet",
                given=privileged or name in functions,
                interface=f"net{index}" if name in functions else "",
                part_of=on_switch(index, 1).rpartition("/")[2] if function else "",
            )
    return [machine.chosen(machine.gpus[index]) for index in gpus]


@pytest.mark.parametrize(("privileged", "why"), [(False, nics.NOT_GIVEN), (True, nics.ELSEWHERE)])
def test_a_pod_uses_only_its_own_virtual_functions(machine, privileged, why):
    assert sriov_pod(machine, [2, 5], ["vf2_2", "vf5_1"], privileged) == [["vf2_2"], ["vf5_1"]]
    assert Counter(machine.left_out().values()) == {why: 22}


def test_a_pod_spreads_its_own_gpus_over_functions_that_are_far_from_both(machine):
    assert sriov_pod(machine, [4, 6], ["vf0_1", "vf1_1"]) == [["vf0_1"], ["vf1_1"]]


def test_functions_of_one_nic_count_as_one_link(machine):
    assert sriov_pod(machine, [4, 5], ["vf0_1", "vf0_2", "vf1_1"]) == [["vf0_1"], ["vf1_1"]]


def test_pods_that_share_all_nics_spread_as_the_host_would(machine):
    for index in range(2):
        machine.gpu(flat(index), given=index == 1)
        machine.nic(f"mlx5_{index}", flat(8 + index))
    assert machine.chosen(machine.gpus[1]) == ["mlx5_1"]


@pytest.mark.parametrize(
    ("numa", "expected"), [([-1] * 4, "0123"), ([1, 1, 0, 0], "2301")], ids=["no NUMA", "NUMA"]
)
def test_a_flat_virtual_machine_pairs_them_in_order(machine, numa, expected):
    for index in range(4):
        machine.gpu(flat(index), numa[index])
        machine.nic(f"mlx5_{index}", flat(9 + index), numa[3 - index])
    assert machine.each() == [f"mlx5_{index}" for index in expected]


def test_hyper_v_gives_each_device_a_domain(machine):
    for index in range(2):
        for domain in (f"000{index + 1}", f"010{index + 1}"):
            place = f"LNXSYSTM:00/VMBUS:01/guid-{domain}/pci{domain}:00/{domain}:00:00.0"
            machine.gpu(place) if domain < "01" else machine.nic(f"mlx5_ib{index}", place)
    assert machine.each() == ["mlx5_ib0", "mlx5_ib1"]


def test_gpus_divide_the_spare_nics_beside_them(machine):
    for index in range(2):
        machine.gpu(on_switch(0, index), 0)
    for index in range(5):
        place = on_switch(index // 4, 2 + index)
        machine.nic(f"efa{index}", place, 0, vendor="0x1d0f", layer="Unspecified")
    assert machine.each() == ["efa0,efa2", "efa1,efa3"]
    assert all(port.is_efa for port in rdma_ports(machine.sysfs, machine.dev))


@pytest.mark.parametrize(
    ("ports", "left_out"),
    [
        ({"mlx5_bond_0": 200}, {}),
        ({"mlx5_bond_0": 200, "a": 100}, {"mlx5_bond_0": nics.BONDED}),
        ({"mlx5_bond_0": 200, "mlx5_bond_1": 200, "a": 25}, {"a": nics.SLOW}),
        ({"a": 10}, {}),
        ({"a": 100, "b": 100, "c": 100, "d": 200}, {}),
        ({"a": 100, "b": 100, "c": 200}, {"a": nics.SLOW, "b": nics.SLOW}),
        ({"a": "unknown", "b": 100}, {}),
    ],
)
def test_a_port_is_left_out_only_for_better_ones(machine, ports, left_out):
    for slot, (name, rate) in enumerate(ports.items()):
        machine.nic(name, flat(slot), rate=rate, layer="Ethernet")
    assert machine.left_out() == left_out


def test_a_renamed_bond_and_a_port_without_an_address_are_left_out(machine):
    machine.nic("roce0", flat(1), layer="Ethernet", interface="uplink")
    write(machine.sysfs / "class/net/uplink/bonding", mode="802.3ad 4")
    machine.nic("roce1", flat(2), layer="Ethernet", interface="eth1", gid=NO_GID)
    machine.nic("roce2", flat(3), layer="Ethernet", interface="eth2")
    assert machine.left_out() == {"roce0": nics.BONDED, "roce1": nics.NO_ADDRESS}


def test_the_user_s_list_is_spread_and_overrules_all_but_a_dead_port(tmp_path, monkeypatch):
    node = eight_by_eight(tmp_path, mlx5_1={"rate": 100}, mlx5_7={"state": "1: DOWN"})
    node.nic("mlx5_bond_0", on_switch(3, 4), 1, layer="Ethernet")
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_[0-1]:1,mlx5_7,mlx5_bond_0:1")
    assert node.each() == ["mlx5_0", "mlx5_1"] * 2 + ["mlx5_bond_0"] * 4
    monkeypatch.setenv("UCX_NET_DEVICES", "^mlx5_[2-5]")
    assert node.chosen() == ["mlx5_0", "mlx5_6"]
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")
    assert node.chosen() == node.chosen(node.gpus[0]) == []


@pytest.mark.parametrize(
    ("value", "allowed"),
    [
        ("all", "a1:1 a1:2 a10:1"),
        ("^all", "a1:1 a1:2 a10:1"),
        ("^", "a1:1 a1:2 a10:1"),
        ("", ""),
        ("a1", "a1:1 a1:2"),
        ("a1:2,,a10:1,", "a1:2 a10:1"),
        ("a1:2, a10:1", "a1:2"),
        ("^a1:1,a10", "a1:2"),
        ("a[2-999999999]", "a10:1"),
        ("a1:[2-3]", "a1:2"),
        ("a*,.[0-10],a[1]", ""),
    ],
)
def test_ucx_s_syntax(monkeypatch, value, allowed):
    monkeypatch.setenv("UCX_NET_DEVICES", value)
    assert list(filter(ucx_net_devices().allows, ["a1:1", "a1:2", "a10:1"])) == allowed.split()


def test_any_spelling_of_a_bus_id_works_and_an_unknown_one_gets_every_port(tmp_path):
    node = eight_by_eight(tmp_path)
    for bus_id in ("0000:2D:00.0", "0000:2d:00.0", "00000000:2D:00.0"):
        assert node.chosen(bus_id) == ["mlx5_2"]
    for bus_id in ("0000:FF:00.0", "", "../..", "\0"):
        assert node.chosen(bus_id) == EIGHT


def test_no_missing_garbled_or_looping_file_raises(tmp_path):
    node = Machine(tmp_path / "node")
    assert node.chosen("0000:00:01.0") == []
    node.gpu(flat(1))
    node.nic("mlx5_0", flat(2), layer="Ethernet", interface="eth0")
    node.nic("mlx5_1", flat(3), given=False)
    outcomes, aside = set(), tmp_path / "aside"
    for folder, folders, files in list(os.walk(tmp_path / "node")):
        for path in (tmp_path / folder / name for name in folders + files):
            shutil.move(path, aside)
            outcomes.update(node.each())
            path.write_bytes(b"\xff\0-\n")
            outcomes.update(node.each())
            path.unlink()
            link(path, path)
            outcomes.update(node.each())
            path.unlink()
            shutil.move(aside, path)
    assert outcomes == {"mlx5_0", ""}


def _devices(kind, switches):
    return [
        PciDevice((f"root{switch // 2}", f"switch{switch}", f"{kind}{index}"), switch // 4)
        for index, switch in enumerate(switches)
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(*[st.lists(st.integers(0, 7), min_size=1, max_size=10)] * 2, st.randoms())
def test_in_any_tree_ports_are_nearest_even_and_independent_of_order(at_gpus, at_nics, random):
    gpus = _devices("gpu", at_gpus)
    ports = [Port(pci.address, 1, pci=pci) for pci in _devices("nic", at_nics)]
    chosen = assign(gpus, ports)
    assert chosen == assign(random.sample(gpus, len(gpus)), random.sample(ports, len(ports)))
    users = Counter(port for given_ports in chosen.values() for port in given_ports)
    for gpu, switch in zip(gpus, at_gpus, strict=True):
        levels = [(switch ^ other).bit_length() for other in at_nics]
        nearest = [port for port, level in zip(ports, levels, strict=True) if level == min(levels)]
        assert chosen[gpu.address] and set(chosen[gpu.address]) <= set(nearest)
        least = min(users[port] for port in nearest)
        assert least >= 1 and all(users[port] <= least + 1 for port in chosen[gpu.address])
