"""The id of a source: a digest of its identity, in which case does not count."""

import hashlib
import json
from typing import Any

from weightwire.modelexpress.protocol.p2p_pb2 import SourceIdentity

_LAST_FIELD_ALWAYS_THERE = 11  # Later ones count only when set, so that older ids stay the same.


def canonical_json(identity: SourceIdentity) -> str:
    """Non-ASCII is escaped, as by stock clients, who compute ids when there is no server."""
    fields: dict[str, Any] = {}
    for field in identity.DESCRIPTOR.fields:
        value = getattr(identity, field.name)
        if field.name == "extra_parameters":  # Of keys that differ in case alone, the first stays.
            value = {key.lower(): value[key].lower() for key in sorted(value, reverse=True)}
        if value or field.number <= _LAST_FIELD_ALWAYS_THERE:
            fields[field.name] = value.lower() if isinstance(value, str) else value
    return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def source_id(identity: SourceIdentity) -> str:
    return hashlib.sha256(canonical_json(identity).encode()).hexdigest()[:16]
