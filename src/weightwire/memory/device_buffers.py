"""Buffers on an NVIDIA GPU, which another process on this host can map.

A holder packs each piece into one, and does not export the tensors themselves. That works whatever
allocator made them and whatever their strides, shows a reader nothing else, and leaves the holder
free to offload them: memory that another process has mapped cannot be freed.
"""

import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from weightwire.layout.blocks import LONG
from weightwire.layout.columns import Ints
from weightwire.memory import driver
from weightwire.memory.buffers import MAX_SLOT_BYTES, Buffer, BufferPool

if TYPE_CHECKING:
    import torch


class CannotShare(Exception):
    """The bytes will have to pass through host memory."""


class _Pages:
    def __init__(self, device: int, nbytes: int) -> None:
        self.address, self.nbytes = driver.allocate(device, nbytes), nbytes
        weakref.finalize(self, _free, os.getpid(), device, self.address).atexit = False
        _living.add(self)


_living: weakref.WeakSet[_Pages] = weakref.WeakSet()


def allocated_bytes() -> int:
    """All this process's buffers. They come from the driver, so torch does not count them."""
    return sum(pages.nbytes for pages in _living.copy())


def _free(pid: int, device: int, address: int) -> None:
    with suppress(RuntimeError):  # A context that has failed takes its memory with it.
        if os.getpid() == pid:
            driver.free(device, address)


class _Pool(BufferPool):
    # A GPU copies a piece in far less time than two processes take to pass it, so few and long.
    _slots_wanted, _max_slot_bytes = 2, LONG * MAX_SLOT_BYTES

    def __init__(self, nbytes: int, patience: float, device: int) -> None:
        super().__init__(nbytes, patience)
        self._device = device

    def _make(self, pinned: bool) -> Buffer:
        try:
            pages = _Pages(self._device, self.slot_bytes)
            handle = driver.export(self._device, pages.address)
        except RuntimeError as error:
            raise CannotShare(f"it cannot make a buffer on its GPU ({error})") from None
        return Buffer(pages.address, self.slot_bytes, pages, pinned, handle=handle)


class DevicePools:
    """Up to `nbytes` on each device, taken when first needed."""

    def __init__(self, nbytes: int, patience: float) -> None:
        self._nbytes, self._patience = nbytes, patience
        self._lock = threading.Lock()
        self._pools: dict[int, BufferPool] = {}

    def on(self, device: int) -> BufferPool:
        with self._lock:
            if device not in self._pools:
                self._pools[device] = _Pool(self._nbytes, self._patience, device)
            return self._pools[device]

    def clear(self) -> None:
        with self._lock:
            for pool in self._pools.values():
                pool.clear()


def copy_runs(
    device: "torch.device", index: int, targets: Ints, sources: Ints, sizes: Ints
) -> None:
    with _working_on(device, index) as stream:
        driver.copy(stream, targets, sources, sizes)


def copy_strided(
    parts: Sequence[tuple["torch.Tensor", int]],
    index: int,
    runs: Ints,
    *,
    into_tensors: bool,
) -> None:
    """Between tensors and runs of device memory, each an (address, length, place).

    torch cannot address memory of another process, so they meet in scratch memory of its own, where
    each part and each run has its place.
    """
    import torch

    device, (addresses, sizes, places) = parts[0][0].device, runs.T
    with _working_on(device, index) as stream:
        scratch = torch.empty(int((places + sizes).max()), dtype=torch.uint8, device=device)
        if into_tensors:
            driver.copy(stream, scratch.data_ptr() + places, addresses, sizes)
        for tensor, place in parts:
            packed = scratch[place : place + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            if into_tensors:
                # torch refuses to write an expanded tensor. Its repeats are known to be equal.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[once].copy_(packed[once])
            else:
                packed.copy_(tensor)
        if not into_tensors:
            driver.copy(stream, addresses, scratch.data_ptr() + places, sizes)
        del scratch, packed  # Before the stream's next user makes its own.


@contextmanager
def _working_on(device: "torch.device", index: int) -> Iterator[int]:
    from weightwire.memory.streams import own_stream

    with ExitStack() as stack:
        stack.enter_context(driver.in_context(index))
        stream = stack.enter_context(own_stream(device))
        yield 0 if stream is None else stream.cuda_stream
