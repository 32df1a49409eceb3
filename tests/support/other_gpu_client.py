"""Every verb with tensors on `other_gpu`, for a `Worker`. Each returns what arrived, as SHA-256."""

from unittest import mock

import torch

import weightwire as ww
from tests.support import layouts, other_gpu
from tests.support.files import sha256_of
from tests.support.other_gpu import KIND
from weightwire.memory import accelerator, driver
from weightwire.memory.fresh import device_named
from weightwire.memory.slots import Slot
from weightwire.memory.tensors import flatten, memory_of


def values():
    return layouts.oddities() | layouts.dense_values()


class Client:
    def __init__(self):
        self._pinned = other_gpu.install()
        # As on a machine that also has NVIDIA's driver, for a card that torch does not use.
        self._nvidia = mock.Mock()
        driver._driver = lambda: self._nvidia

    def connect(self, server):
        self._client = ww.connect(server, transport="tcp", timeout=20)

    def inspect(self):
        memory_of({"good": torch.ones(2), "bad": torch.ones(2).to(KIND)})

    def count_as_a_gpu(self):
        accelerator.KINDS += (KIND,)

    def publish(self, model, copy):
        tensors = _blank()
        for name, tensor in values().items():
            tensors[name].copy_(tensor, non_blocking=True)  # Still to happen when the verb begins.
        self._client.publish(model, "1", tensors, copy=copy)

    def pull(self, model, staged):
        holding = self._client.pull(model, "1", into := _blank(), staged=staged)
        if staged:
            holding.apply()
        return _arrived(into)

    def load(self, folder):
        into = {"w": torch.empty(300, 700, dtype=torch.bfloat16, device=KIND).T}
        self._client.load(folder, into, cast=True)
        return _arrived(into)

    def stage_on_the_device(self):
        slot, rows = Slot(KIND), flatten(given := values())
        slot.copy_from(rows, memory_of(given), slot.mirror(rows, memory_of(given).manifest))
        assert {tensor.device for tensor in slot.named().values()} == {device_named(f"{KIND}:0")}
        return _arrived(slot.named())

    def overlaps(self):
        whole = torch.empty(8, 8, device=KIND)
        left, right, row = (memory_of({"w": v}) for v in (whole[:, :4], whole[:, 4:], whole[2]))
        return [left.overlaps(right), left.overlaps(row)]

    def habits(self):
        return {
            "priorities": sorted(s.priority for s in other_gpu.streams if s.copies_made),
            "pinned": bool(self._pinned),
            "calls to NVIDIA": [name for name, *_ in self._nvidia.mock_calls],
        }


def _blank():
    blank = {n: torch.empty(t.shape, dtype=t.dtype, device=KIND) for n, t in values().items()}
    return blank | {
        name: cut(torch.empty(shape, dtype=torch.bfloat16, device=KIND))
        for name, (shape, cut) in layouts.VIEWS.items()
    }


def _arrived(tensors):
    """Read with no wait for any stream."""
    return sha256_of({name: other_gpu.on_host(tensor) for name, tensor in tensors.items()})
