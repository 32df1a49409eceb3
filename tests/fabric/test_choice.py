import pytest

from weightwire.fabric.choice import rank_holders, rank_transports
from weightwire.protocol.coordinator_pb2 import Holder


def test_this_machine_comes_first_then_whole_holders_and_equals_take_turns():
    holders = [
        Holder(id=name, machine=machine, nbytes=nbytes)
        for name, machine, nbytes in [
            ("part", "b", 1),
            ("x", "b", 2),
            ("y", "c", 2),
            ("near", "a", 2),
        ]
    ]
    orders = {tuple(h.id for h in rank_holders(holders, "a")) for _ in range(60)}
    assert orders == {("near", "x", "y", "part"), ("near", "y", "x", "part")}


@pytest.mark.parametrize("on_device", [False, True])
def test_auto_uses_nixl_between_machines_only_with_rdma(on_device):
    def first(rdma):
        return rank_transports("auto", same_machine=False, rdma=rdma, on_device=on_device)[0]

    assert (first(True), first(False)) == ("nixl", "tcp")
