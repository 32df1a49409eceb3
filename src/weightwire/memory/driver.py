"""The few calls of NVIDIA's driver that torch does not offer. Failures raise `RuntimeError`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from weightwire.layout.columns import Ints

HANDLE_BYTES = 64

_LIBRARY = "libcuda.so.1"
_NOT_SUPPORTED = 801
_DMA_BUF_SUPPORTED = 124
_RELAXED_CAPTURE = 2
_FOR_ALL_CONTEXTS = 1
_IN_STREAM_ORDER = (c_int * 6)(1)  # CUmemcpyAttributes, with no hints and no flags.
_ENABLE_PEER_ACCESS = 1
_MEMORY_TYPE, _MEMORY_BLOCK_ID = 2, 20
_DEVICE_MEMORY = 2
# CUpointer_attribute: BUFFER_ID, RANGE_START_ADDR, RANGE_SIZE, MAPPING_BASE_ADDR, MAPPING_SIZE.
_ABOUT_ALLOCATION = (c_int * 5)(7, 11, 12, 19, 18)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


class Allocation(NamedTuple):
    start: int
    end: int
    id: tuple[int, int]  # Never reused, though addresses are.


@cache
def _driver() -> Any:
    """Its calls keep the GIL, for they take less time than getting it back would."""
    try:
        return ctypes.PyDLL(_LIBRARY)
    except OSError:
        return None


def is_present() -> bool:
    """False on ROCm too, whose devices torch also calls "cuda"."""
    return _driver() is not None


def bus_ids() -> list[str]:
    """The PCI address of each device that this process sees, by its index."""
    count, ids = c_int(), []
    if not is_present() or _driver().cuInit(0) or _driver().cuDeviceGetCount(byref(count)):
        return []
    for device in range(count.value):
        text = ctypes.create_string_buffer(32)
        _check(_driver().cuDeviceGetPCIBusId(text, len(text), _handle(device)))
        ids.append(text.value.decode())
    return ids


def supports_dma_buf(device: int) -> bool:
    """Whether a NIC can reach its memory with no peer-memory module. Call `bus_ids` first."""
    value = c_int()
    failed = _driver().cuDeviceGetAttribute(byref(value), _DMA_BUF_SUPPORTED, _handle(device))
    return not failed and bool(value.value)


@contextmanager
def in_context(device: int) -> Iterator[None]:
    """A new thread has no context, and torch gives it one only when a call of its own needs it."""
    if not is_present():
        yield
        return
    _check(_driver().cuCtxPushCurrent_v2(_context(device)))
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


@contextmanager
def outside_contexts() -> Iterator[None]:
    """So that a library takes this thread for one that does not use CUDA."""
    popped = []
    while is_present() and not _driver().cuCtxPopCurrent_v2(byref(context := c_void_p())):
        popped.append(context)
    try:
        yield
    finally:
        for context in reversed(popped):
            _check(_driver().cuCtxPushCurrent_v2(context))


@contextmanager
def beside_graph_captures() -> Iterator[None]:
    """By default, a thread that allocates or waits ruins any other thread's capture of a graph."""
    mode = c_int(_RELAXED_CAPTURE)
    relaxed = is_present() and not _driver().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        if relaxed:
            _driver().cuThreadExchangeStreamCaptureMode(byref(mode))


def copy(stream: int, targets: Ints, sources: Ints, lengths: Ints) -> None:
    """Queue copies among pinned and device memory, `in_context`."""
    table = np.array((targets, sources, lengths), dtype=np.int64)
    if not _copy_as_batch(table, c_void_p(stream)):
        for row in table.T.tolist():
            _check(_driver().cuMemcpyAsync(*map(c_uint64, row), c_void_p(stream)))


def pin(device: int, address: int, nbytes: int) -> bool:
    """Lock host pages for copies at full speed. Says whether they could be."""
    if not is_present():
        return False
    with in_context(device), beside_graph_captures():
        call = ctypes.CDLL(_LIBRARY).cuMemHostRegister_v2  # It is slow, so it releases the GIL.
        return not call(c_void_p(address), c_size_t(nbytes), _FOR_ALL_CONTEXTS)


