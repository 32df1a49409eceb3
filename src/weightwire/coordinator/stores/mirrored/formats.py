"""The bytes of entries and pulses, in format 1. Decoding damaged ones raises `ValueError`."""

import hashlib
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import zstandard

from weightwire.coordinator.stores.mirrored.backend import ENTRY

_STORED = struct.Struct("<QQddBI")
_PULSE = struct.Struct("<dQQ?I")
_LOOSE = struct.Struct("<dIi")
_MAX_PLAIN_BYTES = 1 << 30  # Ten times the largest request.


class Form(IntEnum):
    PLAIN = 0
    ZSTD = 1
    PARTS = 2  # The body names the objects that hold the compressed value.


class Stored(NamedTuple):
    key: str
    origin: int  # The first revision with this value. Writing the same again adds one.
    revision: int
    ttl: float
    written: float  # By `Backend.now`.
    form: Form
    body: bytes

    def encode(self) -> bytes:
        key = self.key.encode()
        head = _STORED.pack(self.origin, self.revision, self.ttl, self.written, self.form, len(key))
        return head + key + self.body

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            origin, revision, ttl, written, form, length = _STORED.unpack_from(data)
        except struct.error as error:
            raise ValueError(error) from None
        if (end := _STORED.size + length) > len(data):
            raise ValueError("it is cut short")
        key = data[_STORED.size : end].decode()
        return cls(key, origin, revision, ttl, written, Form(form), data[end:])


class LooseWrite(NamedTuple):
    key: str
    value: bytes | None
    ttl: float


class Pulse(NamedTuple):
    sent: float  # By its sender's monotonic clock, so of use to no other.
    seen: int  # The position of its sender's mirror.
    listings: int  # How often its sender has had to list, and so has missed loose writes.
    is_last: bool
    renewed: Sequence[int]  # The origins of entries.
    loose: Sequence[LooseWrite]

    def encode(self) -> bytes:
        count = len(self.renewed)
        pieces = [
            _PULSE.pack(self.sent, self.seen, self.listings, self.is_last, count),
            struct.pack(f"<{count}Q", *self.renewed),
        ]
        for text, value, ttl in self.loose:
            key = text.encode()
            pieces += _LOOSE.pack(ttl, len(key), -1 if value is None else len(value)), key
            pieces.append(value or b"")
        return zstandard.compress(b"".join(pieces), 1)

    @classmethod
    def decode(cls, packed: bytes) -> Self:
        try:
            data = decompress(packed)
            sent, seen, listings, is_last, count = _PULSE.unpack_from(data)
            renewed = struct.unpack_from(f"<{count}Q", data, _PULSE.size)
            at, loose = _PULSE.size + 8 * count, []
            while at < len(data):
                ttl, key_length, length = _LOOSE.unpack_from(data, at)
                middle = at + _LOOSE.size + key_length
                key, at = data[at + _LOOSE.size : middle].decode(), middle + max(length, 0)
                loose.append(LooseWrite(key, None if length < 0 else data[middle:at], ttl))
        except struct.error as error:
            raise ValueError(error) from None
        return cls(sent, seen, listings, is_last, renewed, loose)


def decompress(packed: bytes) -> bytes:
    """zstd would reserve whatever size a damaged frame states."""
    try:
        if zstandard.frame_content_size(packed) > _MAX_PLAIN_BYTES:
            raise ValueError("it claims to be over 1 GiB")
        return zstandard.decompress(packed)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


def name_of(key: str) -> str:
    return f"{ENTRY}-{hashlib.sha256(key.encode()).hexdigest()[:40]}"
