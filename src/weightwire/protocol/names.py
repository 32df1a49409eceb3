"""The limits on what a record holds. Clients check them too, for a quicker error."""

import glob
import json
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

import xxhash

from weightwire.documents import parse_object
from weightwire.errors import InvalidInput
from weightwire.protocol.coordinator_pb2 import Name

MAX_NAME_BYTES = 4096  # A checkpoint's name is its path.
MAX_METADATA_BYTES = 64 << 10
MAX_NOTE_BYTES = 4 << 20  # The Hub's list of about 20,000 files.
MAX_RANKS = 16_384
MAX_ITEMS = 1000  # Holdings or models in one request. A client that has more makes several.


def check_text(what: str, text: object, *, may_be_empty: bool = False) -> str:
    if not isinstance(text, str) or not (text or may_be_empty):
        kind = "a string" if may_be_empty else "a string that is not empty"
        raise InvalidInput(f"The {what} must be {kind}, not {repr(text)[:80]}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"The {what} {text[:80]!r} is not valid Unicode: rename it") from None
    if size > MAX_NAME_BYTES:
        raise InvalidInput(f"The {what} is {size:,} bytes long: the limit is {MAX_NAME_BYTES:,}")
    return text


def check_count(what: str, number: object, least: int, most: int) -> int:
    if (
        isinstance(number, bool)
        or not isinstance(number, Integral)
        or not least <= int(number) <= most
    ):
        raise InvalidInput(
            f"`{what}` must be an integer from {least:,} to {most:,}, not {repr(number)[:80]}"
        )
    return int(number)


def checked_name(model: object, version: object, variant: object = "") -> Name:
    return Name(
        model=check_text("model", model),
        version=check_text("version", version),
        variant=check_text("variant", variant, may_be_empty=True),
    )


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """`*` stands for any text, slashes too. Every other character stands for itself."""
    return any(fnmatchcase(name, "*".join(map(glob.escape, p.split("*")))) for p in patterns)


def storage_content(version: str) -> str:
    """A pinned checkpoint's content id. It stands for its bytes only together with the model."""
    return f"storage:{version}"


def ranks_content(contents: Iterable[str]) -> str:
    """The content id of a version of several ranks, from each one's own."""
    return f"ranks:{xxhash.xxh3_128_hexdigest(' '.join(contents).encode())}"


def show(name: Name) -> str:
    variant = f" (variant {name.variant!r})" if name.variant else ""
    return f"version {name.version!r} of {name.model!r}{variant}"


def show_ranks(ranks: Sequence[int]) -> str:
    """Takes them in order."""
    present = set(ranks)
    firsts = (rank for rank in ranks if rank - 1 not in present)
    lasts = (rank for rank in ranks if rank + 1 not in present)
    runs = [f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    shown = ", ".join(runs[:16]) + (f" and others, {len(ranks):,} in all" if runs[16:] else "")
    return f"rank{'' if len(ranks) == 1 else 's'} {shown}"


def decode_metadata(text: str) -> dict[str, Any]:
    try:
        json.dumps(metadata := parse_object(text or "{}"), allow_nan=False)
    except ValueError as error:
        raise InvalidInput(f"The metadata must be a JSON object: {error}") from None
    return metadata


def encode_metadata(metadata: object) -> str:
    if metadata is None:
        return ""
    try:
        if not isinstance(metadata, Mapping) or not all(isinstance(k, str) for k in metadata):
            raise TypeError("it is not a mapping with string keys")
        parse_object(text := json.dumps(dict(metadata), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The metadata must be a JSON object: {error}") from None
    if len(text) > MAX_METADATA_BYTES:
        raise InvalidInput(
            f"The metadata is {len(text):,} bytes as JSON: the limit is {MAX_METADATA_BYTES:,}"
        )
    return text
