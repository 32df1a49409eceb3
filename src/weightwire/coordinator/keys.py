"""Where the coordinator keeps what in its store."""

from urllib.parse import quote

from weightwire.protocol.coordinator_pb2 import Name


def key_of(kind: str, *parts: str) -> str:
    """Ends in a slash, so that a key is the prefix of the keys below it and of no others."""
    return "".join(f"{quote(part, safe='')}/" for part in (kind, *parts))


def record_key(name: Name) -> str:
    return key_of("records", name.model, name.version, name.variant)


def holder_key(name: Name, *holder_id: str) -> str:
    return key_of("holders", name.model, name.version, name.variant, *holder_id)


def reader_key(name: Name, *reader_id: str) -> str:
    return key_of("readers", name.model, name.version, name.variant, *reader_id)


def rank_key(name: Name, run: str, *number: int) -> str:
    return key_of("ranks", name.model, name.version, name.variant, run, *map(str, number))