def unpin(device: int, address: int) -> None:
    with in_context(device), beside_graph_captures():
        ctypes.CDLL(_LIBRARY).cuMemHostUnregister(c_void_p(address))


def owns(device: int, address: int) -> bool:
    """Whether the address is in the memory of one of its GPUs."""
    kind = c_int()
    if is_present():
        with suppress(RuntimeError), in_context(device):  # It may have no such device.
            _driver().cuPointerGetAttribute(byref(kind), _MEMORY_TYPE, c_uint64(address))
    return kind.value == _DEVICE_MEMORY


def allocate(device: int, nbytes: int) -> int:
    """Outside torch's allocator, not all of whose memory can be exported."""
    address = c_uint64()
    _call_slowly(device, "cuMemAlloc_v2", byref(address), c_size_t(nbytes))
    return address.value


def free(device: int, address: int) -> None:
    _call_slowly(device, "cuMemFree_v2", c_uint64(address))


def export(device: int, address: int) -> bytes:
    handle = _IpcHandle()
    _call_slowly(device, "cuIpcGetMemHandle", byref(handle), c_uint64(address))
    return bytes(handle)


def map_exported(device: int, handle: bytes) -> int:
    """What another process exported, from this GPU or from one that it can reach."""
    address, exported = c_uint64(), _IpcHandle.from_buffer_copy(handle)
    _call_slowly(device, "cuIpcOpenMemHandle_v2", byref(address), exported, _ENABLE_PEER_ACCESS)
    return address.value


def unmap(device: int, address: int) -> None:
    _call_slowly(device, "cuIpcCloseMemHandle", c_uint64(address))


def allocation_at(device: int, address: int) -> Allocation | None:
    """The allocation that holds an address. Of a range mapped in parts, it is that one part."""
    if not is_present():
        return None
    with suppress(RuntimeError), in_context(device):
        return _allocation_at(address)
    return None


def _allocation_at(address: int) -> Allocation | None:
    values = (c_uint64 * len(_ABOUT_ALLOCATION))()
    places = (c_void_p * len(values))(*(ctypes.addressof(values) + 8 * n for n in range(5)))
    failed = _driver().cuPointerGetAttributes(
        len(values), _ABOUT_ALLOCATION, places, c_uint64(address)
    )
    number, reserved, reserved_bytes, mapped, mapped_bytes = values
    start, end = max(reserved, mapped), min(reserved + reserved_bytes, mapped + mapped_bytes)
    if failed or not start <= address < end:
        return None
    # vLLM's allocator wakes by mapping new pages at the old addresses. An old driver leaves this 0.
    pages = c_uint64()
    _driver().cuPointerGetAttribute(byref(pages), _MEMORY_BLOCK_ID, c_uint64(address))
    return Allocation(start, end, (number, pages.value))


@cache
def _context(device: int) -> c_void_p:
    """The one that torch uses."""
    context = c_void_p()
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context), _handle(device)))
    return context


def _call_slowly(device: int, name: str, *arguments: object) -> None:
    """With the GIL released."""
    with in_context(device), beside_graph_captures():
        _check(getattr(ctypes.CDLL(_LIBRARY), name)(*arguments))


def _handle(device: int) -> c_int:
    handle = c_int()
    _check(_driver().cuDeviceGet(byref(handle), device))
    return handle


@cache
def _batch_call() -> Any:
    """Drivers have it since CUDA 12.8. It may take a while, so it releases the GIL."""
    return getattr(ctypes.CDLL(_LIBRARY), "cuMemcpyBatchAsync", None)


def _copy_as_batch(table: Ints, stream: c_void_p) -> bool:
    if (call := _batch_call()) is None:
        return False
    first, count = table.ctypes.data, table.shape[1]
    columns = (c_void_p(first + 8 * count * column) for column in range(3))
    attributes = _IN_STREAM_ORDER, byref(c_size_t(0)), c_size_t(1)
    status = call(*columns, c_size_t(count), *attributes, byref(c_size_t()), stream)
    if status == _NOT_SUPPORTED:
        return False
    _check(status)
    return True


def _check(status: int) -> None:
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")
