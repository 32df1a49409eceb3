import pytest

from weightwire.fabric.choice import rank_transports


@pytest.mark.parametrize("on_device", [False, True])
def test_auto_uses_nixl_between_machines_only_with_rdma(on_device):
    def first(rdma):
        return rank_transports("auto", same_machine=False, rdma=rdma, on_device=on_device)[0]

    assert (first(True), first(False)) == ("nixl", "tcp")
