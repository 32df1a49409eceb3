"""Large values are compressed. What is still large goes into parts, which no mirror holds."""

import secrets
import threading
from collections.abc import Sequence

import zstandard
from cachetools import LRUCache

from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.mirrored.backend import PART, Backend
from weightwire.coordinator.stores.mirrored.formats import Form
from weightwire.errors import InvalidInput

_PLAIN_BYTES = 16 << 10
_INLINE_BYTES = 64 << 10
_PART_BYTES = 512 << 10  # etcd takes 1.5 MB, and base64 adds a third.
_CACHE_BYTES = 64 << 20


class Values:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._cache: LRUCache[bytes, bytes] = LRUCache(_CACHE_BYTES, getsizeof=len)

    def pack(self, value: bytes) -> tuple[Form, bytes]:
        """Parts are written here, before the entry that names them, and never change."""
        if len(value) <= _PLAIN_BYTES:
            return Form.PLAIN, value
        if len(packed := zstandard.compress(value, 1)) <= _INLINE_BYTES:
            return Form.ZSTD, packed
        if len(packed) > (limit := self._backend.max_packed_bytes):
            raise InvalidInput(
                f"This record is {len(packed):,} bytes when compressed, and the coordinator's "
                f"store takes {limit:,}: make it smaller, or use another store"
            )
        starts, stem = range(0, len(packed), _PART_BYTES), f"{PART}-{secrets.token_hex(12)}"
        names = [f"{stem}-{number}" for number in range(len(starts))]
        for name, start in zip(names, starts, strict=True):
            self._backend.write(name, packed[start : start + _PART_BYTES], 0)
        self._remember(body := " ".join(names).encode(), packed)
        return Form.PARTS, body

    def unpack(self, form: Form, body: bytes) -> bytes | None:
        """`None` if a part has gone."""
        packed = self._join(body) if form is Form.PARTS else body
        try:
            return packed if packed is None or form is Form.PLAIN else zstandard.decompress(packed)
        except zstandard.ZstdError as error:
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
    return body.decode().split() if form is Form.PARTS else ()
