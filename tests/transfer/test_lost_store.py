"""Pulls while holders are announcing themselves again."""

import time
from concurrent.futures import wait

import pytest
import torch

import weightwire as ww
from tests.support.dialling import in_background


@pytest.mark.own_transport
def test_a_pull_does_not_give_up_on_the_first_holder_that_is_back(connect):
    weights = {"w": torch.arange(4)}
    with ww.serve(lease=600) as coordinator:
        connect(coordinator.address, transport="tcp").publish("m", "1", weights)
        reader = connect(coordinator.address, transport="local")
        with pytest.raises(ww.Unavailable, match="offers only tcp"):
            reader.pull("m", "1", timeout=600)
        coordinator._store.lost_at = time.monotonic()
        with in_background(reader, reader.pull, "m", "1") as pulling:
            assert not wait([pulling], 0.3).done
            connect(coordinator.address, transport="local").publish("m", "1", weights)
            assert torch.equal(pulling.result().tensors["w"], weights["w"])
