"""A slot: memory for one snapshot or staged pull, laid out the same way every time it is used."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from weightwire.errors import InvalidInput
from weightwire.layout.columns import Ints
from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory
from weightwire.memory.conversions import Conversions, converted
from weightwire.memory.copies import copy_tensors
from weightwire.memory.device import wait_for_callers
from weightwire.memory.fresh import device_named, new_bytes
from weightwire.memory.gpu_copy import GpuCopy
from weightwire.memory.regions import HOST
from weightwire.memory.shard import Shard
from weightwire.memory.tensors import Rows, fault_of, flatten, memory_of_rows, refuse

_ALIGNMENT = 64
_CHUNK_BYTES = 64 << 20  # For tensors that come one by one, whose total is not known.


class Slot:
    def __init__(self, device: str) -> None:
        self.device = device_named(device)
        self.rows = Rows([], [], [], distributed=False)
        self.holds: tuple[str, Manifest] | None = None  # The content id of a staged pull.
        self._chunks: list[Tensor] = []
        self._chunk = self._used = 0
        self._mirrored: tuple[object, Memory] | None = None

    def mirror(self, rows: Rows, manifest: Manifest, conversions: Conversions = ()) -> Memory:
        """Make room for tensors like these. Those that are tied stay so, unless cast apart."""
        if self._mirrored is None or self._mirrored[0] != (manifest, conversions):
            self._mirrored = None
            self._lay_out(rows, manifest, conversions)
            self._mirrored = (manifest, conversions), memory_of_rows(self.rows, remember=False)
        memory = self._mirrored[1]
        return Memory(memory.placement, memory.owners)  # Transports check each new one once.

    def copy_from(self, rows: Rows, theirs: Memory, ours: Memory) -> None:
        """`ours` is what `mirror` returned."""
        _copy((self.rows, ours), (rows, theirs), _filled(ours))

    def copy_to(self, rows: Rows, theirs: Memory, ours: Memory) -> None:
        _copy((rows, theirs), (self.rows, ours), _filled(ours))

    def collect(self, items: Iterable[Any], conversions: Conversions) -> Memory:
        """Copy each (name, tensor) before asking for the next, which may reuse its memory."""
        self._mirrored, self._chunk, self._used = None, 0, 0
        self.rows = Rows([], [], [], distributed=False)
        seen: dict[str, bool] = {}
        for item in items:
            if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
                raise InvalidInput(f"Expected (name, tensor) pairs, not {type(item).__name__}")
            names, tensors, boxes, distributed = flatten({item[0]: item[1]})
            if any(map(fault_of, tensors)):
                refuse(names, tensors)
            if item[0] in seen and not (seen[item[0]] and boxes):
                raise InvalidInput(f"{item[0]!r} comes twice: give each tensor a name of its own")
            seen[item[0]] = bool(boxes)
            views = [
                self._carve(
                    t, converted(item[0], t.dtype, conversions), _CHUNK_BYTES, t.get_device()
                )
                for t in tensors
            ]
            copy_tensors(list(zip(views, tensors, strict=True)))
            first = len(self.rows.names)
            self.rows.boxes.extend((first + row, offset, whole) for row, offset, whole in boxes)
            self.rows.names.extend(names)
            self.rows.tensors.extend(views)
            self.rows = self.rows._replace(distributed=self.rows.distributed or distributed)
        del self._chunks[self._chunk + 1 :]
        return memory_of_rows(self.rows)

    def named(self) -> dict[str, Any]:
        """Its tensors as a verb would take them."""
        names, tensors, boxes, _ = self.rows
        named: dict[str, Any] = dict(zip(names, tensors, strict=True))
        shards: dict[str, list[Shard]] = {}
        for row, offset, whole in boxes:
            shards.setdefault(names[row], []).append(Shard(tensors[row], offset, whole))
        return named | {name: some if some[1:] else some[0] for name, some in shards.items()}

    def _lay_out(self, rows: Rows, manifest: Manifest, conversions: Conversions) -> None:
        keys = [
            (tie, converted(name, tensor.dtype, conversions))
            for tie, name, tensor in zip(manifest.tie.tolist(), *rows[:2], strict=True)
        ]
        total = sum(_room(rows.tensors[row], dtype) for row, dtype in set(keys))
        self.rows = Rows([], [], [], distributed=False)
        self._chunk = self._used = 0
        self._chunks = [chunk for chunk in self._chunks[:1] if total <= len(chunk) <= 2 * total]
        near = max(map(Tensor.get_device, rows.tensors), default=HOST)
        views = {
            (row, dtype): self._carve(rows.tensors[row], dtype, total, near)
            for row, dtype in dict.fromkeys(keys)
        }
        self.rows = rows._replace(tensors=[views[key] for key in keys])

    def _carve(self, like: Tensor, dtype: torch.dtype, chunk_bytes: int, near: int) -> Tensor:
        chunks = self._chunks
        if not (room := _room(like, dtype)):
            return torch.empty(like.shape, dtype=dtype, device=self.device)
        if self._used and self._used + room > len(chunks[self._chunk]):
            self._chunk, self._used = self._chunk + 1, 0
        with torch.inference_mode(mode=False):  # They outlive the caller's mode.
            if self._chunk == len(chunks) or len(chunks[self._chunk]) < room:
                del chunks[self._chunk :]
                chunks.append(new_bytes(max(room, chunk_bytes), self.device, near=near))
            start, self._used = self._used, self._used + room
            nbytes = like.numel() * dtype.itemsize
            return chunks[self._chunk][start : start + nbytes].view(dtype).view(like.shape)


def _room(like: Tensor, dtype: torch.dtype) -> int:
    return -(-like.numel() * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _filled(memory: Memory) -> Ints:
    return np.flatnonzero(memory.manifest.own_bytes)


def _copy(target: tuple[Rows, Memory], source: tuple[Rows, Memory], rows: Ints) -> None:
    targets, sources = target[0].tensors, source[0].tensors
    if (by_address := GpuCopy.between(target[1], source[1])) is None:
        return copy_tensors([(targets[row], sources[row]) for row in rows.tolist()])
    wait_for_callers([by_address.gpu])
    torch.autograd.graph.increment_version(targets)  # What autograd has saved is gone.
    by_address.copy()
