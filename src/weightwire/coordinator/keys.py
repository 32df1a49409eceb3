"""Where the coordinator keeps what in its store."""

import re
from urllib.parse import quote

from weightwire.protocol.coordinator_pb2 import Name

_is_plain = re.compile(r"[A-Za-z0-9_.~-]*").fullmatch


def key_of(kind: str, *parts: str) -> str:
    """Ends in a slash, so that a key is the prefix of the keys below it and of no others."""
    return "/".join([kind, *map(_quoted, parts), ""])


def below(prefix: str, part: str) -> str:
    return f"{prefix}{_quoted(part)}/"


def above(key: str) -> str:
    return key[:-1].rpartition("/")[0] + "/"


def record_key(name: Name) -> str:
    return key_of("records", name.model, name.version, name.variant)


def holder_key(name: Name, *holder_id: str) -> str:
    return key_of("holders", name.model, name.version, name.variant, *holder_id)


def reader_key(name: Name, *reader_id: str) -> str:
    return key_of("readers", name.model, name.version, name.variant, *reader_id)


def load_key(name: Name, *holder_id: str) -> str:
    return key_of("loads", name.model, name.version, name.variant, *holder_id)


def rank_key(name: Name, run: str, *number: int) -> str:
    return key_of("ranks", name.model, name.version, name.variant, run, *map(str, number))


def _quoted(part: str) -> str:
    return part if _is_plain(part) else quote(part, safe="")
