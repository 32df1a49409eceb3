"""The safetensors header: an 8-byte length, then JSON that places each tensor in the data after it.

The `safetensors` library does not say where a tensor lies, which reading in place needs. Its rules
are kept: the tensors tile the data exactly, with no gap, overlap or trailing byte.
"""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from weightwire.errors import InvalidInput, NotFound
from weightwire.layout.dtypes import DTYPES

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_CODES = {dtype.safetensors: code for code, dtype in enumerate(DTYPES) if dtype.safetensors}
LFS_POINTER = b"version https://git-lfs"
_ZIP, _PICKLE, _GGUF = b"PK\x03\x04", b"\x80\x02", b"GGUF"


class Entry(NamedTuple):
    start: int  # From the start of the data.
    end: int
    name: str
    dtype: int
    shape: list[int]


class Stamp(NamedTuple):
    """What any write to a file changes. `ctime` does even when a copy preserves `mtime`."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, fd: int) -> "Stamp":
        status = os.fstat(fd)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Header(NamedTuple):
    path: Path
    stamp: Stamp
    text: bytes
    entries: list[Entry]  # In the file's order.

    @property
    def data_start(self) -> int:
        return 8 + len(self.text)


def read_header(path: Path) -> Header:
    shown = repr(str(path))
    try:
        if not path.is_file():  # Opening a pipe would block.
            raise NotFound(f"{shown} is not a file, or links to none: download it again")
        with path.open("rb") as file:
            stamp = Stamp.of(file.fileno())
            opening = file.read(64)
            length = int.from_bytes(opening[:8], "little")
            _refuse_other_formats(shown, opening, length)
            if stamp.size < 8 + length:
                raise InvalidInput(f"{shown} is truncated inside its header: download it again")
            file.seek(8)
            text = file.read(length)
    except OSError as error:
        raise InvalidInput(f"{shown} cannot be read: {error.strerror}") from None

    try:
        listed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{shown} has a damaged header ({error}): download it again") from None
    entries = entries_of(shown, listed)
    expected = 8 + length + (entries[-1].end if entries else 0)
    if stamp.size != expected:
        problem = "is truncated" if stamp.size < expected else "is longer than its tensors"
        raise InvalidInput(
            f"{shown} {problem}, at {stamp.size:,} bytes where its header says {expected:,}: "
            "download it again"
        )
    return Header(path, stamp, text, entries)


def entries_of(shown: str, listed: Any) -> list[Entry]:
    """Check a parsed header. `shown` names its file in errors."""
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
