"""Host memory by address, without torch.

Tensors are never turned into numpy arrays with `.numpy()`: that forbids resizing their storage for
good, which breaks FSDP, and it costs ten times as much as asking for the address.
"""

import contextlib
import ctypes
import mmap
import sys
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightwire.errors import InvalidInput
from weightwire.layout.columns import Ints
from weightwire.telemetry import format_bytes

ADDRESS_SPACE = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
"""Slicing this is the cheapest way from an address to a buffer."""

_KEEPS_GIL = 64 << 10
_ORIGIN = 64
_PAST_NULL = ADDRESS_SPACE[_ORIGIN:]  # numpy takes a buffer at address 0 for no buffer at all.
_WORDS = {word: np.dtype("u1" if word == 1 else f"<i{word}") for word in (1, 2, 4, 8)}


def copy_bytes(target: int, source: int, count: int) -> None:
    """A short copy keeps the GIL, for getting that back would take longer."""
    if count <= _KEEPS_GIL:
        ADDRESS_SPACE[target : target + count] = ADDRESS_SPACE[source : source + count]
    else:
        ctypes.memmove(target, source, count)


def array_at(
    address: int, shape: tuple[int, ...], word: int, strides: tuple[int, ...] | None = None
) -> NDArray[Any]:
    """An array of `word`-byte integers over memory that the caller keeps alive."""
    return np.ndarray(shape, _WORDS[word], _PAST_NULL, address - _ORIGIN, strides)


def arrays_at(
    addresses: Ints, shape: tuple[int, ...], word: int, strides: tuple[int, ...] | None = None
) -> tuple[NDArray[Any], Ints]:
    """An array whose elements at the returned indices are like `array_at` each address.

    It has an element at every byte between them, so nothing else of it may be touched.
    """
    first = int(addresses.min())
    strides = array_at(first, shape, word, strides).strides
    count = int(addresses.max()) - first + 1
    return array_at(first, (count, *shape), word, (1, *strides)), addresses - first


def allocate(nbytes: int, *, on_disk: bool = False) -> NDArray[np.uint8]:
    """Page-aligned zeros that cost nothing until they are touched."""
    size = max(nbytes, 1)
    try:
        if on_disk:
            with tempfile.TemporaryFile() as file:
                # Writing the space now turns a full disk into an error, and not a SIGBUS later.
                for start in range(0, size, 1 << 20):
                    file.write(bytes(min(1 << 20, size - start)))
                file.flush()
                return np.frombuffer(mmap.mmap(file.fileno(), size), dtype=np.uint8)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        where = "the temporary folder" if on_disk else "memory"
        raise InvalidInput(f"{format_bytes(nbytes)} do not fit in {where}: {error}") from None
    # Faulting in 4 KiB pages is several times slower than the wire. Not every kernel has huge ones.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype=np.uint8)
