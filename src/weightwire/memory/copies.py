"""Copies between the caller's tensors and weightwire's own, in the order of the caller's stream."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from weightwire.layout.blocks import batches
from weightwire.memory.device import wait_for_callers
from weightwire.memory.lanes import run_lanes, usable_cores

_BYTES_PER_TURN = 32 << 20
_MAX_THREADS = 8


def copy_tensors(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each (target, source), converting where their dtypes differ, and wait for all."""
    devices = {tensor.device for pair in pairs for tensor in pair}
    if any(device.type != "cpu" for device in devices):
        wait_for_callers(devices)  # One device's stream knows nothing of another's.
        try:
            return _copy(pairs)
        finally:
            wait_for_callers(devices)
    # Launchers limit torch to one thread, and one core copies at a fraction of the memory's rate.
    lanes = min(usable_cores(), _MAX_THREADS) // torch.get_num_threads()
    sizes = np.fromiter((target.nbytes for target, _ in pairs), dtype=np.int64)
    run_lanes(batches(sizes, _BYTES_PER_TURN), lambda batch: _copy(pairs[batch]), lanes)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    with torch.inference_mode():  # It may write parameters, and tensors made in either mode.
        for target, source in pairs:
            if 0 in (strides := target.stride()):
                # torch refuses to write an expanded tensor. Its repeats are known to be equal.
                once = tuple(slice(None if stride else 1) for stride in strides)
                target[once].copy_(source[once], non_blocking=True)
            else:
                target.copy_(source, non_blocking=True)
