"""Digests on a device: either kind where Triton works, and `sum64` by torch anywhere."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from weightwire.layout.columns import Bools, Ints, ints
from weightwire.memory import accelerator
from weightwire.memory.digests import SUM64, XXH3, Digests, sum64_weights
from weightwire.memory.streams import own_stream

log = logging.getLogger(__name__)

_SHORT_XXH3_BYTES = 240  # Up to here XXH3 is another algorithm.

_compiling = threading.Lock()


def has_kernel(device: torch.device) -> bool:
    """Only NVIDIA's: it reads pinned host memory by address, which is untried anywhere else."""
    with _compiling:
        return device.type == "cuda" and accelerator.is_nvidia() and _try_kernel(device)


def kernel_takes(device: torch.device, kind: str, runs: Ints) -> Bools:
    """Which of these runs of its memory `digest_in_place` can take."""
    if not has_kernel(device):
        return np.zeros(len(runs), dtype=bool)
    if kind == SUM64:
        return np.ones(len(runs), dtype=bool)
    takes: Bools = ((runs[:, 0] | runs[:, 1]) % 8 == 0) & (runs[:, 1] > _SHORT_XXH3_BYTES)
    return takes


def digest_in_place(device: torch.device, kind: str, runs: Ints) -> Digests:
    from weightwire.memory import kernel, kernel_xxh3

    constants = _weights(device) if kind == SUM64 else _xxh3_constants(device)
    with own_stream(device):
        # The kernel reads and writes pinned memory directly, which spares two copies.
        table = torch.empty(runs.shape, dtype=torch.int64, device="cpu", pin_memory=True)
        digests = torch.empty(len(runs), dtype=torch.int64, device="cpu", pin_memory=True)
        table.numpy()[:] = runs
        (kernel if kind == SUM64 else kernel_xxh3).digest(table, digests, constants)
    return digests.numpy().view(np.uint64).copy()


def sum64_of_parts(parts: Sequence[tuple[torch.Tensor, int]], count: int, width: int) -> Digests:
    """Digest `count` blocks that start `width` bytes apart, given their parts and those places.

    The parts come in the order of their places. Takes three times `width` bytes of device memory
    for each block.
    """
    weights = _weights(device := parts[0][0].device)
    with own_stream(device):
        # Widened first, for some devices would make one more copy to multiply unlike types.
        words = _packed(parts, count * width, width).view(torch.int32).view(count, -1).long()
        sums = words.mul_(weights[: width // 4]).sum(dim=1).tolist()
        del words  # Before the stream goes to another thread, which takes as much again.
    return np.array(sums, dtype=np.int64).view(np.uint64)


def _packed(parts: Sequence[tuple[torch.Tensor, int]], nbytes: int, width: int) -> torch.Tensor:
    """With zeros between them. One `cat` takes far fewer kernels than a copy for each."""
    zeros = torch.zeros(width, dtype=torch.uint8, device=parts[0][0].device)
    padding = cache(lambda length: zeros[:length])
    pieces, end = [], 0
    for part, place in parts:
        if place > end:
            pieces.append(padding(place - end))
        is_bytes = part.ndim == 1 and part.dtype == torch.uint8
        pieces.append(part if is_bytes else part.contiguous().view(-1).view(torch.uint8))
        end = place + part.nbytes
    return torch.cat([*pieces, padding(nbytes - end)])


@cache
def _weights(device: torch.device) -> torch.Tensor:
    return _lasting_copy(sum64_weights(), device)


@cache
def _xxh3_constants(device: torch.device) -> torch.Tensor:
    from weightwire.memory import kernel_xxh3

    return _lasting_copy(kernel_xxh3.constants(), device)


def _lasting_copy(values: Ints, device: torch.device) -> torch.Tensor:
    """Made on another thread: an engine may send this one's allocations to a pool that sleeps."""

    def copy() -> torch.Tensor:
        with own_stream(device):
            return torch.from_numpy(values).to(device)

    with ThreadPoolExecutor(1, "weightwire-table") as thread:
        return thread.submit(copy).result()


@cache
def _try_kernel(device: torch.device) -> bool:
    try:
        from weightwire.memory import kernel
    except ImportError:
        return False
    try:
        digest_in_place(device, SUM64, ints([(0, 0)]))
        sample = ints([(_weights(device).data_ptr(), _SHORT_XXH3_BYTES + 8)])
        digest_in_place(device, XXH3, sample)
        with own_stream(device):
            kernel.copy(torch.zeros((1, 3), dtype=torch.int64, device="cpu", pin_memory=True))
    except kernel.CANNOT_BUILD as error:
        log.warning("Digests on %s are slower, because Triton does not work: %s", device, error)
        return False
    return True
