"""JSON from outside. Whatever is wrong with it is a `ValueError`."""

import json
from typing import Any

MAX_DEPTH = 64

_TOO_DEEP = "it is nested too deeply"


def parse_json(text: str | bytes) -> Any:
    """Given bytes, it copes with a BOM and UTF-16."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def parse_object(text: str | bytes) -> dict[str, Any]:
    """One that is passed on whole. What only just parses could not be written out again."""
    if not isinstance(document := parse_json(text), dict):
        raise ValueError("it is not a JSON object")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inside for v in values if isinstance(v, dict | list)]):
            return document
    raise ValueError(f"{_TOO_DEEP}, beyond {MAX_DEPTH} levels")


def is_size(value: object) -> bool:
    """Whether it is a count of bytes, with room for sums in 64 bits."""
    return type(value) is int and 0 <= value < 2**62
