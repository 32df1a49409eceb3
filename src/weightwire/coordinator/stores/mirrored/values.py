"""Large values are compressed. What is still large goes into parts, which no mirror holds."""

import math
import secrets
import threading
from collections.abc import Sequence
from typing import NamedTuple

import xxhash
import zstandard
from cachetools import LRUCache

from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.mirrored.backend import PART, Backend
from weightwire.coordinator.stores.mirrored.formats import Form, Stored, decompress
from weightwire.errors import InvalidInput

_PLAIN_BYTES = 16 << 10
_INLINE_BYTES = 64 << 10
_PART_BYTES = 512 << 10  # etcd takes 1.5 MB, and base64 adds a third.
_CACHE_BYTES = 64 << 20
_DIGEST_END = len(PART) + 1 + 32


class Packed(NamedTuple):
    form: Form
    body: bytes
    data: bytes

    def is_value_of(self, stored: Stored) -> bool:
        end = _DIGEST_END if self.form is Form.PARTS else None
        return stored.form is self.form and stored.body[:end] == self.body[:end]


class Values:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._cache: LRUCache[bytes, bytes] = LRUCache(_CACHE_BYTES, getsizeof=len)

    def pack(self, value: bytes) -> Packed:
        if len(value) <= _PLAIN_BYTES:
            return Packed(Form.PLAIN, value, value)
        if len(data := _compress(value)) <= _INLINE_BYTES:
            return Packed(Form.ZSTD, data, data)
        if len(data) > (limit := self._backend.max_packed_bytes):
            raise InvalidInput(
                f"This record is {len(data):,} bytes when compressed, and the coordinator's "
                f"store takes {limit:,}: make it smaller, or use another store"
            )
        # Names of its own, so that deleting the parts of an equal value can never take these.
        stem = f"{PART}-{xxhash.xxh3_128_hexdigest(data)}-{secrets.token_hex(8)}"
        names = (f"{stem}-{number}" for number in range(math.ceil(len(data) / _PART_BYTES)))
        return Packed(Form.PARTS, " ".join(names).encode(), data)

    def write_parts(self, packed: Packed) -> None:
        """Before the entry that names them. They never change."""
        for number, name in enumerate(parts_of(packed.form, packed.body)):
            start = number * _PART_BYTES
            self._backend.write(name, packed.data[start : start + _PART_BYTES], 0)
        self._remember(packed.body, packed.data)

    def unpack(self, form: Form, body: bytes) -> bytes | None:
        """`None` if a part has gone."""
        packed = self._join(body) if form is Form.PARTS else body
        try:
            return packed if packed is None or form is Form.PLAIN else decompress(packed)
        except ValueError as error:
            raise StoreError(f"a record is damaged ({error})") from None

    def _join(self, body: bytes) -> bytes | None:
        with self._lock:
            if (packed := self._cache.get(body)) is not None:
                return packed
        parts = []
        for name in parts_of(Form.PARTS, body):
            if (part := self._backend.read_part(name)) is None:
                return None
            parts.append(part)
        self._remember(body, packed := b"".join(parts))
        return packed

    def _remember(self, body: bytes, packed: bytes) -> None:
        if len(packed) <= _CACHE_BYTES:
            with self._lock:
                self._cache[body] = packed


def parts_of(form: Form, body: bytes) -> Sequence[str]:
    return body.decode(errors="replace").split() if form is Form.PARTS else ()


def _compress(value: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(value)
