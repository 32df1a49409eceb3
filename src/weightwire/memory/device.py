"""Copies to and from device memory.

`on_device` and `copy_all` work on any torch device, which is how the tests run them on a CPU.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.boxes import Box, split
from weightwire.layout.columns import Ints
from weightwire.memory import accelerator, driver
from weightwire.memory.device_digests import has_kernel
from weightwire.memory.host import array_at
from weightwire.memory.regions import ADDRESS_BITS, View
from weightwire.memory.streams import own_stream

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_DRIVER_COPIES = 32  # Within a device each takes the driver 3 us, and a kernel 100 in all.


def wait_for_callers(devices: Iterable[torch.device]) -> None:
    """Wait for the work that this thread has queued on these devices."""
    for device in devices:
        if accelerator.is_gpu(device):
            torch.get_device_module(device).current_stream(device).synchronize()


def allocate_pinned(nbytes: int) -> tuple[int, object]:
    """The address of host memory that devices copy to and from at full speed, and its owner."""
    pin = accelerator.available_kind() != "cpu"
    with driver.beside_graph_captures() if accelerator.is_nvidia() else nullcontext():
        tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pin)
    return tensor.data_ptr(), tensor.untyped_storage()


def on_device(storage: Any, view: View) -> torch.Tensor:
    tensor = torch.empty(0, dtype=_WORDS[view.word], device=storage.device)
    offset = (view.address - (storage.data_ptr() & ADDRESS_BITS)) // view.word
    return tensor.set_(
        storage, offset, view.shape, [stride // view.word for stride in view.strides]
    )


def on_host(
    address: int, shape: tuple[int, ...], word: int, strides: tuple[int, ...] | None = None
) -> torch.Tensor:
    return torch.from_numpy(array_at(address, shape, word, strides))


def copies_runs(device: torch.device) -> bool:
    return device.type == "cuda" and accelerator.is_nvidia()


def copy_runs(device: torch.device, targets: Ints, sources: Ints, lengths: Ints) -> None:
    """Copy by address between pinned memory and a device that `copies_runs`, and wait."""
    with own_stream(device) as stream:
        driver.copy(stream.cuda_stream, targets, sources, lengths)


def copy_blocks(device: torch.device, targets: Ints, sources: Ints, lengths: Ints) -> None:
    """Copy within a device that `has_kernel`, and wait. None is longer than a block."""
    from weightwire.memory import kernel

    with own_stream(device):
        moves = torch.empty((len(lengths), 3), dtype=torch.int64, device="cpu", pin_memory=True)
        np.stack((targets, sources, lengths), axis=1, out=moves.numpy())
        kernel.copy(moves)


def kernel_pays(device: torch.device, copies: int) -> bool:
    """Whether `copy_blocks` is quicker than that many copies by the driver."""
    return copies > _MOST_DRIVER_COPIES and has_kernel(device)


def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy each (target, source), and return once all have landed."""
    by_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for target, source in pairs:
        device = source.device if target.is_cpu else target.device
        by_device.setdefault(device, []).append((target, source))
    for device, queue in by_device.items():
        with own_stream(device):
            for target, source in queue:
                # torch refuses to write an expanded tensor. Its repeats are known to be equal.
                once = tuple(slice(None if stride else 1) for stride in target.stride())
                target[once].copy_(source[once], non_blocking=True)


def copy_whole(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy a tensor of any size. Between devices, torch would pack all of a strided one first."""
    if target.device == source.device or (target.is_contiguous() and source.is_contiguous()):
        return copy_all([(target, source)])
    boxes = split(Box((0,) * target.ndim, tuple(target.shape)), BLOCK_BYTES // target.itemsize)
    copy_all([(target[box.slices], source[box.slices]) for box in boxes])
