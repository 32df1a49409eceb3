"""`sum64` on a device: by one kernel where Triton works, and by torch operations anywhere."""

import logging
import threading
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from weightwire.layout.columns import Ints, ints
from weightwire.memory.digests import Digests, sum64_weights
from weightwire.memory.streams import own_stream

log = logging.getLogger(__name__)

_compiling = threading.Lock()


def has_kernel(device: torch.device) -> bool:
    with _compiling:
        return device.type == "cuda" and _try_kernel(device)


def sum64_of_runs(device: torch.device, runs: Ints) -> Digests:
    """Digest runs of device memory where they lie. Only for a device that `has_kernel`."""
    from weightwire.memory import kernel

    with own_stream(device):
        # The kernel reads and writes pinned memory directly, which spares two copies.
        table = torch.empty(runs.shape, dtype=torch.int64, device="cpu", pin_memory=True)
        digests = torch.empty(len(runs), dtype=torch.int64, device="cpu", pin_memory=True)
        table.numpy()[:] = runs
        kernel.launch(table, digests, _weights(device))
    return digests.numpy().view(np.uint64).copy()


def sum64_of_parts(parts: Sequence[tuple[torch.Tensor, int]], count: int, width: int) -> Digests:
    """Digest `count` blocks that start `width` bytes apart, given their parts and those places.

    Takes three times `width` bytes of device memory for each block.
    """
    with own_stream(parts[0][0].device):
        return _pack_and_sum(parts, count, width)


def _pack_and_sum(parts: Sequence[tuple[torch.Tensor, int]], count: int, width: int) -> Digests:
    device = parts[0][0].device
    packed = torch.zeros(count * width, dtype=torch.uint8, device=device)
    for part, place in parts:
        packed[place : place + part.nbytes].view(part.dtype).view(part.shape).copy_(part)
    sums = (packed.view(torch.int32).view(count, -1) * _weights(device)[: width // 4]).sum(dim=1)
    return np.array(sums.tolist(), dtype=np.int64).view(np.uint64)


@cache
def _weights(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(sum64_weights()).to(device)


@cache
def _try_kernel(device: torch.device) -> bool:
    try:
        from weightwire.memory import kernel
    except ImportError:
        return False
    try:
        sum64_of_runs(device, ints([(0, 0)]))
    except kernel.CANNOT_BUILD as error:
        log.warning("Digests on %s are slower, because Triton does not work: %s", device, error)
        return False
    return True
