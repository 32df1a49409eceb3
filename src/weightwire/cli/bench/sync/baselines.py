"""Weight sync with torch alone. Whatever stays the same between steps is prepared once, untimed.

`bridge` is a gloo group of the first trainer and the readers. The other trainers have `None`.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from weightwire.cli.bench.models import Model, tensor_parallel_axis

_SMALL_BYTES = 1 << 20
_BUCKET_BYTES = 8 << 20


class CheckpointSaver:
    def __init__(self, state: dict[str, Any], folder: Path, bridge: Any) -> None:
        self._state, self._folder, self._bridge = state, folder, bridge
        torch.serialization.set_crc32_options(False)  # `load` never checks it.

    def run(self) -> None:
        writer = FileSystemWriter(self._folder, sync_files=False)
        planner = DefaultSavePlanner(
            flatten_state_dict=False, flatten_sharded_tensors=False, enable_plan_caching=True
        )
        save(self._state, storage_writer=writer, planner=planner)
        if self._bridge is not None:
            self._bridge.broadcast(torch.zeros(1), 0).wait()


class CheckpointLoader:
    def __init__(self, model: Model, mesh: DeviceMesh, folder: Path, bridge: Any) -> None:
        self._folder, self._bridge = folder, bridge
        self._state = {
            name: _as_dtensor(model.tensors[name], mesh, size, tensor_parallel_axis(name, size))
            for name, size in model.sizes.items()
        }

    def run(self) -> None:
        self._bridge.broadcast(torch.zeros(1), 0).wait()
        reader = FileSystemReader(self._folder)
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            # The readers need nothing from each other, so they are spared exchanging their plans.
            load(self._state, storage_reader=reader, planner=planner, no_dist=True)


class Broadcaster:
    """Gathers each bucket with `full_tensor()`, while the one before it is being broadcast."""

    def __init__(self, state: dict[str, Any], model: Model, bridge: Any) -> None:
        self._state, self._model, self._bridge = state, model, bridge
        self._buckets = _buckets(model)

    def run(self) -> None:
        sending = None
        for names in self._buckets:
            whole = self._stacked(names).full_tensor()
            if self._bridge is not None:
                earlier, sending = sending, self._bridge.broadcast(whole, 0)
                if earlier is not None:
                    earlier.wait()
        if sending is not None:
            sending.wait()

    def _stacked(self, names: list[str]) -> Any:
        first = self._state[names[0]]
        if len(names) == 1:
            return first
        # Along the second axis, so that the stack is still sharded along its first.
        local = torch.stack([self._model.tensors[name] for name in names], dim=1)
        return _as_dtensor(local, first.device_mesh, _stacked_size(self._model, names), 0)


class Listener:
    """Copies its part out of each bucket, while the next one arrives in a second buffer."""

    def __init__(self, model: Model, bridge: Any) -> None:
        self._bridge = bridge
        buckets = _buckets(model)
        sizes = [_stacked_size(model, names) for names in buckets]
        buffers = torch.zeros(2, max(map(math.prod, sizes)), dtype=torch.bfloat16)
        self._wholes, self._copies = [], []
        for number, (names, size) in enumerate(zip(buckets, sizes, strict=True)):
            whole = buffers[number % 2, : math.prod(size)].view(size)
            parts = [t[model.boxes[name]] for name, t in zip(names, whole.unbind(1), strict=True)]
            self._wholes.append(whole)
            self._copies.append(([model.tensors[name] for name in names], parts))

    def run(self) -> None:
        arriving = self._bridge.broadcast(self._wholes[0], 0)
        for number, (tensors, parts) in enumerate(self._copies, start=1):
            arriving.wait()
            if number < len(self._wholes):
                arriving = self._bridge.broadcast(self._wholes[number], 0)
            torch._foreach_copy_(tensors, parts)


def _buckets(model: Model) -> list[list[str]]:
    """Small tensors of one shape share a gather and a broadcast. A large one has its own."""
    alike = defaultdict(list)
    for name, size in model.sizes.items():
        alike[size].append(name)
    buckets = []
    for size, names in alike.items():
        nbytes = math.prod(size) * torch.bfloat16.itemsize
        count = _BUCKET_BYTES // nbytes if nbytes < _SMALL_BYTES else 1
        buckets += [names[start : start + count] for start in range(0, len(names), count)]
    return buckets


def _stacked_size(model: Model, names: list[str]) -> tuple[int, ...]:
    rows, *others = model.sizes[names[0]]
    return (rows, len(names), *others)


def _as_dtensor(
    local: torch.Tensor, mesh: DeviceMesh, size: Sequence[int], axis: int | None
) -> DTensor:
    placement = Replicate() if axis is None else Shard(axis)
    stride = tuple(math.prod(size[after:]) for after in range(1, len(size) + 1))
    return DTensor.from_local(local, mesh, [placement], shape=torch.Size(size), stride=stride)
