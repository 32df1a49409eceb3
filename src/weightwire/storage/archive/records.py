"""The archive's JSON files: a rank's marker, and the commit that makes a version complete."""

import json
from dataclasses import asdict, dataclass
from typing import Any, get_args, get_origin, get_type_hints

import xxhash

from weightwire.documents import is_size, parse_object
from weightwire.errors import InvalidInput
from weightwire.protocol.coordinator_pb2 import Name, Record, Share
from weightwire.protocol.names import decode_metadata

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20


class Damaged(InvalidInput):
    """A file is not as it was written."""

    def __init__(self, where: str, how: str) -> None:
        super().__init__(
            f"{where!r} is damaged, as {how}: restore it, or retire its version and use another"
        )


@dataclass(frozen=True)
class Part:
    """What one rank saved."""

    content: str  # As the directory knows it.
    manifest: str  # Its digest, in hex.
    fingerprint: str  # A content id from the very digests that the index has.
    index: str  # Its file, below the model's data.
    checksum: str  # Of that file.
    stored_bytes: int
    is_whole: bool
    has_delta: bool
    needs: list[str]  # The data folders of its bases, back to a whole one.
    chain_bytes: int  # Of the deltas since then.


@dataclass(frozen=True)
class Commit:
    model: str
    version: str
    variant: str
    content: str
    stamp: int
    nbytes: int
    metadata: str
    base: str
    run: str
    shares: list[list[str]]  # The record's: each manifest's digest, and content id.
    unchecked: bool
    config: str  # For `export`.
    attempts: list[
        int
    ]  # In a marker: the first and last times that its rank published these bytes.
    folder: str
    parts: list[Part]

    @property
    def name(self) -> Name:
        return Name(model=self.model, version=self.version, variant=self.variant)

    @property
    def record(self) -> Record:
        return Record(
            name=self.name,
            content=self.content,
            stamp=self.stamp,
            nbytes=self.nbytes,
            metadata_json=self.metadata,
            base=self.base,
            run=self.run,
            shares=[Share(manifest=bytes.fromhex(m), content=c) for m, c in self.shares],
            unchecked=self.unchecked,
        )

    @property
    def folders(self) -> set[str]:
        """All that it is read from."""
        return {self.folder, *(folder for part in self.parts for folder in part.needs)}

    def encode(self) -> bytes:
        body = {"format": FORMAT_VERSION, **asdict(self)}
        return json.dumps(body | {"xxh3": _seal(body)}, sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes, where: str) -> "Commit":
        """A marker is a commit with just one rank's part."""
        try:
            body = parse_object(data)
            require_format(body["format"], where)
            if body.pop("xxh3") != _seal(body):
                raise Damaged(where, "it fails its checksum")
            parts = [Part(**_fields(Part, each)) for each in body["parts"]]
            commit = cls(**_fields(cls, body | {"parts": parts}))
        except (ValueError, KeyError, TypeError):
            raise Damaged(where, "it is not the JSON of a version") from None
        try:
            decode_metadata(commit.record.metadata_json)
            parse_object(commit.config or "{}")
            if not parts or len(commit.attempts) != 2:
                raise ValueError
        except (ValueError, InvalidInput):
            raise Damaged(where, "it contradicts itself") from None
        return commit


def require_format(number: int, where: str) -> None:
    if number != FORMAT_VERSION:
        raise InvalidInput(
            f"{where!r} is in the archive format {number!r}, and this weightwire reads "
            f"{FORMAT_VERSION}: upgrade it"
        )


def checksum_of(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _seal(body: dict[str, Any]) -> str:
    return checksum_of(json.dumps(body, sort_keys=True).encode())


def _fields(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """Passes over those that it does not know, so that a later release can add some."""
    hints = get_type_hints(kind)
    if not all(_is_a(given[name], hint) for name, hint in hints.items()):
        raise TypeError
    return {name: given[name] for name in hints}


def _is_a(value: Any, hint: Any) -> bool:
    if get_origin(hint) is list:
        return type(value) is list and all(_is_a(item, *get_args(hint)) for item in value)
    return is_size(value) if hint is int else type(value) is hint
