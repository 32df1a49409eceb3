"""The safetensors header: an 8-byte length, then JSON that places each tensor in the data after it.

The `safetensors` library does not say where a tensor lies, which reading in place needs. Its rules
are kept: the tensors tile the data exactly, with no gap, overlap or trailing byte.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from weightwire.errors import InvalidInput
from weightwire.layout.dtypes import DTYPES
from weightwire.layout.manifest import MAX_DIMENSIONS
from weightwire.memory.collector import collector_paused

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FIRST_READ_BYTES = 8 << 10  # Most headers of a sharded checkpoint then take one request.
_CODES = {dtype.safetensors: code for code, dtype in enumerate(DTYPES) if dtype.safetensors}
LFS_POINTER = b"version https://git-lfs"
_ZIP, _PICKLE, _GGUF = b"PK\x03\x04", b"\x80\x02", b"GGUF"


class Entry(NamedTuple):
    start: int  # From the start of the data.
    end: int
    name: str
    dtype: int
    shape: list[int]


class Header(NamedTuple):
    data_start: int
    entries: list[Entry]  # In the file's order.


def read_header(shown: str, size: int, read: Callable[[int, int], bytes]) -> Header:
    """`read` takes a start and an end. `shown` names the file in errors."""
    opening = read(0, min(size, _FIRST_READ_BYTES))
    length = int.from_bytes(opening[:8], "little")
    _refuse_other_formats(shown, opening[:64], length)
    if size < 8 + length:
        raise InvalidInput(f"{shown} is truncated inside its header: download it again")
    text = opening[8 : 8 + length] + read(len(opening), max(8 + length, len(opening)))

    with collector_paused():
        entries = _entries_of(shown, _parsed(shown, text))
    expected = 8 + length + (entries[-1].end if entries else 0)
    if size != expected:
        problem = "is truncated" if size < expected else "is longer than its tensors"
        raise InvalidInput(
            f"{shown} {problem}, at {size:,} bytes where its header says {expected:,}: "
            "download it again"
        )
    return Header(8 + length, entries)


def header_for(
    tensors: Iterable[tuple[str, int, Sequence[int]]], metadata: Mapping[str, str]
) -> bytes:
    """For each (name, dtype, shape), end to end. A dtype that the format lacks goes as bytes."""
    listed: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, code, shape in tensors:
        dtype, start = DTYPES[code], end
        end += math.prod(shape) * dtype.itemsize
        if (written := dtype.safetensors) is None or (written == "F4" and not shape):
            written, shape = "U8", [*shape, dtype.itemsize]
        elif written == "F4":
            shape = [*shape[:-1], 2 * shape[-1]]
        listed[name] = {"dtype": written, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(listed, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _parsed(shown: str, text: bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{shown} has a damaged header ({error}): download it again") from None


def _entries_of(shown: str, listed: Any) -> list[Entry]:
    try:
        if not isinstance(listed, dict):
            raise ValueError("it is not a JSON object")
        entries = sorted(
            _entry(name, info) for name, info in listed.items() if name != "__metadata__"
        )
        position = 0
        for entry in entries:
            if entry.start != position:
                raise ValueError(f"{entry.name!r} does not start where the tensor before it ends")
            position = entry.end
    except ValueError as error:
        raise InvalidInput(
            f"{shown} has an inconsistent header ({error}): save or download it again"
        ) from None
    return entries


def _entry(name: str, info: Any) -> Entry:
    try:
        dtype, shape, (start, end) = info["dtype"], list(info["shape"]), info["data_offsets"]
        code = _CODES.get(dtype)
        numbers = (start, end, *shape)
        if {*map(type, numbers)} != {int} or min(numbers) < 0 or max(numbers) >= 2**62:
            raise TypeError
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{name!r} lacks a valid dtype, shape or data_offsets") from None
    if len(shape) > MAX_DIMENSIONS:  # The product of a million would take minutes.
        raise ValueError(
            f"{name!r} has {len(shape):,} dimensions, and the limit is {MAX_DIMENSIONS}"
        )
    if code is None:
        raise ValueError(f"{name!r} has the dtype {dtype!r}, which weightwire does not know")
    if dtype == "F4":  # The file counts 4-bit values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise ValueError(f"{name!r} has an odd number of 4-bit values in a row")
        shape[-1] //= 2
    if math.prod(shape) * DTYPES[code].itemsize != end - start:
        raise ValueError(f"{name!r} has {end - start:,} bytes for {dtype} of shape {shape}")
    return Entry(start, end, name, code, shape)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) != len(pairs):
        raise ValueError("a name appears twice")
    return result


def _refuse_other_formats(shown: str, opening: bytes, length: int) -> None:
    if LFS_POINTER in opening:
        raise InvalidInput(f"{shown} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if len(opening) <= 8:
        raise InvalidInput(f"{shown} is truncated, at {len(opening)} bytes: download it again")
    if length > _MAX_HEADER_BYTES or not opening[8:].lstrip().startswith(b"{"):
        if opening.startswith((_ZIP, _PICKLE, _GGUF)):
            raise InvalidInput(f"{shown} is a pickle or GGUF file: convert it to safetensors")
        raise InvalidInput(f"{shown} is not a safetensors file: save or download it again")
