"""Device memory, through torch.

Only the streams, `wait_for_callers` and `allocate_pinned` know of CUDA. The rest works on any torch
device, which is how the tests run it on a CPU.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
import torch

from weightwire.memory.digests import Digests, sum64_weights
from weightwire.memory.host import array_at
from weightwire.memory.regions import View

_STREAMS = 4
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wait_for_callers(storages: Iterable[Any]) -> None:
    """Wait for the work that this thread has queued on the devices of these storages."""
    for device in {storage.device for storage in storages}:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def allocate_pinned(nbytes: int) -> tuple[int, object]:
    """The address of host memory that devices copy to and from at full speed, and its owner."""
    tensor = torch.empty(
        nbytes, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_available()
    )
    return tensor.data_ptr(), tensor.untyped_storage()


@cache
def _streams(device: torch.device) -> Iterator[Any]:
    """Only a few, because the allocator keeps freed scratch memory for each stream."""
    return cycle([torch.cuda.Stream(device) for _ in range(_STREAMS)])  # type: ignore[no-untyped-call]


@contextmanager
def _stream(device: torch.device) -> Iterator[None]:
    """Queue work beside the caller's kernels, not behind them, and finish it before leaving."""
    if device.type != "cuda":
        yield
        return
    stream = next(_streams(device))
    try:
        # A new thread starts on device 0, and going back to its stream would make a context there.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


def on_device(storage: Any, view: View) -> torch.Tensor:
    tensor = torch.empty(0, dtype=_WORDS[view.word], device=storage.device)
    offset = (view.address - storage.data_ptr()) // view.word
    return tensor.set_(
        storage, offset, view.shape, [stride // view.word for stride in view.strides]
    )


def on_host(
    address: int, shape: tuple[int, ...], word: int, strides: tuple[int, ...] | None = None
) -> torch.Tensor:
    return torch.from_numpy(array_at(address, shape, word, strides))


def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy each (target, source), and return once all have landed."""
    by_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for target, source in pairs:
        device = source.device if target.is_cpu else target.device
        by_device.setdefault(device, []).append((target, source))
    for device, queue in by_device.items():
        with _stream(device):
            for target, source in queue:
                # torch refuses to write an expanded tensor. Its repeats are known to be equal.
                once = tuple(slice(None if stride else 1) for stride in target.stride())
                target[once].copy_(source[once], non_blocking=True)


def sum64(blocks: Sequence[Sequence[tuple[torch.Tensor, int]]], width: int) -> Digests:
    """Digest blocks of one device, each given as its parts and their places, none over `width`.

    Takes three times `width` bytes of device memory for each block.
    """
    device = blocks[0][0][0].device
    with _stream(device):
        packed = torch.zeros((len(blocks), width), dtype=torch.uint8, device=device)
        for row, parts in zip(packed, blocks, strict=True):
            for part, place in parts:
                row[place : place + part.nbytes].view(part.dtype).view(part.shape).copy_(part)
        sums = (packed.view(torch.int32) * _weights(device)[: width // 4]).sum(dim=1)
        return np.array(sums.tolist(), dtype=np.int64).view(np.uint64)


@cache
def _weights(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(sum64_weights()).to(device)
