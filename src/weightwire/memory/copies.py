"""Copies between the caller's tensors and weightwire's own, in the order of the caller's stream."""

from collections.abc import Sequence
from itertools import compress
from operator import not_

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from weightwire.layout.blocks import batches
from weightwire.memory.device import wait_for_callers
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.memory.tensors import is_ordinary

_BYTES_PER_TURN = 32 << 20
_BYTES_PER_MOVE = 16 << 20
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
    if sum(target.nbytes for target, _ in pairs) > _BYTES_PER_TURN:
        moves = [_is_a_move(*pair) for pair in pairs]
        _move(list(compress(pairs, moves)))
        pairs = list(compress(pairs, map(not_, moves)))
    # Launchers limit torch to one thread, and one core copies at a fraction of the memory's rate.
    lanes = min(usable_cores(), _MAX_THREADS) // torch.get_num_threads()
    sizes = np.fromiter((target.nbytes for target, _ in pairs), dtype=np.int64)
    run_lanes(batches(sizes, _BYTES_PER_TURN), lambda batch: _copy(pairs[batch]), lanes)


def _is_a_move(target: Tensor, source: Tensor) -> bool:
    """Whether the one's bytes, as they lie, are what the other should have."""
    return (target.dtype, target.shape) == (source.dtype, source.shape) and all(
        is_ordinary(type(each))
        and each.is_contiguous()
        and each.data_ptr()
        and not (each.is_conj() or each.is_neg())
        for each in (target, source)
    )


def _move(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """torch's threads wait for each other after every tensor, so one busy core holds up all."""
    moves = [
        (target.data_ptr() + at, source.data_ptr() + at, min(_BYTES_PER_MOVE, target.nbytes - at))
        for target, source in pairs
        for at in range(0, target.nbytes, _BYTES_PER_MOVE)
    ]

    def move(batch: slice) -> None:
        for to, start, nbytes in moves[batch]:
            # This is a vector loop. `copyto` is `memmove`, which takes a fifth longer on an EPYC.
            np.positive(_bytes_at(start, nbytes), out=_bytes_at(to, nbytes))

    for target, _ in pairs:
        if not target.is_inference():  # Autograd must learn that what it has saved is gone.
            torch.autograd.graph.increment_version(target)
    sizes = np.fromiter((nbytes for _, _, nbytes in moves), dtype=np.int64)
    # Two to a core, or a process that spins while it waits for us, as vLLM's does, keeps one.
    run_lanes(batches(sizes, _BYTES_PER_MOVE), move, 2 * min(usable_cores(), _MAX_THREADS))


def _bytes_at(address: int, nbytes: int) -> NDArray[np.uint8]:
    """Not by `Tensor.numpy`, after which the owner could never resize the storage."""
    return np.frombuffer(ADDRESS_SPACE[address : address + nbytes], dtype=np.uint8)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    with torch.inference_mode():  # It may write parameters, and tensors made in either mode.
        for target, source in pairs:
            if 0 in (strides := target.stride()):
                # torch refuses to write an expanded tensor. Its repeats are known to be equal.
                once = tuple(slice(None if stride else 1) for stride in strides)
                target[once].copy_(source[once], non_blocking=True)
            else:
                target.copy_(source, non_blocking=True)
