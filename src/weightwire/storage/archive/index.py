"""A part's index: its manifest, the digest of each block, and where that lies."""

import json
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import zstandard

from weightwire.documents import parse_json
from weightwire.errors import InvalidInput
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.columns import Bools, Ints
from weightwire.layout.manifest import Manifest
from weightwire.memory.digests import KINDS, Digests
from weightwire.storage.archive.records import FORMAT_VERSION, Damaged, require_format

MAX_BYTES = 1 << 30
WHOLE = -1  # The length of a block that has no patch.

_LENGTHS = struct.Struct("<II")  # Of the header, and of the manifest.


class Delta(NamedTuple):
    file: str
    base_index: str
    base_checksum: str
    base_content: str  # Of the whole version.
    lengths: Ints  # Of each block's patch.
    checksums: Digests  # The XXH3-64 of each.
    base_digests: Digests


@dataclass(frozen=True, eq=False)
class Index:
    manifest: Manifest
    kind: str
    digests: Digests
    whole_file: str  # Empty if there is none.
    row_offsets: Ints  # In that.
    delta: Delta | None

    @cached_property
    def has_patch(self) -> Bools:
        return np.zeros(len(self.digests), bool) if self.delta is None else self.delta.lengths >= 0

    @cached_property
    def delta_offsets(self) -> Ints:
        """Patches lie end to end. With no whole file, so do the blocks that have none."""
        assert self.delta is not None
        others = 0 if self.whole_file else self.manifest.blocks.length
        lengths = np.where(self.has_patch, self.delta.lengths, others)
        offsets: Ints = np.cumsum(lengths) - lengths
        return offsets

    def encode(self) -> bytes:
        delta, manifest = self.delta, self.manifest.encoded
        header = {"format": FORMAT_VERSION, "digests": self.kind, "whole": self.whole_file}
        header["delta"] = delta and dict(zip(Delta._fields[:4], delta, strict=False))
        text = json.dumps(header).encode()
        columns = (self.row_offsets, self.digests, *(delta[4:] if delta else ()))
        body = b"".join(column.tobytes() for column in columns)
        return zstandard.compress(_LENGTHS.pack(len(text), len(manifest)) + text + manifest + body)

    @classmethod
    def decode(cls, packed: bytes, where: str) -> "Index":
        try:
            if not 0 < zstandard.frame_content_size(packed) <= MAX_BYTES:
                raise ValueError
            data = zstandard.decompress(packed)
            text, encoded = _LENGTHS.unpack_from(data)
            start = _LENGTHS.size + text
            header = parse_json(data[_LENGTHS.size : start])
            require_format(header["format"], where)
            if header["digests"] not in KINDS:
                raise InvalidInput(f"{where!r} has digests of a later kind: upgrade weightwire")
            manifest = Manifest.decode(data[start : start + encoded])
            numbers = np.frombuffer(data[start + encoded :], dtype="<i8")
            rows, named = len(manifest), header["delta"]
            # Not `manifest.blocks` yet, which for one that claims terabytes takes gigabytes.
            count = (-(-manifest.own_bytes // BLOCK_BYTES)).sum()
            table = numbers[rows:].reshape(4 if named else 1, count)
            if len(numbers) < rows or (numbers[:rows] >> 62).any():
                raise ValueError
            delta, unsigned = None, table.view(np.uint64)
            if named:
                names = (str(named[field]) for field in Delta._fields[:4])
                delta = Delta._make((*names, table[1], unsigned[2], unsigned[3]))
                if (delta.lengths > manifest.blocks.length).any():
                    raise ValueError
            if not (delta or header["whole"]):
                raise ValueError
            whole = str(header["whole"])
            return cls(manifest, header["digests"], unsigned[0], whole, numbers[:rows], delta)
        except (ValueError, KeyError, TypeError, struct.error, zstandard.ZstdError):
            raise Damaged(where, "it contradicts itself") from None
