"""A manifest: the shards that one process holds.

It says nothing of addresses or values, so it stays the same from one training step to the next, and
whatever is derived from it can be cached under its digest. A *catalog* is a manifest that lists
each tensor of a version once, whole.
"""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import xxhash
from numpy.typing import NDArray

from weightwire.errors import InvalidInput
from weightwire.layout.blocks import Blocks
from weightwire.layout.boxes import Box
from weightwire.layout.columns import Bools, Ints, ints, padded, sizes
from weightwire.layout.dtypes import DTYPES, ITEMSIZE

FORMAT_VERSION = 1
MAX_SHARDS = 2_000_000
MAX_DIMENSIONS = 16
MAX_BYTES = 16 << 40

_HEADER = struct.Struct("<HHIQ")  # Format version, width, rows, bytes of names.


@dataclass(frozen=True, eq=False)
class Manifest:
    """One row per shard. Shapes are padded on the right with ones, and offsets with zeros."""

    names: tuple[str, ...]
    dtype: Ints
    ndim: Ints
    tie: Ints  # The first row that is the very same memory. Only that row has blocks.
    global_shape: Ints
    offset: Ints
    shape: Ints

    @classmethod
    def of_whole(
        cls, names: Sequence[str], dtypes: Sequence[int], shapes: Sequence[Sequence[int]]
    ) -> "Manifest":
        ndim = ints(list(map(len, shapes)))
        shape = padded(ints(list(chain.from_iterable(shapes))), ndim, 1)
        untied = np.arange(len(names), dtype=np.int64)
        return cls(tuple(names), ints(dtypes), ndim, untied, shape, np.zeros_like(shape), shape)

    def __len__(self) -> int:
        return len(self.names)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manifest) and self.digest == other.digest

    @property
    def width(self) -> int:
        return int(self.shape.shape[1])

    @cached_property
    def itemsize(self) -> Ints:
        return ITEMSIZE[self.dtype]

    @cached_property
    def leads(self) -> Bools:
        """Which rows stand for their tied group. An untied row stands for itself."""
        return np.equal(self.tie, np.arange(len(self)))

    @cached_property
    def own_bytes(self) -> Ints:
        """Each row's size, where a tied group counts once."""
        return np.where(self.leads, sizes(self.shape, self.itemsize), 0)

    @cached_property
    def nbytes(self) -> int:
        return int(self.own_bytes.sum())

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.own_bytes)

    @cached_property
    def row_of(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self)), strict=True))

    def box(self, row: int) -> Box:
        """The row's box, with the axes of its tensor, or one axis for a tensor that has none."""
        axes = max(int(self.ndim[row]), 1)
        return Box(tuple(self.offset[row, :axes].tolist()), tuple(self.shape[row, :axes].tolist()))

    def tensor(self, row: int) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of the whole tensor that the row is part of."""
        return tuple(self.global_shape[row, : self.ndim[row]].tolist()), DTYPES[
            self.dtype[row]
        ].name

    def show(self, row: int) -> str:
        shape, dtype = self.tensor(row)
        return f"{dtype}{list(shape)}"

    def untied(self, rows: Ints) -> "Manifest":
        """Some of the rows, each with memory of its own."""
        return Manifest(
            tuple(self.names[row] for row in rows.tolist()),
            self.dtype[rows],
            self.ndim[rows],
            np.arange(len(rows), dtype=np.int64),
            self.global_shape[rows],
            self.offset[rows],
            self.shape[rows],
        )

    def content_digest(self, block_digests: NDArray[np.uint64]) -> str:
        """Identifies names, boxes and values, whatever the order of the rows and their ties."""
        layout, blocks = self._canonical
        return xxhash.xxh3_128_hexdigest(layout + block_digests[blocks].astype("<u8").tobytes())

    @cached_property
    def _canonical(self) -> tuple[bytes, Ints]:
        by_offset = np.lexsort(self.offset.T).tolist()
        order = ints(sorted(by_offset, key=self.names.__getitem__))
        return self.untied(order).digest, self.blocks.of(self.tie[order])

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.encoded)

    @cached_property
    def encoded(self) -> bytes:
        names = json.dumps(self.names, separators=(",", ":")).encode()
        columns = (self.dtype, self.ndim, self.tie, self.global_shape, self.offset, self.shape)
        table = np.column_stack(columns).astype("<i8").tobytes()
        return _HEADER.pack(FORMAT_VERSION, self.width, len(self), len(names)) + table + names

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        try:
            version, width, count, name_bytes = _HEADER.unpack_from(data)
            if version != FORMAT_VERSION:
                raise ValueError(f"its format is version {version}, so upgrade weightwire")
            cells = count * (3 + 3 * width)
            if not width or len(data) != _HEADER.size + 8 * cells + name_bytes:
                raise ValueError("its size disagrees with its header")
            names = json.loads(data[len(data) - name_bytes :])
            if not isinstance(names, list) or len(names) != count or {*map(type, names)} - {str}:
                raise ValueError("it does not have one name for each shard")
        except (struct.error, ValueError, RecursionError) as error:
            raise InvalidInput(f"The manifest is not readable: {error}") from None
        table = np.frombuffer(data, "<i8", cells, _HEADER.size).reshape(count, 3 + 3 * width)
        boxes = (part.astype(np.int64) for part in np.hsplit(table[:, 3:], 3))
        manifest = cls(tuple(names), *(table[:, i].astype(np.int64) for i in range(3)), *boxes)
        if (code := manifest.dtype.max(initial=0)) >= len(DTYPES):
            raise InvalidInput(
                f"The manifest has a dtype of a later release (code {code}): upgrade weightwire"
            )
        manifest.validate()
        vars(manifest)["encoded"] = data  # Or its digest would need it encoded again.
        return manifest

    def validate(self) -> None:
        """Refuse a manifest that is beyond the limits or contradicts itself."""
        require_few_enough(len(self))
        if self.width > MAX_DIMENSIONS:
            raise InvalidInput(
                f"A tensor can have {MAX_DIMENSIONS} dimensions, not {self.width}: reshape it"
            )
        padding = np.arange(self.width) >= self.ndim[:, None]
        in_range = (
            ((self.dtype >= 0) & (self.dtype < len(DTYPES))).all()
            and ((self.ndim >= 0) & (self.ndim <= self.width)).all()
            and ((self.tie >= 0) & (self.tie <= np.arange(len(self)))).all()
            and ((self.offset >= 0) & (self.shape >= 0) & (self.global_shape >= self.shape)).all()
            and (self.offset <= self.global_shape - self.shape).all()
            and ((self.shape == 1) & (self.global_shape == 1))[padding].all()
        )
        columns = (self.tie, self.dtype, self.ndim, self.global_shape, self.offset, self.shape)
        if not in_range or not all(np.array_equal(c, c[self.tie]) for c in columns):
            raise InvalidInput("The manifest is not readable: its shards contradict each other")
        # Floats, because the integer product may overflow.
        held = (self.shape.astype(float).prod(axis=1) * self.itemsize)[self.leads].sum()
        if (
            max(held, self.global_shape.clip(1).astype(float).prod(axis=1).max(initial=0))
            > MAX_BYTES
        ):
            raise InvalidInput(
                "A holding can have 16 TiB of tensors, and these are larger: publish them as "
                "several models"
            )


def require_few_enough(shards: int) -> None:
    if shards > MAX_SHARDS:
        raise InvalidInput(
            f"A holding can have {MAX_SHARDS:,} shards, not {shards:,}: publish them as several "
            "models"
        )
