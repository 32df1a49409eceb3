import pytest

from weightwire.fabric.transport_choice import rank_transports


@pytest.mark.parametrize(
    ("same_machine", "on_device"), [(False, False), (False, True), (True, True)]
)
def test_auto_uses_nixl_only_with_rdma(same_machine, on_device):
    def order(rdma):
        return rank_transports("auto", same_machine=same_machine, rdma=rdma, on_device=on_device)

    assert order(True) == ["local", "nixl", "tcp"][not same_machine :]
    assert "nixl" not in order(False)
